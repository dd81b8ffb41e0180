"""Isotonic regression of correctness on the top probability."""

import numpy as np
from scipy.optimize import isotonic_regression

from est_cert._base.events import Weights, times
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import DOUBT_FLOOR, Outputs
from est_cert.calibration._base import Calibrator, Shifted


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

    def _fit(
        self, outputs: Outputs, labels: np.ndarray, weights: Weights, shifted: Shifted
    ) -> None:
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
