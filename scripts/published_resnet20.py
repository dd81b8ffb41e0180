"""Y. Idelbayev's CIFAR-10 ResNet-20 (akamaster/pytorch_resnet_cifar10), as a stock Keras model.

    python scripts/published_resnet20.py WEIGHTS.npz resnet20.keras

WEIGHTS.npz holds that network's PyTorch state dict. The model takes raw pixels.
"""

import sys

import keras
import numpy as np
from keras import KerasTensor, layers, ops

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


def resnet20(state: dict[str, np.ndarray]) -> keras.Model:
    def conv_and_norm(x: KerasTensor, prefix: str, index: int, stride: int = 1) -> KerasTensor:
        kernel = state[f"{prefix}conv{index}.weight"].transpose(2, 3, 1, 0)
        if stride > 1:  # PyTorch pads every side; Keras's "same" would pad only two
            x = layers.ZeroPadding2D(1)(x)
        padding = "same" if stride == 1 else "valid"
        conv = layers.Conv2D(kernel.shape[3], 3, stride, padding, use_bias=False)
        norm = layers.BatchNormalization(epsilon=1e-5)
        x = norm(conv(x))
        conv.set_weights([kernel])
        norm.set_weights([state[f"{prefix}bn{index}.{part}"] for part in NORM_PARTS])
        return x

    pixels = keras.Input((32, 32, 3))
    x = layers.Rescaling((1 / (255 * DEVIATION)).tolist(), (-MEAN / DEVIATION).tolist())(pixels)
    x = ops.relu(conv_and_norm(x, "", 1))
    for stage in (1, 2, 3):
        for block in range(3):
            prefix, stride = f"layer{stage}.{block}.", 2 if stage > 1 and block == 0 else 1
            y = conv_and_norm(ops.relu(conv_and_norm(x, prefix, 1, stride)), prefix, 2)
            if stride > 1:
                half = x.shape[3] // 2
                x = ops.pad(x[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (half, half)))
            x = ops.relu(x + y)
    head = layers.Dense(10, activation="softmax")
    model = keras.Model(pixels, head(layers.GlobalAveragePooling2D()(x)), name="resnet20")
    head.set_weights([state["linear.weight"].T, state["linear.bias"]])
    return model


if __name__ == "__main__":
    weights, out = sys.argv[1:]
    resnet20({k.removeprefix("module."): v for k, v in np.load(weights).items()}).save(out)
