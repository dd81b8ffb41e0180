"""The networks, and their table.

The residual ones are from He et al., "Deep Residual Learning for Image Recognition".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import keras
from keras import KerasTensor, layers, regularizers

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
                dense = partial(FlipoutDense, train_size=kl_rows) if variational else layers.Dense
                head = partial(dense, activation="softmax", dtype="float32", name="probabilities")
                return keras.Model(pixels, reseeded(head(num_classes))(x), name=trunk.__name__)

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


@network(initializer="glorot_uniform", min_side=32)
def lenet5(x: KerasTensor, add: Builder) -> KerasTensor:
    """LeNet-5 with 32 and 48 filters. Smaller images are zero-padded to 32 px."""
    for filters in (32, 48):
        x = layers.MaxPooling2D()(add.conv(x, filters, 5, activation="relu"))
    x = layers.Flatten()(x)
    for units in (120, 84):
        x = add.dense(x, units, activation="relu")
    return x


# With Glorot weights the signal fades over 13 ReLU layers, and training often never starts.
@network(initializer="he_normal", min_side=32)
def vgg16(x: KerasTensor, add: Builder) -> KerasTensor:
    """VGG-16's 13 convolutions under a global max-pool. Smaller images are padded to 32 px."""
    for filters, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            x = add.conv(x, filters, 3, padding="same", activation="relu")
        x = layers.MaxPooling2D()(x)
    return layers.GlobalMaxPooling2D()(x)


@network(initializer="he_normal", min_side=8)
def small_cnn(x: KerasTensor, add: Builder) -> KerasTensor:
    """Four convolutions with batch norm, which learn CIFAR-10 in minutes on a CPU."""
    for stage in ((32,), (64,), (128, 128)):
        for filters in stage:
            x = _relu(_batch_norm(add.conv(x, filters, 3, padding="same")))
        x = layers.MaxPooling2D()(x)
    return layers.GlobalAveragePooling2D()(x)


@network(initializer="glorot_uniform")
def mlp(x: KerasTensor, add: Builder) -> KerasTensor:
    """Three dense layers of 200 units, each followed by batch norm."""
    x = layers.Flatten()(x)
    for _ in range(3):
        x = _batch_norm(add.dense(x, 200, activation="relu"))
    return x


@network(initializer="he_normal", min_side=32)
def resnet50(x: KerasTensor, add: Builder) -> KerasTensor:
    """ResNet-50 (v1) under a global max-pool. Smaller images are zero-padded to 32 px."""
    x = _relu(_batch_norm(add.conv(layers.ZeroPadding2D(3)(x), 64, 7, strides=2)))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    for filters, depth, strides in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        shortcut = _batch_norm(add.conv(x, 4 * filters, 1, strides=strides))
        for block in range(depth):
            y = _relu(_batch_norm(add.conv(x, filters, 1, strides=1 if block else strides)))
            y = _relu(_batch_norm(add.conv(y, filters, 3, padding="same")))
            # A zero scale starts each block as the identity, which keeps early steps stable.
            y = _batch_norm(add.conv(y, 4 * filters, 1), gamma_initializer="zeros")
            x = shortcut = _relu(layers.Add()([shortcut, y]))
    return layers.GlobalMaxPooling2D()(x)


@network(initializer="he_normal")
def resnet20(x: KerasTensor, add: Builder) -> KerasTensor:
    """ResNet-20 (v1), as in Ovadia et al., "Can You Trust Your Model's Uncertainty?"."""
    conv = partial(add.conv, padding="same", kernel_regularizer=regularizers.L2(1e-4))
    x = _relu(_batch_norm(conv(x, 16, 3)))
    for stage, filters in enumerate((16, 32, 64)):
        for block in range(3):
            strides = 2 if stage and not block else 1
            y = _relu(_batch_norm(conv(x, filters, 3, strides=strides)))
            y = _batch_norm(conv(y, filters, 3))
            shortcut = conv(x, filters, 1, strides=2) if strides == 2 else x
            x = _relu(layers.Add()([shortcut, y]))
    return layers.GlobalAveragePooling2D()(x)


def _relu(x: KerasTensor) -> KerasTensor:
    return layers.Activation("relu")(x)


def _batch_norm(x: KerasTensor, gamma_initializer: str = "ones") -> KerasTensor:
    # Keras's momentum of 0.99 leaves the statistics far behind after a few hundred steps.
    return layers.BatchNormalization(momentum=0.9, gamma_initializer=gamma_initializer)(x)


FACTORIES = {
    factory.__name__: factory for factory in (lenet5, vgg16, resnet50, resnet20, small_cnn, mlp)
}
"""Each network's factory, by the name that ``--network`` takes."""
