"""Calibration by a second opinion, which is learnt from the features of a new batch."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.events import Weights
from est_cert._base.features import sample_rows
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert._base.scored import Needs
from est_cert.calibration._accuracy import AccuracyEstimate, labelled_estimate, sampling_estimate
from est_cert.calibration._base import Calibrator, Shifted
from est_cert.calibration._feature_aware._adaptation import Adaptation
from est_cert.calibration._feature_aware._reading import Reading
from est_cert.calibration._feature_aware._reference import Reference, sample_size
from est_cert.calibration._feature_aware._self_training import Batch
from est_cert.calibration._feature_aware._settings import SETTINGS
from est_cert.calibration._shift_aware._calibrator import ShiftAwareCalibration
from est_cert.calibration._temperature import fit_temperature

_BLOCK_VALUES = 2**22


class FeatureAwareCalibration(Calibrator):
    """Temperature scaling that `adapted_to` corrects for a new camera, site or style.

    Adapting first tests whether the images have changed, in a way that ignores the class mix. If
    they have, it learns a second classifier from the clusters in the batch's own features. The
    confidence is then that classifier's probability for the network's answer. docs/shift.md gives
    the method and its limits.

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
        Above 1 the batch has shifted, and from 2 on the second opinion has the whole say.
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
    adapts, detects_shift, learns_from_labels, takes_weights = True, True, True, False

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

    def _fit(
        self, outputs: Outputs, labels: np.ndarray, weights: Weights, shifted: Shifted
    ) -> None:
        self.temperature_ = fit_temperature(outputs, labels)
        self.reference_ = Reference.fit(outputs, labels, SETTINGS)
        self.reference_.warn_if_weak()
        self.expert_: ShiftAwareCalibration | None = None
        if shifted:
            expert = ShiftAwareCalibration(from_logits=self.from_logits)
            self.expert_ = expert.fit(outputs, labels, shifted=shifted)
        self.adaptation_: Adaptation | None = None
        self.shift_score_: float | None = None

    @property
    def reads_features(self) -> bool:
        """Whether it has a second opinion."""
        return self.adaptation_ is not None and self.adaptation_.opinion is not None

    def _feature_widths(self) -> list[int]:
        return [view.shape[1] for view in self.reference_.views]

    def _adapted(
        self, outputs: Outputs, labels: np.ndarray | None = None, reclassify: bool = False
    ) -> Self:
        return self._learn(outputs, labels)[0]

    def _estimate(self, outputs: Outputs, labels: np.ndarray | None) -> AccuracyEstimate:
        return self._learn(outputs, labels, estimate=True)[1]

    def _learn(
        self, outputs: Outputs, labels: np.ndarray | None, estimate: bool = False
    ) -> tuple[Self, AccuracyEstimate]:
        """Unless ``estimate`` is set, the accuracy is only that of the sample it learns from."""
        is_known = None if labels is None else labels >= 0
        rows = sample_rows(len(outputs), sample_size(outputs.n_classes), is_known)
        reading = Reading.of(sample := outputs[rows], self.reference_)
        adapted, opinion = copy.copy(self), None
        if share := reading.gate * reading.ability:
            opinion = (batch := Batch(sample, self.reference_, SETTINGS)).learn()
        adapted.adaptation_ = Adaptation(opinion, share, SETTINGS.network_odds)
        adapted.shift_score_ = reading.shift_score
        adapted.shift_direction_ = None
        if not reading.is_tiny:
            adapted.shift_direction_ = self.reference_.shift_tests[0].direction(sample.features[0])
        adapted.expert_ = self.expert_ and self.expert_._adapted(outputs)
        confidence = adapted._confidence(judged := outputs if estimate else sample)
        change = confidence.mean() - (1 - judged.doubt(self.temperature_).mean())
        error = reading.error(opinion and opinion.opinions, change)  # type: ignore[arg-type]
        guess = sampling_estimate(
            confidence, self.n_rows_, self.misfit_ * (1 - reading.gate), error
        )
        if labels is None:
            return adapted, guess

        # The labels are compared with a confidence that has not seen them.
        labelled = outputs[labels >= 0]
        correct = labelled.top == labels[labels >= 0]
        measured = labelled_estimate(confidence, adapted._confidence(labelled), correct)
        if share:
            adapted.adaptation_ = replace(adapted.adaptation_, opinion=batch.learn(labels[rows]))
            confidence = adapted._confidence(judged)
        accuracy = _compromise(float(confidence.mean()), guess, measured)
        adapted.adaptation_ = adapted.adaptation_.with_mean(confidence, accuracy)
        return adapted, replace(measured, accuracy=accuracy)

    def _row_temperature(self) -> float:
        return self.temperature_

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        if self.adaptation_ is None:
            return 1 - outputs.doubt(self.temperature_)
        blocks = (
            outputs[rows] for rows in row_blocks(len(outputs), outputs.n_classes, _BLOCK_VALUES)
        )
        return np.concatenate([self._beliefs(one)[np.arange(len(one)), one.top] for one in blocks])

    def _beliefs(self, outputs: Outputs) -> np.ndarray:
        plain = outputs.proba(self.temperature_)
        if self.adaptation_ is None:
            return plain
        if self.expert_ is None:
            return self.adaptation_.beliefs(outputs, plain)
        return self.adaptation_.beliefs(outputs, plain, self.expert_._beliefs(outputs))

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        plain = outputs.top(outputs.proba(self.temperature_))
        if self.adaptation_ is None:
            return plain
        expert = self.expert_ and self.expert_._confidence_graph(outputs)
        return self.adaptation_.confidence_graph(outputs, plain, expert)


def _compromise(believed: float, guess: AccuracyEstimate, measured: AccuracyEstimate) -> float:
    """Weigh the method's own figure and the labels' by their precision."""
    own, labels = ((one.high - one.low) ** 2 + 1e-6 for one in (guess, measured))
    mixed = (believed * labels + measured.accuracy * own) / (own + labels)
    return float(np.clip(mixed, measured.low, measured.high))
