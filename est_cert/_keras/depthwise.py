"""Depthwise convolutions that are written as grouped ones, as in KerasHub's MobileNets.

On TensorFlow, Keras sends those through XLA, which on a CPU makes a whole MobileNetV3 about ten
times as slow as the depthwise kernel does.
"""

from functools import partial
from typing import Any

import keras
from keras import layers, ops

from est_cert._keras.graph import all_layers


def use_depthwise_kernels(model: keras.Model) -> keras.Model:
    """Alters the model, so it is only for those that we opened. Its files stay the same."""
    if keras.backend.backend() == "tensorflow":
        for conv in filter(_is_depthwise, all_layers(model)):
            conv.convolution_op = partial(_convolve, conv.groups, conv.strides, conv.padding)
    return model


def _is_depthwise(conv: keras.Layer) -> bool:
    if type(conv) is not layers.Conv2D or not conv.built or conv.groups == 1:
        return False
    is_plain = conv.data_format == "channels_last" and conv.dilation_rate == (1, 1)
    return is_plain and conv.kernel.shape[2] == 1 and conv.strides[0] == conv.strides[1]


def _convolve(groups: int, strides: tuple[int, int], padding: str, x: Any, kernel: Any) -> Any:
    kernel = ops.reshape(kernel, (*kernel.shape[:2], groups, -1))
    return ops.depthwise_conv(x, kernel, strides, padding, "channels_last")
