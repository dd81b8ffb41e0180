"""Accuracy as a function of the top probability: in bins, or by isotonic regression.

Under shift, the bins of one known corruption stand in for those of the unknown ones.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.events import Labels, Weights, quantile_bins, times, total_weight
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import DOUBT_FLOOR, Outputs
from est_cert._base.saving import Saved
from est_cert._base.scored import CLEAN, Needs, ShiftKey
from est_cert.calibration._base import Calibrator, Shifted
from est_cert.calibration._temperature_solver import solve_temperature

_ROWS_PER_BIN = 10


@dataclass(frozen=True, eq=False)
class DoubtHistogram(Saved):
    """Equal-count bins of doubt, which is one minus the confidence."""

    key = "doubt_histogram"

    edges: np.ndarray  # (B + 1,), from 0 to 1
    shares: np.ndarray  # (B,), of the rows
    accuracy: np.ndarray  # (B,), strictly between 0 and 1

    @classmethod
    def fit(
        cls, doubt: np.ndarray, correct: np.ndarray, n_bins: int, weights: Weights = None
    ) -> "DoubtHistogram":
        n_rows = total_weight(weights, len(doubt))
        affordable = max(int(n_rows // _ROWS_PER_BIN), math.ceil(math.sqrt(n_rows)))
        index, edges = quantile_bins(doubt, min(check_count("n_bins", n_bins), affordable), weights)
        counts = np.bincount(index, weights)
        accuracy = np.bincount(index, times(correct, weights)) / counts
        # A run of bins with only one outcome gets half an imagined row of the other.
        run = np.cumsum(np.diff(accuracy, prepend=accuracy[0]) != 0)
        margin = 0.5 / (np.bincount(run, counts)[run] + 1)
        return cls(edges, counts / n_rows, np.clip(accuracy, margin, 1 - margin))

    def bin_of(self, doubt: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges[1:-1], doubt)

    @property
    def density(self) -> np.ndarray:
        return self.shares / np.diff(self.edges)


class HistogramBinning(Calibrator):
    """The confidence is the held-out accuracy of rows with a similar top probability.

    This is "Top1 binning" in "Uncertainty for Deep Image Classifiers on Out-of-Distribution
    Data". The bins hold equal counts, and ties share a bin.

    Parameters
    ----------
    n_bins : int, default=30
        Fewer are used when that would leave under ten rows in each.
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    histogram_ : object
        The bins of 1 - top probability: ``edges`` of shape (B + 1,), and each bin's ``shares`` of
        the rows and ``accuracy``.

    Examples
    --------
    >>> binning = HistogramBinning().fit([[0.9, 0.1]] * 10, [0] * 7 + [1] * 3)
    >>> binning.predict_proba([[0.9, 0.1]])
    array([[0.7, 0.3]])
    """

    key, titles = "histogram", {"histogram": "Top-1 binning"}
    saved_fields = ("n_bins", "histogram_")

    def __init__(self, *, n_bins: int = 30, from_logits: bool = False) -> None:
        self.n_bins = n_bins
        self.from_logits = from_logits

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        self.histogram_ = DoubtHistogram.fit(
            outputs.doubt(), outputs.top == labels, self.n_bins, weights
        )

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return self.histogram_.accuracy[self.histogram_.bin_of(outputs.doubt())]

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        return outputs.look_up(self.histogram_.edges[1:-1], self.histogram_.accuracy)


class IsotonicCalibration(Calibrator):
    """The confidence is the best-fitting non-decreasing function of the top probability.

    From Zadrozny and Elkan, "Transforming Classifier Scores into Accurate Multiclass Probability
    Estimates". Fitted on N rows, it stays 0.5 / (N + 1) away from 0 and 1.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    doubts_, confidences_ : arrays
        The corners of the piecewise linear map from 1 - top probability to confidence.

    Examples
    --------
    >>> isotonic = IsotonicCalibration().fit([0.6, 0.7, 0.8, 0.9], [1, 0, 1, 1])
    >>> isotonic.predict_confidence([0.65, 0.85])
    array([0.5, 0.9])
    """

    key, titles = "isotonic", {"isotonic": "Isotonic"}
    saved_fields = ("doubts_", "confidences_")

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        doubts, group = np.unique(outputs.doubt(), return_inverse=True)
        counts = np.bincount(group, weights)
        accuracy = np.bincount(group, times(outputs.top == labels, weights)) / counts
        # SciPy's, because scikit-learn's merges the tiny doubts of a saturated network.
        fit = isotonic_regression(accuracy, weights=counts, increasing=False)
        corners = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
        margin = 0.5 / (counts.sum() + 1)
        self.doubts_ = doubts[corners]
        self.confidences_ = np.clip(fit.x[corners], margin, 1 - margin)

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return np.interp(outputs.doubt(), self.doubts_, self.confidences_)

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        ops, x, y = outputs.ops, self.doubts_, self.confidences_
        # Each segment as (start, width, first value, rise), with a flat one at either end.
        segments = [np.r_[0, x], np.r_[1, np.diff(x), 1], np.r_[y[0], y], np.r_[0, np.diff(y), 0]]
        found = outputs.look_up(x, np.column_stack(segments))
        along = (outputs.doubt() - found[:, 0:1]) / ops.maximum(found[:, 1:2], DOUBT_FLOOR)
        return found[:, 2:3] + ops.clip(along, 0, 1) * found[:, 3:4]


class SurrogateCalibration(Calibrator):
    """The method of "Uncertainty for Deep Image Classifiers on Out-of-Distribution Data".

    The clean outputs are one calibration set, and each entry of ``shifted`` pooled with them is
    another. Set j gives a density h_j(p) and an accuracy a_j(p) at each top probability p.

    As fitted, this is the single-image method: sum_j h_j(p) a_j(p) / sum_j h_j(p).
    `adapted_to` gives the multi-image method: a_j(p) of the set whose mean p is nearest to the
    batch's.

    Parameters
    ----------
    n_bins : int, default=30
        Equal-count bins in each set; fewer when that would leave under ten rows in each.
    per_set : "bins" or "temperature", default="bins"
        Whether a_j comes from the bins, or from a temperature fitted to set j.
    top_k : int or None, default=None
        Also fit `predict_top_k_confidence`, which has the top k's summed probability as p.
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    sets_ : list of (corruption name, severity)
        The first is ("clean", 0).
    mean_confidences_, accuracies_ : arrays
        Of each set, before calibration.
    chosen_set_ : an entry of ``sets_``, or None until adapted

    Examples
    --------
    >>> y, clean = [1] * 9 + [0], [0.95] * 10
    >>> shifted = {("fog", 5): [0.6] * 5 + [0.4] * 5}
    >>> surrogate = SurrogateCalibration().fit(clean, y, shifted=shifted)
    >>> surrogate.adapted_to([0.7, 0.6]).chosen_set_
    ('fog', 5)
    """

    key, titles = "surrogate", {"single_image": "Single-image", "multi_image": "Multi-image"}
    adapts, gives_top_k, takes_weights = True, True, False
    saved_fields = (
        *("n_bins", "per_set", "top_k", "sets_", "chosen_set_", "mean_confidences_"),
        *("accuracies_", "histograms_", "top_k_histograms_", "temperatures_"),
    )

    def __init__(
        self,
        *,
        n_bins: int = 30,
        per_set: str = "bins",
        top_k: int | None = None,
        from_logits: bool = False,
    ) -> None:
        self.n_bins = n_bins
        self.per_set = per_set
        self.top_k = top_k
        self.from_logits = from_logits

    @property
    def needs(self) -> Needs:
        """The paper's surrogate: contrast, at five severities."""
        return Needs(("contrast",), (1, 2, 3, 4, 5))

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        check_choice("per_set", self.per_set, ("bins", "temperature"))
        if self.top_k is not None and check_count("top_k", self.top_k) >= outputs.n_classes:
            raise ValueError(
                f"top_k must be below the {outputs.n_classes} classes; got {self.top_k}."
            )
        parts = [outputs, *shifted.values()]
        doubts = _pooled([part.doubt() for part in parts])
        correct = _pooled([part.top == labels for part in parts])

        self.histograms_ = [DoubtHistogram.fit(*pair, self.n_bins) for pair in zip(doubts, correct)]
        self.sets_ = [CLEAN, *shifted]
        self.mean_confidences_ = np.array([1 - doubt.mean() for doubt in doubts])
        self.accuracies_ = np.array([outcomes.mean() for outcomes in correct])
        self.chosen_set_: ShiftKey | None = None
        self.temperatures_: list[float] = []
        for part in parts if self.per_set == "temperature" else ():
            logits = _pooled([outputs.logits, part.logits])[part is not outputs]
            self.temperatures_.append(solve_temperature(logits, np.resize(labels, len(logits)))[0])
        self.top_k_histograms_: list[DoubtHistogram] = []
        if self.top_k is not None:
            top_k_doubts, classes = zip(*(_top_k(part, self.top_k) for part in parts))
            hits = _pooled([(top == labels[:, None]).any(axis=1) for top in classes])
            self.top_k_histograms_ = [
                DoubtHistogram.fit(*pair, self.n_bins) for pair in zip(_pooled(top_k_doubts), hits)
            ]

    def _misfit(self, outputs: Outputs, labels: Labels, weights: Weights) -> float:
        """An estimate adapts first, so this does too."""
        return Calibrator._misfit(self._adapted(outputs), outputs, labels, weights)

    def _adapted(
        self, outputs: Outputs, labels: np.ndarray | None = None, reclassify: bool = False
    ) -> Self:
        mean_confidence = 1 - outputs.doubt().mean()
        adapted = copy.copy(self)
        adapted.chosen_set_ = self.sets_[np.abs(self.mean_confidences_ - mean_confidence).argmin()]
        return adapted

    def _top_k_confidence(self, outputs: Outputs) -> np.ndarray:
        if self.top_k is None or not self.top_k_histograms_:
            raise ValueError("Top-k confidence needs a fit with top_k set, such as top_k=5.")
        doubt, _ = _top_k(outputs, self.top_k)
        return _blend([self.top_k_histograms_[j] for j in self._active_sets()], doubt)

    def _active_sets(self) -> Sequence[int]:
        if self.chosen_set_ is None:
            return range(len(self.sets_))
        return [self.sets_.index(self.chosen_set_)]

    def _row_temperature(self) -> float:
        if self.temperatures_ and self.chosen_set_ is not None:
            return self.temperatures_[self._active_sets()[0]]
        return 1.0

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        active = self._active_sets()
        tempered = [1 - outputs.doubt(self.temperatures_[j]) for j in active if self.temperatures_]
        return _blend([self.histograms_[j] for j in active], outputs.doubt(), tempered)

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        active = self._active_sets()
        histograms = [self.histograms_[j] for j in active]
        # Between the edges of all the sets together, every density and accuracy is constant.
        upper = np.unique(np.concatenate([histogram.edges[1:] for histogram in histograms]))
        weights = np.column_stack([h.density[h.bin_of(upper)] for h in histograms])
        weights /= weights.sum(axis=1, keepdims=True)
        if not self.temperatures_:
            accuracies = np.column_stack([h.accuracy[h.bin_of(upper)] for h in histograms])
            return outputs.look_up(upper[:-1], (weights * accuracies).sum(axis=1))
        tempered = [outputs.top(outputs.proba(self.temperatures_[j])) for j in active]
        found = outputs.look_up(upper[:-1], weights)
        return outputs.row_sum(found * outputs.ops.concatenate(tempered, axis=-1))


def _pooled(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The first part alone, and then joined with each of the others."""
    return [parts[0], *(np.concatenate([parts[0], part]) for part in parts[1:])]


def _top_k(outputs: Outputs, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The probability outside the k highest classes, and those classes."""
    ranking = np.argsort(-outputs.values, axis=1, kind="stable")
    outside = np.take_along_axis(outputs.proba(), ranking[:, k:], axis=1).sum(axis=1)
    return np.maximum(outside, DOUBT_FLOOR), ranking[:, :k]


def _blend(
    histograms: list[DoubtHistogram], doubt: np.ndarray, accuracies: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Each set's accuracy, weighted by its density: equal-count bins all have the same mass."""
    bins = [histogram.bin_of(doubt) for histogram in histograms]
    densities = [histogram.density[index] for histogram, index in zip(histograms, bins)]
    accuracies = accuracies or [h.accuracy[index] for h, index in zip(histograms, bins)]
    return np.average(accuracies, weights=densities, axis=0)
