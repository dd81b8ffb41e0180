"""ECE and Brier for ``model.compile``. They equal the array versions in `est_cert.metrics`."""

from typing import Any

import keras
import numpy as np
from keras import ops

from est_cert._base.arguments import check_count

Tensor = Any


class _RowMetric(keras.metrics.Metric):
    """The absolute values of some terms' means over the rows, added up."""

    _settings: tuple[str, ...] = ("from_logits",)

    def __init__(
        self, shape: tuple[int, ...], from_logits: bool, name: str, dtype: str | None
    ) -> None:
        super().__init__(name=name, dtype=dtype or "float32")
        self.from_logits = from_logits
        self._direction = "down"  # tells EarlyStopping and ModelCheckpoint that lower is better
        self.total_weight = self.add_variable((), "zeros", name="total_weight")
        self.totals = self.add_variable(shape, "zeros", name="totals")

    def _terms(self, targets: Tensor, proba: Tensor) -> Tensor:
        """Each row's, from arguments of shape (N, K)."""
        raise NotImplementedError

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        """Add a batch.

        Parameters
        ----------
        y_true : tensor of shape (N,) or (N, 1), or one-hot
            The true classes.
        y_pred : tensor of shape (N, K), (N, 1) or (N,)
            The model's outputs.
        sample_weight : tensor of shape (N,) or None, default=None
            None weighs all rows equally.
        """
        proba, targets = ops.cast(y_pred, self.dtype), ops.cast(y_true, self.dtype)
        n_columns = proba.shape[1] if len(proba.shape) == 2 else 1
        proba = ops.reshape(proba, (-1, n_columns))
        if self.from_logits:
            proba = ops.sigmoid(proba) if n_columns == 1 else ops.softmax(proba)
        if n_columns > 1 and tuple(targets.shape[1:]) != (n_columns,):
            labels = ops.cast(ops.ravel(targets), "int32")
            targets = ops.one_hot(labels, n_columns, dtype=self.dtype)
        weights = ops.ones_like(proba[:, 0])
        if sample_weight is not None:
            weights *= ops.ravel(ops.cast(sample_weight, self.dtype))
        terms = self._terms(ops.reshape(targets, (-1, n_columns)), proba)
        self.total_weight.assign_add(ops.sum(weights))
        self.totals.assign_add(ops.sum(weights * ops.transpose(terms), axis=-1))

    def result(self) -> Tensor:
        """The figure over the batches so far.

        Returns
        -------
        scalar tensor
            0 before the first batch.
        """
        return ops.divide_no_nan(ops.sum(ops.abs(self.totals)), self.total_weight)

    def get_config(self) -> dict[str, Any]:
        """What Keras needs to make it again.

        Returns
        -------
        dict
            The constructor's arguments.
        """
        return super().get_config() | {name: getattr(self, name) for name in self._settings}


@keras.saving.register_keras_serializable("est_cert")
class BrierScore(_RowMetric):
    """`est_cert.metrics.brier_score`, as a Keras metric. Labels are integers or one-hot.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the model gives logits.
    name : str, default="brier"
        Its key in Keras's logs.
    dtype : str or None, default=None
        None means float32.

    Examples
    --------
    >>> float(BrierScore()(np.array([0]), np.array([[0.5, 0.5]])))
    0.5
    """

    def __init__(
        self, *, from_logits: bool = False, name: str = "brier", dtype: str | None = None
    ) -> None:
        super().__init__((), from_logits, name, dtype)

    def _terms(self, targets: Tensor, proba: Tensor) -> Tensor:
        return ops.sum(ops.square(proba - targets), axis=1)


@keras.saving.register_keras_serializable("est_cert")
class ExpectedCalibrationError(_RowMetric):
    """`est_cert.metrics.expected_calibration_error` with uniform bins, as a Keras metric.

    Parameters
    ----------
    n_bins : int, default=15
        The number of bins, of equal width.
    from_logits : bool, default=False
        Whether the model gives logits.
    name : str, default="ece"
        Its key in Keras's logs.
    dtype : str or None, default=None
        None means float32.

    Examples
    --------
    >>> float(ExpectedCalibrationError()(np.array([0]), np.array([[0.75, 0.25]])))
    0.25
    """

    _settings = ("from_logits", "n_bins")

    def __init__(
        self,
        *,
        n_bins: int = 15,
        from_logits: bool = False,
        name: str = "ece",
        dtype: str | None = None,
    ) -> None:
        super().__init__((check_count("n_bins", n_bins),), from_logits, name, dtype)
        self.n_bins = int(n_bins)
        # Rounded down, so that comparing in float32 gives the same bins as in float64.
        exact = np.arange(1, n_bins) / n_bins
        rounded = exact.astype(self.dtype)
        self._edges = np.where(rounded > exact, np.nextafter(rounded, -rounded), rounded)

    def _terms(self, targets: Tensor, proba: Tensor) -> Tensor:
        confidence = ops.max(proba, axis=1, keepdims=True)
        happened = ops.take_along_axis(targets, ops.argmax(proba, axis=1)[:, None], axis=1)
        bins = ops.sum(ops.cast(confidence > self._edges, "int32"), axis=1)
        return (happened - confidence) * ops.one_hot(bins, self.n_bins, dtype=self.dtype)
