"""Calibration by a second opinion, which is learnt from the features of a new batch."""

import copy
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.events import Weights
from est_cert._base.features import sample_rows
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs, log_of
from est_cert._base.scored import Needs
from est_cert.calibration._accuracy import AccuracyEstimate, labelled_estimate, sampling_estimate
from est_cert.calibration._base import MIN_BATCH, Calibrator, Shifted
from est_cert.calibration._feature_aware._adaptation import Adaptation
from est_cert.calibration._feature_aware._batch import Batch
from est_cert.calibration._feature_aware._class_mix import new_class_mix
from est_cert.calibration._feature_aware._conclusion import conclude
from est_cert.calibration._feature_aware._geometry import BATCH_ROWS, BLOCK_VALUES
from est_cert.calibration._feature_aware._reference import Reference
from est_cert.calibration._known_rows import KnownRows
from est_cert.calibration._shift_aware._calibrator import ShiftAwareCalibration
from est_cert.calibration._temperature import fit_temperature

_RELIABLE = 0.5
_SURE_SHIFT = 1.2  # the score from which the second opinion has the whole say
_USUAL_SCORE, _ERROR_PER_SCORE = 0.6, 0.3  # a score between this and 1 may be a slight shift


class _Allowance(NamedTuple):
    """What a batch's interval allows for, beyond chance among independent rows."""

    error: float  # of the mean confidence
    group_size: float


