"""Accuracy as a function of the top probability: in bins, or by isotonic regression."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from est_cert._base.arguments import check_count
from est_cert._base.events import Labels, Weights, quantile_bins, times, total_weight
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import DOUBT_FLOOR, Outputs
from est_cert._base.saving import Saved
from est_cert.calibration._base import Calibrator, Shifted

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
