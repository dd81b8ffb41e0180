"""Vector scaling and Dirichlet calibration: linear maps of the log-probabilities."""

import warnings
from typing import ClassVar

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs, log_softmax
from est_cert.calibration._base import Shifted
from est_cert.calibration._linear_map import Rows, fit_by_cross_validation
from est_cert.calibration._temperature import SoftmaxCalibrator, fit_temperature

_LOWEST_TEMPERED = -60.0  # so that a masking logit of -1e30 can't swamp the others
_MAX_DOUBLE_VALUES = 2**14  # a larger fit runs in float32


class _LinearCalibrator(SoftmaxCalibrator):
    saved_fields = ("coef_", "intercept_", "floor_")
    keeps_class = False
    _mixes_classes: ClassVar[bool]

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        temperature, n_classes = fit_temperature(outputs, labels, weights), outputs.n_classes
        self.floor_ = _LOWEST_TEMPERED * temperature
        if not outputs.are_logits:
            self.floor_ = max(self.floor_, LOWEST_GRAPH_LOGIT)
        # Left in, a class without rows would be driven to a probability of 0.
        seen, labels_among_seen = np.unique(labels, return_inverse=True)
        if len(seen) < n_classes:
            warnings.warn(
                f"{n_classes - len(seen)} of the {n_classes} classes have no held-out row, so they "
                "get only temperature scaling.",
                stacklevel=3,
            )
        dtype = np.float64 if outputs.values.size <= _MAX_DOUBLE_VALUES else np.float32
        tempered = np.empty((len(seen), len(outputs)), dtype)
        for rows in row_blocks(*outputs.values.shape):
            tempered[:, rows] = self._features(outputs[rows], dtype).T[seen] / temperature
        counts = np.ones(len(labels)) if weights is None else weights
        found, intercept = fit_by_cross_validation(
            Rows(tempered, labels_among_seen, counts), self._mixes_classes
        )
        coef = np.eye(n_classes) if self._mixes_classes else np.ones(n_classes)
        if found.ndim == 2:
            coef[np.ix_(seen, seen)] = found
        else:  # the diagonal alone
            coef[(seen,) * coef.ndim] = found
        self.coef_, self.intercept_ = coef / temperature, np.zeros(n_classes)
        self.intercept_[seen] = intercept

    def _features(self, outputs: Outputs, dtype: type = np.float64) -> np.ndarray:
        features = log_softmax(outputs.logits, dtype)
        return np.maximum(features, self.floor_, out=features)

    def _remapped(self, outputs: Outputs) -> Outputs:
        features = self._features(outputs)
        mapped = features @ self.coef_.T if self._mixes_classes else features * self.coef_
        return Outputs(np.add(mapped, self.intercept_, out=mapped), True, outputs.given_shape)

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        ops, coef = outputs.ops, outputs.constant(self.coef_.T)
        features = ops.maximum(outputs.log_proba(), self.floor_)
        if not self._mixes_classes:
            return outputs.with_logits(features * coef + outputs.constant(self.intercept_))
        # A layer keeps the matrix among the weights; as a constant it would be saved as text.
        dense = outputs.keras.layers.Dense(
            self.n_classes_, kernel_initializer="zeros", trainable=False, dtype="float32"
        )
        logits = dense(features)
        dense.set_weights([coef, outputs.constant(self.intercept_)])
        return outputs.with_logits(logits)


class VectorScaling(_LinearCalibrator):
    """softmax(w * ln p + b), with a scale and an offset for each class. It may change the class.

    From Guo et al., "On Calibration of Modern Neural Networks". A penalty, chosen by
    cross-validation, holds it near temperature scaling where the rows are too few to do better.
    It learns the held-out rows' class balance, which should be that of new rows. A class without
    rows gets only the temperature.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities. The map is of ln p either way.

    Attributes
    ----------
    coef_, intercept_ : arrays of shape (K,)
        w and b.
    floor_ : float
        A lower ln p counts as this.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=1000)
    >>> logits = 2 * np.eye(3)[y] + rng.normal(size=(1000, 3)) + [2, 0, 0]  # class 0 is favoured
    >>> VectorScaling(from_logits=True).fit(logits, y).predict([[2, 1, 0]])
    array([1])
    """

    key, titles = "vector", {"vector": "Vector"}
    _mixes_classes = False


class DirichletCalibration(_LinearCalibrator):
    """softmax(W ln p + b), which also corrects confusions between classes. It may change the class.

    From Kull et al., "Beyond Temperature Scaling: Obtaining Well-Calibrated Multiclass
    Probabilities with Dirichlet Calibration". Cross-validation chooses their penalty off the
    diagonal, and a second one for the offsets and the diagonal. So with few rows for each class it
    falls back to vector scaling, and then to temperature scaling. As there, the held-out rows
    should have the class balance of new ones.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities. The map is of ln p either way.

    Attributes
    ----------
    coef_, intercept_ : arrays of shapes (K, K) and (K,)
        W and b.
    floor_ : float
        A lower ln p counts as this.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=1000)
    >>> logits = 2 * np.eye(3)[y] + rng.normal(size=(1000, 3))
    >>> swapped = logits[:, [1, 0, 2]]
    >>> DirichletCalibration(from_logits=True).fit(swapped, y).predict([[3, 0, 0]])
    array([1])
    """

    key, titles = "dirichlet", {"dirichlet": "Dirichlet"}
    _mixes_classes = True
