"""Calibration that reads an unlabelled batch to see how the network is failing on it.

For a lone image, the more unusual its pixels, the hotter its logits.
One row of logits can't show that its image is degraded, but the pixels can. "Unusual" is a
distance from the clean images, in any direction, so it carries over to unseen corruptions.
"""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq, minimize_scalar

from est_cert._base.arguments import check_choice
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.groups import design_effect
from est_cert._base.inputs import as_numbers
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import Saved
from est_cert._base.scored import Needs
from est_cert.calibration._accuracy import USABLE_WIDTH, AccuracyEstimate, sampling_estimate
from est_cert.calibration._base import MIN_BATCH, Calibrator, Shifted
from est_cert.calibration._shift_aware._batch_reading import (
    CleanReference,
    ExpectedBatch,
    read_batch,
    reweighted_confidence,
)
from est_cert.calibration._shift_aware._experts import (
    REGIMES,
    Adaptation,
    Experts,
    shift_weight,
    simulate,
)
from est_cert.calibration._temperature import fit_temperature

# From every family, so that the fit sees many ways for a network to fail. Rotation is left out:
# it turns some classes into others, and so teaches a pessimism that other shifts don't earn.
_CORRUPTIONS = (
    *("gaussian_noise", "impulse_noise", "gaussian_blur", "glass_blur", "contrast", "frost"),
    *("jpeg_compression", "pixelate", "elastic_transform"),
)

_USUAL_SHARE = 0.8  # of the clean images, which keep their confidence exactly
_RAMP = 1.5  # the log of the squared distance rises by this much from usual to wholly unusual
_MAX_STRENGTH = 10.0
_MAX_CLEAN_COST = 0.01  # the most that the mean confidence on clean images may fall
_RIDGE = 1e-4
_MAX_VALUES_PER_SET, _MIN_ROWS_PER_SET = 2**14, 100  # one number needs few rows


