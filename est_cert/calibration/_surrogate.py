"""Recalibration under shift, with one known corruption standing in for the unknown ones."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import DOUBT_FLOOR, Outputs
from est_cert._base.scored import CLEAN, Needs, ShiftKey
from est_cert.calibration._base import Calibrator, Shifted
from est_cert.calibration._histogram import DoubtHistogram
from est_cert.calibration._temperature_solver import solve_temperature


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
