"""The Laplace posterior of one linear layer, with a Kronecker-factored Hessian."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from est_cert._base.outputs import softmax
from est_cert._base.saving import Saved

_LOG_PRECISION_RANGE = (-20.0, 20.0)


@dataclass(frozen=True, eq=False)
class KroneckerPosterior(Saved):
    """N(weights, (A kron B + prior_precision I)^-1), held as the eigenvectors of A and B.

    A is the mean of the inputs' outer products, and B the sum of the loss's Hessians in the logits.
    """

    key = "kronecker_posterior"
    saved_fields = ("input_axes", "input_values", "class_axes", "class_values", "prior_precision")

    input_axes: np.ndarray  # (D, D)
    input_values: np.ndarray  # (D,)
    class_axes: np.ndarray  # (K, K)
    class_values: np.ndarray  # (K,)
    prior_precision: float

    @classmethod
    def fit(
        cls,
        batches: Iterable[tuple[np.ndarray, np.ndarray]],
        weights: np.ndarray,
        prior_precision: float | None = None,
    ) -> "KroneckerPosterior":
        """``batches`` yields (inputs, logits). Without a prior, that of most evidence is used."""
        products, curvature, n_rows = np.zeros(()), np.zeros(()), 0
        for inputs, logits in batches:
            proba = expit(logits, dtype=np.float64) if logits.shape[1] == 1 else softmax(logits)
            wide = inputs.astype(np.float64)
            products = products + wide.T @ wide
            curvature = curvature + np.diag(proba.sum(axis=0)) - proba.T @ proba
            n_rows += len(inputs)
        (input_values, input_axes), (class_values, class_axes) = (
            np.linalg.eigh(factor) for factor in (products / n_rows, curvature)
        )
        input_values, class_values = input_values.clip(0), class_values.clip(0)
        if prior_precision is None:
            prior_precision = _most_evident(np.outer(input_values, class_values), weights)
        input_axes, class_axes = input_axes.astype(np.float32), class_axes.astype(np.float32)
        return cls(input_axes, input_values, class_axes, class_values, prior_precision)

    def deviations(self, inputs: np.ndarray) -> np.ndarray:
        """Each row's logits vary independently along ``class_axes``, by this much: (N, K)."""
        variances = 1 / (np.outer(self.input_values, self.class_values) + self.prior_precision)
        return np.sqrt(np.square(inputs @ self.input_axes) @ variances.astype(np.float32))


def _most_evident(curvatures: np.ndarray, weights: np.ndarray) -> float:
    """MacKay's condition: precision x |weights|^2 is the number of weights that the data fix."""
    squared_length = float(np.sum(np.square(weights, dtype=np.float64)))

    def slope(log_precision: float) -> float:
        precision = np.exp(log_precision)
        return float(np.sum(curvatures / (curvatures + precision)) - precision * squared_length)

    low, high = _LOG_PRECISION_RANGE
    if slope(low) <= 0 or slope(high) >= 0:
        raise ValueError(
            "These images can't determine the prior: the last layer is untrained, or certain of "
            "every one of them. Give prior_precision, such as 1."
        )
    return float(np.exp(brentq(slope, low, high, xtol=1e-6)))
