"""Top-1 histogram binning."""

import math
from dataclasses import dataclass

import numpy as np

from est_cert._base.arguments import check_count
from est_cert._base.bins import quantile_bins
from est_cert._base.events import Weights, times, total_weight
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert.calibration._base import Calibrator, Shifted

_ROWS_PER_BIN = 10


@dataclass(frozen=True, eq=False)
class DoubtHistogram(Saved):
    """Equal-count bins of doubt, which is one minus the confidence."""

    key, saved_fields = "doubt_histogram", ("edges", "shares", "accuracy")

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

    def _fit(
        self, outputs: Outputs, labels: np.ndarray, weights: Weights, shifted: Shifted
    ) -> None:
        self.histogram_ = DoubtHistogram.fit(
            outputs.doubt(), outputs.top == labels, self.n_bins, weights
        )

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return self.histogram_.accuracy[self.histogram_.bin_of(outputs.doubt())]

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        return outputs.look_up(self.histogram_.edges[1:-1], self.histogram_.accuracy)