@dataclass(frozen=True, eq=False)
class ImageTemperature(Saved):
    """Each image's logits are divided by 1 + ``strength`` * unusualness."""

    key = "shift_aware.image_temperature"

    centre: np.ndarray  # (F,)
    whitening: np.ndarray  # (F, F): it gives the usual images a length of at most 1
    strength: float

    @classmethod
    def fit(
        cls, temperature: float, clean: Outputs, labels: np.ndarray, shifted: Collection[Outputs]
    ) -> "ImageTemperature":
        """Minimise the top-label Brier score on ``shifted``. Every set has pixel statistics."""
        assert clean.pixel_statistics is not None
        centre, whitening, clean_distances = _fit_distance(clean.pixel_statistics)

        def confidence(logits: np.ndarray, unusualness: np.ndarray, strength: float) -> np.ndarray:
            softened = logits / (1 + strength * unusualness[:, None])
            return softmax(softened, temperature).max(axis=1)

        step = min(clean.values.size // _MAX_VALUES_PER_SET, len(labels) // _MIN_ROWS_PER_SET) or 1
        parts = []
        for index, whole in enumerate(shifted):
            outputs = whole[rows := slice(index % step, None, step)]
            distances = _squared_length(np, (outputs.pixel_statistics - centre) @ whitening)
            parts.append((outputs.logits, _ramp(np, distances), outputs.top == labels[rows]))
        logits, unusualness, correct = map(np.concatenate, zip(*parts))
        strength = minimize_scalar(
            lambda strength: np.mean((confidence(logits, unusualness, strength) - correct) ** 2),
            bounds=(0, _MAX_STRENGTH),
            options={"xatol": 1e-3},
        ).x

        def clean_mean(strength: float) -> float:
            return float(confidence(clean.logits, _ramp(np, clean_distances), strength).mean())

        if clean_mean(strength) < (lowest := clean_mean(0) - _MAX_CLEAN_COST):
            strength = brentq(lambda tried: clean_mean(tried) - lowest, 0, strength, xtol=1e-3)
        return cls(centre, whitening, float(strength))

    def temperatures(self, statistics: Any, ops: Any = np) -> Any:
        """Shape (N,). ``ops`` is ``numpy`` or ``keras.ops``."""
        whitened = ops.matmul(statistics - self.centre, self.whitening)
        return 1 + self.strength * _ramp(ops, _squared_length(ops, whitened))

    def soften(self, outputs: Outputs) -> Outputs:
        """An image whose statistics are NaN, since its size is not the fit's, stays as it is."""
        temperatures = np.nan_to_num(self.temperatures(outputs.pixel_statistics), nan=1)
        logits = outputs.logits / temperatures.astype(np.float64)[:, None]
        return Outputs(logits, True, outputs.given_shape)


class ShiftAwareCalibration(Calibrator):
    """Temperature scaling that `adapted_to` corrects for the shift in an unlabelled batch.

    Adapting first tests whether the images have changed, in a way that ignores the class mix.
    If they have, it takes confidence from the classes into which errors have piled, as far as a
    changed mix can't explain the pile. docs/fix.md gives its limits.

    The pile is read in two ways: as errors, by Sinkhorn's matching of the class frequencies (after
    Lu et al., "Characterizing Out-of-Distribution Error via Optimal Transport"); and as a new mix
    (Saerens et al., "Adjusting the Outputs of a Classifier to New a Priori Probabilities").
    Experts that are fitted on simulated batches weigh the two. They assume that a batch shares one
    kind of shift, and that most batches keep their class mix.

    Fit on several families of corruption, each from mild to severe. Under shift, the interval of
    `estimate_accuracy` is at least 20 points either way, until it is given some labels. A batch of
    a hundred rows helps; under ten can't show a shift, and get plain temperature scaling.

    Parameters
    ----------
    class_mix : "unknown", "stable", or an array of shape (K,), default="unknown"
        The classes' frequencies in new batches: not known; as in the fit; or as given. Knowing them
        gives the full gain, and stating them wrongly does much harm.
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    temperature_ : float
    shift_score_ : float, or None until adapted
        The z-score for a change in the images. Below 3 the batch counts as clean, unless the
        class mix is known and the predictions stray from it.
    regime_weights_ : dict, or None until adapted
        The say given to "clean", "stable", "skewed" and "few_classes".
    image_temperature_ : object or None
        Set only when fitted through `CalibratedModel`. Until adapted, the most unusual images get 1
        + its ``strength`` times the temperature. Its other fields are internal.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=300)
    >>> clean = 2 * np.eye(3)[y] + rng.normal(size=(300, 3))
    >>> shifted = {("fog", s): clean / s + rng.normal(size=(300, 3)) for s in (1, 3)}
    >>> fitted = ShiftAwareCalibration(from_logits=True).fit(clean, y, shifted=shifted)
    >>> batch = clean / 2 + rng.normal(size=(300, 3))
    >>> fitted.adapted_to(batch).predict_confidence(batch).shape
    (300,)
    """

    key = "shift_aware"
    titles = {"shift_aware_single": "Shift-aware (one image)", "shift_aware": "Shift-aware"}
    adapts, detects_shift, takes_weights = True, True, False
    saved_fields = (
        *("class_mix", "temperature_", "reference_", "expected_", "experts_", "interval_factor_"),
        *("image_temperature_", "adaptation_", "shift_score_", "regime_weights_"),
    )

    def __init__(
        self, *, class_mix: str | ArrayLike = "unknown", from_logits: bool = False
    ) -> None:
        self.class_mix = class_mix
        self.from_logits = from_logits

    @property
    def needs(self) -> Needs:
        """Nine corruptions at three severities; and, until it is adapted, pixel statistics."""
        reads_pixels = not hasattr(self, "n_classes_") or self._softening is not None
        return Needs(_CORRUPTIONS, (1, 3, 5), pixel_statistics=reads_pixels)

    @property
    def is_shifted_(self) -> bool | None:
        """Whether the batch has shifted, or None until adapted."""
        return None if self.shift_score_ is None else shift_weight(self.shift_score_) > 0

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        corrupted = list(shifted.values())
        frequencies = self._stated_frequencies(labels, outputs.n_classes)
        self.temperature_ = fit_temperature(outputs, labels)
        self.reference_ = CleanReference.fit(outputs.logits, labels, self.temperature_)
        rows = self.reference_.describe(outputs.logits)
        self.expected_ = ExpectedBatch.fit(rows, labels, frequencies)
        # The simulated batches are drawn from these rows, so a stated mix doesn't apply to them.
        trials = simulate(corrupted, labels, self.reference_, ExpectedBatch.fit(rows, labels))
        self.experts_ = Experts.fit(trials, len(labels))
        # Only now, since the simulated batches' rows were drawn one by one.
        effect = design_effect(rows.residuals, outputs.groups, outputs.n_classes)
        self.reference_ = replace(self.reference_, design_effect=effect)
        self.interval_factor_: float | None = None  # only files of formats 1 and 2 have one
        self.image_temperature_: ImageTemperature | None = None
        if outputs.pixel_statistics is not None:
            self.image_temperature_ = ImageTemperature.fit(
                self.temperature_, outputs, labels, corrupted
            )
        self.adaptation_: Adaptation | None = None
        self.shift_score_: float | None = None
        self.regime_weights_: dict[str, float] | None = None

    def _misfit(self, outputs: Outputs, labels: Labels, weights: Weights) -> float:
        """That of the plain temperature, which an unshifted batch gets; `_confidence` softens."""
        return float(np.mean(outputs.doubt(self.temperature_) - (outputs.top != labels)))

    def _adapted(
        self, outputs: Outputs, labels: np.ndarray | None = None, reclassify: bool = False
    ) -> Self:
        rows = self.reference_.describe(outputs.logits)
        reading = read_batch(rows, self.reference_, self.expected_)
        views = reweighted_confidence(rows.proba, rows.top, reading.class_weights)
        mix_is_known = not (isinstance(self.class_mix, str) and self.class_mix == "unknown")
        adapted = copy.copy(self)
        adapted.adaptation_ = self.experts_.adapt(reading, rows.top, views, mix_is_known)
        adapted.shift_score_ = reading.shift_score
        shares = adapted.adaptation_.shares.tolist()
        adapted.regime_weights_ = dict(zip(("clean", *REGIMES), shares))
        return adapted

    def _estimate(self, outputs: Outputs, labels: np.ndarray | None) -> AccuracyEstimate:
        if labels is not None:
            return super()._estimate(outputs, labels)
        adaptation = self._adapted(outputs).adaptation_
        assert adaptation is not None
        opinions = self._opinions(outputs, adaptation)
        means = opinions.mean(axis=0)
        deviations = means - adaptation.shares @ means
        if len(opinions) < MIN_BATCH:
            model_error = 1.0
        elif self.interval_factor_ is not None:
            spread = math.sqrt(adaptation.shares @ deviations**2)
            model_error = self.interval_factor_ * (0.05 * adaptation.distance + spread)
        elif adaptation.shares[0] < 1:  # any expert may be right, or all wrong under a new shift
            model_error = math.hypot(USABLE_WIDTH, np.abs(deviations).max())
        else:
            model_error = self._model_error(outputs)
        misfit = self.misfit_ * float(adaptation.shares[0])  # the clean regime's say
        return sampling_estimate(
            opinions @ adaptation.shares, self.n_rows_, misfit, model_error, self.group_size_
        )

    def _graph(self, outputs: GraphOutputs) -> tuple[Tensor, Tensor]:
        if self._softening is not None:
            heat = self._softening.temperatures(outputs.pixel_statistics, outputs.ops)
            outputs = outputs.with_logits(outputs.logits / outputs.ops.expand_dims(heat, -1))
        return super()._graph(outputs)

    @property
    def _softening(self) -> ImageTemperature | None:
        """A batch says more than one image's pixels do, so adapting replaces this."""
        return self.image_temperature_ if self.adaptation_ is None else None

    def _softened(self, outputs: Outputs) -> Outputs:
        has_pixels = outputs.pixel_statistics is not None
        return self._softening.soften(outputs) if self._softening and has_pixels else outputs

    def _stated_frequencies(self, labels: np.ndarray, n_classes: int) -> np.ndarray | None:
        if isinstance(self.class_mix, str):
            check_choice("class_mix", self.class_mix, ("unknown", "stable"))
            return None
        given = as_numbers(self.class_mix, "class_mix").astype(np.float64)
        if given.shape != (n_classes,) or not (given >= 0).all() or not 0 < given.sum() < np.inf:
            raise ValueError(
                f"class_mix must hold {n_classes} non-negative frequencies, one for each class; "
                f"got {self.class_mix!r}."
            )
        if len(unseen := np.setdiff1d(np.flatnonzero(given), labels)):
            raise ValueError(
                f"class_mix expects class {unseen[0]}, but y has no example of it. Fit on more "
                "images, or use class_mix='stable' if new batches have the mix of these."
            )
        return given / given.sum()

    def _row_temperature(self) -> float:
        return self.temperature_

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        if self.adaptation_ is None:
            return 1 - self._softened(outputs).doubt(self.temperature_)
        return self._opinions(outputs, self.adaptation_) @ self.adaptation_.shares

    def _proba(self, outputs: Outputs) -> np.ndarray:
        return super()._proba(self._softened(outputs))

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        proba = outputs.proba(self.temperature_)
        if self.adaptation_ is None:
            return outputs.top(proba)
        return self.adaptation_.confidence_graph(outputs, proba)

    def _opinions(self, outputs: Outputs, adaptation: Adaptation) -> np.ndarray:
        proba = outputs.proba(self.temperature_)
        views = reweighted_confidence(proba, outputs.top, adaptation.class_weights)
        return adaptation.opinions(outputs.top, views)


def _fit_distance(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mahalanobis's distance, and each row's own, squared, as if it had been left out."""
    (n_rows, n_columns), centre = statistics.shape, statistics.mean(axis=0, dtype=np.float64)
    centred = statistics - centre
    scatter = centred.T @ centred + n_rows * _RIDGE * np.eye(n_columns)
    whitening = np.linalg.cholesky(np.linalg.inv(scatter))
    # New images lie further out than those of the fit do, much further if these are few.
    leverage = _squared_length(np, centred @ whitening)
    distances = leverage / np.maximum(1 - 1 / n_rows - leverage, 1e-6)
    usual = max(float(np.quantile(distances, _USUAL_SHARE)), 1e-12)
    return centre.astype(np.float32), (whitening / usual**0.5).astype(np.float32), distances / usual


def _squared_length(ops: Any, rows: Any) -> Any:
    return ops.sum(rows * rows, axis=1)


def _ramp(ops: Any, squared_distances: Any) -> Any:
    return ops.minimum(ops.log(ops.maximum(squared_distances, 1.0)) / _RAMP, 1.0)
