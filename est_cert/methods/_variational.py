"""Prediction with a mean-field variational posterior."""

import keras
from keras import ops

from est_cert._keras._graph.layers import all_layers, check_model
from est_cert._keras._running.inference import Tensor
from est_cert.methods._layer_sampling import LayerSampler
from est_cert.networks import FlipoutConv2D, FlipoutDense

FlipoutLayer = FlipoutDense | FlipoutConv2D


class VariationalModel(LayerSampler):
    """The mean prediction over kernels drawn from a trained network's Flipout layers.

    Build the network with a factory's ``variational`` option, or from
    `est_cert.networks.FlipoutDense` and `FlipoutConv2D`. If only the last layer is variational,
    the layers before it run once.

    Parameters
    ----------
    model : keras.Model
        With at least one Flipout layer.
    n_samples : int, default=30
        How many versions of the network are averaged.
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
    >>> network = mlp((8, 8), 3, variational="last", train_size=100)
    >>> VariationalModel(network, n_samples=2).predict(np.zeros((5, 8, 8))).shape
    (5, 3)
    """

    key = "variational_model"

    def __init__(
        self,
        model: keras.Model,
        *,
        n_samples: int = 30,
        seed: int | None = None,
        from_logits: bool = False,
        batch_size: int | None = None,
    ) -> None:
        model = check_model(model)
        sampled = [layer for layer in all_layers(model) if isinstance(layer, FlipoutLayer)]
        if not sampled:
            raise ValueError(
                f"The model {model.name!r} has no variational layer. Build it with "
                "variational='all' or 'last', or from FlipoutDense and FlipoutConv2D."
            )
        super().__init__(model, sampled, _draw, n_samples, seed, from_logits, batch_size)


def _draw(layer: FlipoutLayer, x: Tensor, seed: keras.random.SeedGenerator, group: int) -> Tensor:
    if group == 1:
        return layer.call_with_sampled_kernel(x, seed)
    # A dense layer's output is Gaussian too, and far cheaper to draw than its whole kernel.
    x = ops.cast(x, layer.kernel.dtype)
    mean = ops.matmul(x, layer.kernel) + ops.cast(layer.bias, x.dtype)
    spread = ops.sqrt(ops.matmul(ops.square(x), ops.square(layer.stddev)))
    n_units = mean.shape[-1]
    draws = mean + spread * keras.random.normal((group, 1, n_units), seed=seed)
    return ops.cast(layer.activation(ops.reshape(draws, (-1, n_units))), layer.compute_dtype)