class FeatureAwareCalibration(Calibrator):
    """Temperature scaling that `adapted_to` corrects for a new camera, site or style.

    Adapting first tests whether the images have changed, in a way that ignores the class mix. If
    they have, it learns a second classifier from the clusters in the batch's own features. The
    confidence is that classifier's probability for the network's answer, and ``reclassify=True``
    gives its own answer. If only the class mix has changed, it corrects for that. docs/fix.md
    gives the method and its limits.

    ``features`` is an array of shape (N, D), which holds what the network's last layer takes; or a
    list of such arrays: the network's own first, then the embeddings of any witnesses.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    temperature_ : float
    trust_ : array
        In each array of features, from 0 to 1, by how well it tells the fit's classes apart.
    shift_score_ : float, or None until adapted
        Above 1, the batch has shifted.
    is_shifted_ : bool, or None until adapted

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y, new_y = rng.integers(3, size=(2, 300))
    >>> old, new = (4 * np.eye(3, 9)[one] + rng.normal(size=(300, 9)) for one in (y, new_y))
    >>> fitted = FeatureAwareCalibration(from_logits=True).fit(old[:, :3], y, features=old)
    >>> new += [4, 0, 0, 3, 3, 3, 3, 3, 3]  # a shift, under which class 0 is said too often
    >>> adapted = fitted.adapted_to(new[:, :3], features=new)
    >>> confidence = adapted.predict_confidence(new[:, :3], features=new)
    >>> print(f"{np.mean(new[:, :3].argmax(axis=1) == new_y):.1f} {confidence.mean():.1f}")
    0.7 0.7
    """

    key, titles = "feature_aware", {"feature_aware": "Feature-aware"}
    saved_fields = ("temperature_", "reference_", "expert_", "adaptation_", "shift_score_")
    adapts = detects_shift = learns_from_labels = reclassifies = True
    takes_weights = False

    @property
    def needs(self) -> Needs:
        """Features. Corrupted copies are used if the user asks for them."""
        return Needs(severities=(1, 3, 5), features=True)

    @property
    def trust_(self) -> np.ndarray:
        """See the class's attributes."""
        return self.reference_.trust

    @property
    def is_shifted_(self) -> bool | None:
        """See the class's attributes."""
        return None if self.shift_score_ is None else self.shift_score_ > 1

    @property
    def reads_features(self) -> bool:
        """Whether it has a second opinion, or must know labelled images again."""
        return bool(self.adaptation_ and (self.adaptation_.opinion or self.adaptation_.known))

    def _fit(
        self, outputs: Outputs, labels: np.ndarray, weights: Weights, shifted: Shifted
    ) -> None:
        self.temperature_ = fit_temperature(outputs, labels)
        self.reference_ = Reference.fit(outputs, labels, self.temperature_)
        self.expert_: ShiftAwareCalibration | None = None
        if shifted:
            expert = ShiftAwareCalibration(from_logits=self.from_logits)
            self.expert_ = expert.fit(outputs, labels, shifted=shifted)
        self.adaptation_: Adaptation | None = None
        self.shift_score_: float | None = None

    def _feature_widths(self) -> list[int]:
        return [view.shape[1] for view in self.reference_.views]

    def _adapted(
        self, outputs: Outputs, labels: np.ndarray | None = None, reclassify: bool = False
    ) -> Self:
        rows = _learnt_rows(outputs, labels)
        adapted, batch, allowance = self._without_labels(outputs[rows], outputs)
        if labels is None:
            return adapted
        # The labels are compared with a confidence that has not seen them.
        sample, labels = outputs[rows], labels[rows]
        guess, measured = (adapted._judged(sample, one, allowance) for one in (None, labels))
        taught = adapted._teach(batch, labels)
        confidence = adapted._confidence(sample)
        wanted = _compromise(float(confidence.mean()), guess, measured)
        known = KnownRows.of(sample, labels) if reclassify else None
        adapted.adaptation_ = replace(taught.with_mean(confidence, wanted), known=known)
        return adapted

    def _estimate(self, outputs: Outputs, labels: np.ndarray | None) -> AccuracyEstimate:
        rows = _learnt_rows(outputs, labels)
        adapted, batch, allowance = self._without_labels(outputs[rows], outputs)
        adapted.keeps_class = self.keeps_class
        guess = adapted._judged(outputs, None, allowance)
        if labels is None:
            return guess
        measured = adapted._judged(outputs, labels, allowance)
        if self.keeps_class:  # or the labels would change the very answers that they measured
            adapted._teach(batch, labels[rows])
        believed = adapted._judged(outputs, None, allowance).accuracy
        return replace(measured, accuracy=_compromise(believed, guess, measured))

    def _teach(self, batch: Batch | None, labels: np.ndarray) -> Adaptation:
        """Learn any shifted batch again, with its labels."""
        assert self.adaptation_ is not None
        if batch is not None:
            self.adaptation_ = replace(self.adaptation_, opinion=conclude(batch, labels)[0])
        return self.adaptation_

    def _without_labels(
        self, sample: Outputs, whole: Outputs
    ) -> tuple[Self, Batch | None, _Allowance]:
        """Adapted, with any shifted batch."""
        adapted, reference, batch = copy.copy(self), self.reference_, None
        adapted.expert_ = self.expert_ and self.expert_._adapted(whole)
        adapted.keeps_class, adapted.adaptation_ = True, Adaptation()
        adapted.shift_score_, adapted.shift_direction_ = 0.0, None
        if len(sample) < MIN_BATCH:
            return adapted, None, _Allowance(1.0, self.group_size_)
        effect = reference.shift_tests[0].effect_in(sample.features[0], sample.top)
        adapted.shift_score_ = score = reference.shift_score(sample, effect)
        adapted.shift_direction_ = reference.shift_tests[0].direction(sample.features[0])
        opinion, error = None, _ERROR_PER_SCORE * max(0, score - _USUAL_SCORE)
        error += max(0, _RELIABLE - reference.reliance)  # or the features may hide a shift
        if share := float(np.clip((score - 1) / (_SURE_SHIFT - 1), 0, 1)):
            batch = Batch(sample, reference, self.temperature_)
            opinion, own_error = conclude(batch)
            error = share * own_error + (1 - share) * error
        size = max(effect, self.group_size_)
        mix = None if share else new_class_mix(reference, sample.proba(self.temperature_), size)
        adapted.adaptation_ = Adaptation(opinion, share, class_mix=mix)
        return adapted, batch, _Allowance(error, size)

    def _judged(
        self, rows: Outputs, labels: np.ndarray | None, allowance: _Allowance
    ) -> AccuracyEstimate:
        """The accuracy of the present answers, by their confidence and by any labels."""
        confidence = self._confidence(rows := self._remapped(rows))
        if labels is None:
            misfit = 0.0 if self.is_shifted_ else self.misfit_
            return sampling_estimate(confidence, self.n_rows_, misfit, *allowance)
        correct = (rows.top == labels)[labels >= 0]
        return labelled_estimate(confidence, confidence[labels >= 0], correct)

    def _row_temperature(self) -> float:
        return self.temperature_ if self.keeps_class else 1.0

    def _remapped(self, outputs: Outputs) -> Outputs:
        if self.keeps_class:
            return outputs
        beliefs = np.concatenate([self._own_beliefs(one) for one in _blocks(outputs)])
        return Outputs(log_of(beliefs), True, outputs.given_shape)

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        if self.adaptation_ is None or not self.keeps_class:
            return 1 - outputs.doubt(self._row_temperature())
        tops = (self._own_beliefs(one)[np.arange(len(one)), one.top] for one in _blocks(outputs))
        return np.concatenate(list(tops))

    def _beliefs(self, outputs: Outputs) -> np.ndarray:
        return self._own_beliefs(outputs) if self.keeps_class else outputs.proba()

    def _own_beliefs(self, outputs: Outputs) -> np.ndarray:
        plain = outputs.proba(self.temperature_)
        if self.adaptation_ is None:
            return plain
        return self.adaptation_.beliefs(outputs, plain, self.expert_)

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        if self.keeps_class:
            return outputs
        beliefs = outputs.ops.maximum(self._own_graph(outputs), 1e-30)
        return replace(
            outputs.with_logits(outputs.ops.log(beliefs)), prefix=f"{outputs.prefix}reclassified_"
        )

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        return outputs.top(self._own_graph(outputs) if self.keeps_class else outputs.proba())

    def _own_graph(self, outputs: GraphOutputs) -> Tensor:
        plain = outputs.proba(self.temperature_)
        if self.adaptation_ is None:
            return plain
        return self.adaptation_.graph(outputs, plain, self.expert_)


def _learnt_rows(outputs: Outputs, labels: np.ndarray | None) -> np.ndarray:
    return sample_rows(len(outputs), BATCH_ROWS, None if labels is None else labels >= 0)


def _blocks(outputs: Outputs) -> list[Outputs]:
    return [outputs[rows] for rows in row_blocks(len(outputs), outputs.n_classes, BLOCK_VALUES)]


def _compromise(believed: float, guess: AccuracyEstimate, measured: AccuracyEstimate) -> float:
    """Weigh the method's own figure and the labels' by their precision."""
    own, labels = ((one.high - one.low) ** 2 + 1e-6 for one in (guess, measured))
    mixed = (believed * labels + measured.accuracy * own) / (own + labels)
    return float(np.clip(mixed, measured.low, measured.high))
