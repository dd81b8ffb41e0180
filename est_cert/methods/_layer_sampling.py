"""Dropout and variational inference: noise in some layers, with all else in inference mode."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from est_cert._keras._graph.layers import (
    all_layers,
    check_model,
    copy_of,
    final_chain,
    has_graph,
    image_shape_of,
    with_xla_of,
)
from est_cert._keras._running.inference import Inference, Tensor
from est_cert._keras.seeding import resolve_seed, seeded
from est_cert.methods._predictor import SAMPLER_FIELDS, Predictor
from est_cert.networks import FlipoutConv2D, FlipoutDense

_MAX_GROUP = 128
_GROUPED_ROWS = 256  # all their samples are in memory at once
_DRAWS_PER_GROUP = 2**16  # keeps apart the stretches of the random stream that groups use
_DROPOUTS = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout)
_SPATIAL = (layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
_SELU_FLOOR = -1.7580993408473766  # where alpha dropout sends a dropped unit


class LayerSampler(Predictor):
    """Runs a view of ``model`` in which `_noisy_call` stands in for each of `_noisy_layers`."""

    def __init__(
        self,
        model: keras.Model,
        *,
        n_samples: int = 30,
        seed: int | None = None,
        from_logits: bool = False,
        batch_size: int | None = None,
    ) -> None:
        self.model = model = check_model(model)
        super().__init__(image_shape_of(model), n_samples, from_logits, batch_size)
        self.networks, self.seed, noisy_layers = [model], resolve_seed(seed), self._noisy_layers()
        self._group = 1
        first, *others = noisy_layers
        is_only_in_head = not others and sum(step is first for step in final_chain(model)) == 1
        if is_only_in_head and len(first.output.shape) == 2:
            # The noisy layer fans each row out into many, so the trunk runs once for them all.
            self._group, self._rows_at_once = min(self.n_samples, _MAX_GROUP), _GROUPED_ROWS
        self._generator = keras.random.SeedGenerator(0)
        with seeded(0):
            view = with_xla_of(model, _noisy_view(model, noisy_layers, self._noisy_call))
            self._network = Inference([view], self._generator)

    def _noisy_layers(self) -> list[keras.Layer]:
        raise NotImplementedError

    def _noisy_call(self, layer: Any, x: Tensor, training: object = None) -> Tensor:
        """``_group`` noisy outputs for each row, stacked on the batch axis."""
        raise NotImplementedError

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        stream = self._generator.state
        for index, done in enumerate(range(0, self.n_samples, self._group)):
            # Rewinding before each batch gives every image the same version of the network.
            state = np.array([self.seed, index * _DRAWS_PER_GROUP]) % (2**31 - 1)
            rewind = partial(stream.assign, state.astype(stream.dtype))
            outputs = self._network.run(images, self.batch_size, rewind)
            yield outputs.reshape(self._group, len(images), -1)[: self.n_samples - done]


class _Noisy(keras.layers.Layer):
    def __init__(self, layer: keras.Layer, sample: Callable[..., Tensor]) -> None:
        super().__init__(name=layer.name, dtype=layer.dtype_policy)
        self.layer = layer
        self.sample = sample
        self.built = True

    def call(self, inputs: Tensor, training: object = None) -> Tensor:
        return self.sample(self.layer, inputs)

    def compute_output_spec(self, inputs: Any, training: object = None) -> Any:
        return self.layer.compute_output_spec(inputs)


def _noisy_view(
    model: keras.Model, noisy_layers: list[keras.Layer], sample: Callable[..., Tensor]
) -> keras.Model:
    noisy_ids = {id(layer) for layer in noisy_layers}

    def swap(layer: Any) -> Any:
        if id(layer) in noisy_ids:
            return _Noisy(layer, sample)
        inner = all_layers(layer) if isinstance(layer, keras.Layer) else []
        hidden = [index for index, part in enumerate(inner) if id(part) in noisy_ids]
        if not hidden:
            return layer
        # No graph shows how it uses them (attention, a subclassed model), so change a copy.
        try:
            twin = copy_of(layer)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(
                f"{layer.name} hides a layer that must be sampled, and can't be copied. "
                f"Give {type(layer).__name__} a get_config() and a build()."
            ) from error
        twin_parts = all_layers(twin)
        for index in hidden:
            twin_parts[index].call = partial(sample, twin_parts[index])
        return twin

    if not has_graph(model):
        return swap(model)
    return keras.models.clone_model(model, clone_function=swap, recursive=True)


class MCDropout(LayerSampler):
    """The mean prediction over dropout masks.

    From Gal and Ghahramani, "Dropout as a Bayesian Approximation". Only dropout varies: batch
    norm and augmentation stay in inference mode. Each sample's masks serve all images.

    Parameters
    ----------
    model : keras.Model
        Trained with dropout. Spatial, Gaussian and alpha dropout count, also in nested models and
        in attention.
    last_layer_only : bool, default=False
        Sample only the last dropout layer. The layers before it then run once.
    seed : int or None, default=None
        Repeats the draws; None gives new ones.
    n_samples, from_logits, batch_size : various
        As in `Predictor`.

    Examples
    --------
    >>> from est_cert.networks import mlp
    >>> dropout = MCDropout(mlp((8, 8), 3, dropout_rate=0.1), n_samples=2, seed=0)
    >>> dropout.predict_samples(np.zeros((5, 8, 8))).shape
    (2, 5, 3)
    """

    key, saved_fields = "mc_dropout", (*SAMPLER_FIELDS, "last_layer_only")

    def __init__(
        self,
        model: keras.Model,
        *,
        n_samples: int = 30,
        last_layer_only: bool = False,
        seed: int | None = None,
        from_logits: bool = False,
        batch_size: int | None = None,
    ) -> None:
        self.last_layer_only = bool(last_layer_only)
        super().__init__(
            model, n_samples=n_samples, seed=seed, from_logits=from_logits, batch_size=batch_size
        )

    def _noisy_layers(self) -> list[keras.Layer]:
        found = [one for one in all_layers(self.model) if isinstance(one, _DROPOUTS) and one.rate]
        if not found:
            raise ValueError(
                f"The model {self.model.name!r} has no dropout layer with a rate above 0, so every "
                "sample would be the same. Train it with dropout."
            )
        return found[-1:] if self.last_layer_only else found

    def _noisy_call(self, layer: Any, x: Tensor, training: object = None) -> Tensor:
        row_shape, rate, seed = tuple(ops.shape(x))[1:], layer.rate, self._generator
        tied_axes = _noise_shape(layer, len(x.shape))[1:]
        mask_shape = (self._group, 1, *(tied or side for tied, side in zip(tied_axes, row_shape)))
        if isinstance(layer, layers.GaussianDropout):
            spread = math.sqrt(rate / (1 - rate))
            noisy = x * ops.cast(keras.random.normal(mask_shape, 1.0, spread, seed=seed), x.dtype)
        else:
            kept = ops.cast(keras.random.uniform(mask_shape, seed=seed) >= rate, x.dtype)
            if isinstance(layer, layers.AlphaDropout):
                gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
                noisy = gain * (x * kept + _SELU_FLOOR * (1 - kept - rate))
            else:
                noisy = x * (kept / (1 - rate))
        return ops.reshape(noisy, (-1, *row_shape))


def _noise_shape(layer: layers.Layer, n_axes: int) -> tuple[int | None, ...]:
    """1 for each axis along which the mask is shared."""
    if not isinstance(layer, _SPATIAL):
        return getattr(layer, "noise_shape", None) or (None,) * n_axes
    pixels = (1,) * (n_axes - 2)
    is_channels_first = getattr(layer, "data_format", None) == "channels_first"
    return (None, None, *pixels) if is_channels_first else (None, *pixels, None)


class VariationalModel(LayerSampler):
    """The mean prediction over kernels drawn from a trained network's Flipout layers.

    Build the network with a factory's ``variational`` option, or from
    `est_cert.networks.FlipoutDense` and `FlipoutConv2D`. If only the last layer is variational,
    the layers before it run once.

    Parameters
    ----------
    model : keras.Model
        With at least one Flipout layer.
    seed : int or None, default=None
        Repeats the draws; None gives new ones.
    n_samples, from_logits, batch_size : various
        As in `Predictor`.

    Examples
    --------
    >>> from est_cert.networks import mlp
    >>> network = mlp((8, 8), 3, variational="last", train_size=100)
    >>> VariationalModel(network, n_samples=2).predict(np.zeros((5, 8, 8))).shape
    (5, 3)
    """

    key, saved_fields = "variational_model", SAMPLER_FIELDS

    def _noisy_layers(self) -> list[keras.Layer]:
        kinds = FlipoutDense, FlipoutConv2D
        if not (found := [one for one in all_layers(self.model) if isinstance(one, kinds)]):
            raise ValueError(
                f"The model {self.model.name!r} has no variational layer. Build it with "
                "variational='all' or 'last', or from FlipoutDense and FlipoutConv2D."
            )
        return found

    def _noisy_call(self, layer: Any, x: Tensor, training: object = None) -> Tensor:
        group, seed = self._group, self._generator
        if group == 1:
            return layer.call_with_sampled_kernel(x, seed)
        # A dense layer's output is Gaussian too, and far cheaper to draw than its whole kernel.
        x = ops.cast(x, layer.kernel.dtype)
        mean = ops.matmul(x, layer.kernel) + ops.cast(layer.bias, x.dtype)
        spread = ops.sqrt(ops.matmul(ops.square(x), ops.square(layer.stddev)))
        n_units = mean.shape[-1]
        draws = mean + spread * keras.random.normal((group, 1, n_units), seed=seed)
        return ops.cast(layer.activation(ops.reshape(draws, (-1, n_units))), layer.compute_dtype)
