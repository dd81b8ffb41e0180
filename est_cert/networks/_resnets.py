"""Residual networks from He et al., "Deep Residual Learning for Image Recognition"."""

from functools import partial

from keras import KerasTensor, layers, regularizers

from est_cert.networks._builder import Builder, batch_norm, network


@network(initializer="he_normal", min_side=32)
def resnet50(x: KerasTensor, add: Builder) -> KerasTensor:
    """ResNet-50 (v1) under a global max-pool. Smaller images are zero-padded to 32 px."""
    x = _relu(batch_norm(add.conv(layers.ZeroPadding2D(3)(x), 64, 7, strides=2)))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    for filters, depth, strides in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        shortcut = batch_norm(add.conv(x, 4 * filters, 1, strides=strides))
        for block in range(depth):
            y = _relu(batch_norm(add.conv(x, filters, 1, strides=1 if block else strides)))
            y = _relu(batch_norm(add.conv(y, filters, 3, padding="same")))
            # A zero scale starts each block as the identity, which keeps early steps stable.
            y = batch_norm(add.conv(y, 4 * filters, 1), gamma_initializer="zeros")
            x = shortcut = _relu(layers.Add()([shortcut, y]))
    return layers.GlobalMaxPooling2D()(x)


@network(initializer="he_normal")
def resnet20(x: KerasTensor, add: Builder) -> KerasTensor:
    """ResNet-20 (v1), as in Ovadia et al., "Can You Trust Your Model's Uncertainty?"."""
    conv = partial(add.conv, padding="same", kernel_regularizer=regularizers.L2(1e-4))
    x = _relu(batch_norm(conv(x, 16, 3)))
    for stage, filters in enumerate((16, 32, 64)):
        for block in range(3):
            strides = 2 if stage and not block else 1
            y = _relu(batch_norm(conv(x, filters, 3, strides=strides)))
            y = batch_norm(conv(y, filters, 3))
            shortcut = conv(x, filters, 1, strides=2) if strides == 2 else x
            x = _relu(layers.Add()([shortcut, y]))
    return layers.GlobalAveragePooling2D()(x)


def _relu(x: KerasTensor) -> KerasTensor:
    return layers.Activation("relu")(x)
