"""The networks, and their table.

The residual ones are from He et al., "Deep Residual Learning for Image Recognition".
"""

from functools import partial

from keras import KerasTensor, layers, regularizers

from est_cert.networks._builder import Builder, network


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
