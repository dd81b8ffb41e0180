"""What the factories share: their arguments, and where dropout and variational layers go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras
from keras import KerasTensor, layers

from est_cert._base.arguments import check_choice, check_count, check_number
from est_cert._keras.seeding import reseeded, seeded
from est_cert.networks._variational import FlipoutConv2D, FlipoutDense

_FACTORY_DOC = """{summary}

Parameters
----------
input_shape : (height, width, channels) or (height, width)
    The shape of one image.
num_classes : int
    At least 2.
dropout_rate : float, default=0.0
    Dropout before every convolution and dense layer, except on the raw input.
dropout_layers : "all" or "last", default="all"
    "last" puts dropout before the final dense layer only.
variational : None, "all" or "last", default=None
    Which layers get a Gaussian posterior over their kernel.
train_size : int or None, default=None
    The number of training images, which scales the KL term. Needed with ``variational``.
seed : int or None, default=None
    Repeats the initial weights and the training noise. Global random state is left alone.

Returns
-------
keras.Model
    Untrained and not compiled. It takes pixels from 0 to 255, and ends in a softmax.

Examples
--------
>>> {name}((32, 32, 3), 10).output_shape
(None, 10)
"""


@dataclass
class Builder:
    """Adds weighted layers, each with the dropout and the posterior that were asked for."""

    initializer: str
    hidden_dropout: float
    variational: bool
    train_size: int
    on_raw_input: bool = True

    def conv(self, x: KerasTensor, filters: int, size: int, **options: Any) -> KerasTensor:
        return self._add(x, layers.Conv2D, FlipoutConv2D, filters, size, **options)

    def dense(self, x: KerasTensor, units: int, **options: Any) -> KerasTensor:
        return self._add(x, layers.Dense, FlipoutDense, units, **options)

    def _add(
        self, x: KerasTensor, plain: type, flipout: type, *sizes: int, **options: Any
    ) -> KerasTensor:
        if self.hidden_dropout and not self.on_raw_input:
            x = reseeded(layers.Dropout(self.hidden_dropout))(x)
        self.on_raw_input = False
        options["kernel_initializer"] = self.initializer
        if not self.variational:
            return reseeded(plain(*sizes, **options))(x)
        options.pop("kernel_regularizer", None)  # the prior takes its place
        return reseeded(flipout(*sizes, train_size=self.train_size, **options))(x)


Trunk = Callable[[KerasTensor, Builder], KerasTensor]


class Factory(Protocol):
    __name__: str

    def __call__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        dropout_rate: float = 0.0,
        dropout_layers: str = "all",
        variational: str | None = None,
        train_size: int | None = None,
        seed: int | None = None,
    ) -> keras.Model: ...


def network(*, initializer: str, min_side: int = 1) -> Callable[[Trunk], Factory]:
    """Turn a function from scaled pixels to features into a public network factory."""

    def decorate(trunk: Trunk) -> Factory:
        def factory(
            input_shape: Sequence[int],
            num_classes: int,
            *,
            dropout_rate: float = 0.0,
            dropout_layers: str = "all",
            variational: str | None = None,
            train_size: int | None = None,
            seed: int | None = None,
        ) -> keras.Model:
            num_classes = check_count("num_classes", num_classes, minimum=2)
            check_number("dropout_rate", dropout_rate, 0, 0.999)
            check_choice("dropout_layers", dropout_layers, ("all", "last"))
            check_choice("variational", variational, (None, "all", "last"))
            kl_rows = check_count("train_size", train_size) if variational else 1
            hidden_dropout = dropout_rate if dropout_layers == "all" else 0.0
            builder = Builder(initializer, hidden_dropout, variational == "all", kl_rows)
            with seeded(seed):
                pixels, x = _scaled_input(input_shape, min_side)
                x = trunk(x, builder)
                if dropout_rate:
                    x = reseeded(layers.Dropout(dropout_rate))(x)
                # float32 even under mixed precision: calibration needs exact logits.
                head = {"activation": "softmax", "dtype": "float32", "name": "probabilities"}
                if variational:
                    x = reseeded(FlipoutDense(num_classes, train_size=kl_rows, **head))(x)
                else:
                    x = reseeded(layers.Dense(num_classes, **head))(x)
                return keras.Model(pixels, x, name=trunk.__name__)

        # Not functools.wraps, which would show the trunk's signature in help().
        factory.__name__ = factory.__qualname__ = trunk.__name__
        factory.__module__ = trunk.__module__
        factory.__doc__ = _FACTORY_DOC.format(summary=trunk.__doc__, name=trunk.__name__)
        return factory

    return decorate


def _scaled_input(input_shape: Sequence[int], min_side: int) -> tuple[KerasTensor, KerasTensor]:
    shape = tuple(check_count("Each entry of input_shape", side) for side in input_shape)
    if len(shape) not in (2, 3):
        raise ValueError(f"input_shape must be (height, width[, channels]); got {shape}.")
    pixels = keras.Input(shape, name="pixels")
    x = layers.Rescaling(1 / 255)(pixels)
    if len(shape) == 2:
        x = layers.Reshape((*shape, 1))(x)
    missing = [max(0, min_side - side) for side in shape[:2]]
    if any(missing):
        x = layers.ZeroPadding2D(tuple((n // 2, n - n // 2) for n in missing))(x)
    return pixels, x
