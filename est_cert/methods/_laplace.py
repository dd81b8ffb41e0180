"""The last-layer Laplace approximation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from est_cert._base.arguments import check_number, option
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import Saved
from est_cert._keras._graph.layers import check_model, image_shape_of, linear_weights_of
from est_cert._keras._graph.views import LogitView, feature_view_of
from est_cert._keras._running.chunks import Images, read_chunks
from est_cert._keras._running.inference import Inference
from est_cert._keras.seeding import resolve_seed
from est_cert.methods._predictor import SAMPLER_FIELDS, Predictor

_LOG_PRECISION_RANGE = (-20.0, 20.0)
_MAX_FEATURES = 8192  # their covariance takes 512 MB, and minutes to decompose
_LINEAR_TOLERANCE = 0.05  # of the largest logit, which allows for half precision


@dataclass(frozen=True, eq=False)
class KroneckerPosterior(Saved):
    """N(weights, (A kron B + prior_precision I)^-1), held as the eigenvectors of A and B.

    A is the mean of the inputs' outer products, and B the sum of the loss's Hessians in the logits.
    """

    key = "kronecker_posterior"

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
        input_values, input_axes = np.linalg.eigh(products / n_rows)
        class_values, class_axes = np.linalg.eigh(curvature)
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


class LastLayerLaplace(Predictor):
    """Uncertainty for a trained model in one pass over its training images, with no retraining.

    From Daxberger et al., "Laplace Redux: Effortless Bayesian Deep Learning". The last layer gets
    a Gaussian posterior around its trained weights, with a Kronecker-factored Hessian. The layers
    before it run once for all samples.

    Parameters
    ----------
    model : keras.Model
        Sequential or functional, with a dense layer or a 1x1 convolution as its head, on at most
        8,192 features.
    x : images
        Those that it was trained on, as an array or a data set.
    y : array of shape (N,) or (N, K)
        Left out if ``x`` is a data set.
    prior_precision : float, optional
        Of the Gaussian prior on the head's weights. The default maximises the marginal likelihood.
    seed : int or None, default=None
        Repeats the draws; None gives new ones.
    n_samples, from_logits, batch_size : various
        As in `Predictor`.

    Attributes
    ----------
    prior_precision : float

    Examples
    --------
    >>> from est_cert.data import load_splits
    >>> from est_cert.networks import mlp
    >>> from est_cert.training import Recipe, train
    >>> data = load_splits("digits")
    >>> network = train(mlp((8, 8, 1), 10, seed=0), *data.train, recipe=Recipe(epochs=1), seed=0)
    >>> LastLayerLaplace(network, *data.train, seed=0).predict(data.test.x).shape
    (449, 10)
    """

    key, saved_fields = "last_layer_laplace", SAMPLER_FIELDS

    def __init__(
        self,
        model: keras.Model,
        x: Images,
        y: Any = None,
        *,
        n_samples: int = 100,
        prior_precision: float | None = None,
        seed: int | None = None,
        from_logits: bool = False,
        batch_size: int | None = None,
    ) -> None:
        if prior_precision is not None:
            prior_precision = check_number("prior_precision", prior_precision, 1e-12)
        self.model, self.seed = check_model(model), resolve_seed(seed)
        super().__init__(image_shape_of(self.model), n_samples, from_logits, batch_size)
        self.networks, self._logit_view = [self.model], LogitView(self.model)
        logits = self._logit_view.network
        view = feature_view_of(self.model if logits is None else logits, widest=None)
        if view is None or not _is_linear_in_channels(view.head):
            raise ValueError(
                f"The last layer of {self.model.name!r} can't be found. Laplace needs a Sequential "
                "or functional model whose head is a dense layer or a 1x1 convolution."
            )
        if from_logits != (logits is None):
            has, advice = ("has no", "set") if logits is None else ("ends in a", "don't set")
            raise ValueError(
                f"The model {has} softmax or single sigmoid, so {advice} "
                f"{option('from_logits', True)}."
            )
        self._view, self._network = view, Inference([view.network])
        is_saved = isinstance(x, KroneckerPosterior)  # a file has that in place of the images
        self._posterior = x if is_saved else self._fit(x, y, prior_precision)

    def _fit(self, x: Images, y: Any, prior_precision: float | None) -> KroneckerPosterior:
        n_features = self._view.network.output_shape[-1] - self._view.n_scores
        if n_features > _MAX_FEATURES:
            raise ValueError(
                f"The head takes {n_features:,} features, and Laplace's limit is "
                f"{_MAX_FEATURES:,}. Pool them before the head."
            )
        kernel, bias = linear_weights_of(head := self._view.head, n_features)
        weights = np.vstack([kernel, bias]) if head.use_bias else kernel

        def checked_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for images, _ in read_chunks(x, y, labelled=True):  # the Hessian ignores the labels
                inputs, logits = self._inputs_and_logits(images)
                reach = _LINEAR_TOLERANCE * (1 + np.abs(logits[:8]).max())
                if np.abs(inputs[:8] @ weights - logits[:8]).max() > reach:
                    raise ValueError(
                        f"The model's logits are not those of its last weighted layer, "
                        f"{head.name!r}, so that layer's posterior would not describe them."
                    )
                yield inputs, logits

        return KroneckerPosterior.fit(checked_batches(), weights, prior_precision)

    @property
    def prior_precision(self) -> float:
        """As it was given, or as it was chosen."""
        return self._posterior.prior_precision

    def _inputs_and_logits(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self._network.run(images, self.batch_size)
        logits, features = np.split(rows, [self._view.n_scores], axis=1)
        for_bias = np.ones((len(rows), int(self._view.head.use_bias)), rows.dtype)
        return np.hstack([features, for_bias]), logits

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        self._logit_view.refresh()
        inputs, logits = self._inputs_and_logits(images)
        deviations, rng = self._posterior.deviations(inputs), np.random.default_rng(self.seed)
        for sample in range(self.n_samples):
            # In opposite pairs, so that the logits' mean is the network's own.
            if sample % 2 == 0:
                noise = rng.standard_normal(logits.shape[1], np.float32)
                change = (deviations * noise) @ self._posterior.class_axes.T
            drawn = logits - change if sample % 2 else logits + change
            if not self.from_logits:
                outputs = Outputs.read(drawn, True, "the model's output")
                drawn = outputs.finish(outputs.proba(), np.float32)
            yield drawn[None]

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"posterior": self._posterior}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(x=state.pop("posterior"), **state)


def _is_linear_in_channels(head: keras.Layer) -> bool:
    if type(head) is keras.layers.Conv2D:
        return head.kernel_size == (1, 1) and head.data_format == "channels_last"
    return type(head) is keras.layers.Dense
