"""Monte Carlo dropout."""

import math

import keras
from keras import layers, ops

from est_cert._keras._graph.layers import all_layers, check_model
from est_cert._keras._running.inference import Tensor
from est_cert.methods._layer_sampling import LayerSampler

_DROPOUTS = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout)
_SPATIAL = (layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
_SELU_FLOOR = -1.7580993408473766  # where alpha dropout sends a dropped unit


class MCDropout(LayerSampler):
    """The mean prediction over dropout masks.

    From Gal and Ghahramani, "Dropout as a Bayesian Approximation". Only dropout varies: batch
    norm and augmentation stay in inference mode. Each sample's masks serve all images.

    Parameters
    ----------
    model : keras.Model
        Trained with dropout. Spatial, Gaussian and alpha dropout count, also in nested models and
        in attention.
    n_samples : int, default=30
        How many versions of the network are averaged.
    last_layer_only : bool, default=False
        Sample only the last dropout layer. The layers before it then run once.
    seed : int or None, default=None
        Repeats the draws; None gives new ones.
    from_logits : bool, default=False
        Whether the model gives logits.
    batch_size : int or None, default=None
        Images in each forward pass. None suits the device. It is halved if memory runs out.

    Examples
    --------
    >>> import numpy as np
    >>> from est_cert.networks import mlp
    >>> dropout = MCDropout(mlp((8, 8), 3, dropout_rate=0.1), n_samples=2, seed=0)
    >>> dropout.predict_samples(np.zeros((5, 8, 8))).shape
    (2, 5, 3)
    """

    key, saved_fields = "mc_dropout", (*LayerSampler.saved_fields, "last_layer_only")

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
        model = check_model(model)
        dropouts = [part for part in all_layers(model) if isinstance(part, _DROPOUTS) and part.rate]
        if not dropouts:
            raise ValueError(
                f"The model {model.name!r} has no dropout layer with a rate above 0, so every "
                "sample would be the same. Train it with dropout."
            )
        self.last_layer_only = bool(last_layer_only)
        sampled = dropouts[-1:] if last_layer_only else dropouts
        super().__init__(model, sampled, _drop, n_samples, seed, from_logits, batch_size)


def _noise_shape(layer: layers.Layer, n_axes: int) -> tuple[int | None, ...]:
    """1 for each axis along which the mask is shared."""
    if not isinstance(layer, _SPATIAL):
        return getattr(layer, "noise_shape", None) or (None,) * n_axes
    pixels = (1,) * (n_axes - 2)
    is_channels_first = getattr(layer, "data_format", None) == "channels_first"
    return (None, None, *pixels) if is_channels_first else (None, *pixels, None)


def _drop(layer: layers.Layer, x: Tensor, seed: keras.random.SeedGenerator, group: int) -> Tensor:
    row_shape = tuple(ops.shape(x))[1:]
    tied_axes = _noise_shape(layer, len(x.shape))
    mask_shape = (group, 1, *(tied or side for tied, side in zip(tied_axes[1:], row_shape)))
    rate = layer.rate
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
