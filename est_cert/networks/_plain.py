"""The networks without shortcuts."""

from keras import KerasTensor, layers

from est_cert.networks._builder import Builder, batch_norm, network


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
            x = layers.Activation("relu")(batch_norm(add.conv(x, filters, 3, padding="same")))
        x = layers.MaxPooling2D()(x)
    return layers.GlobalAveragePooling2D()(x)


@network(initializer="glorot_uniform")
def mlp(x: KerasTensor, add: Builder) -> KerasTensor:
    """Three dense layers of 200 units, each followed by batch norm."""
    x = layers.Flatten()(x)
    for _ in range(3):
        x = batch_norm(add.dense(x, 200, activation="relu"))
    return x
