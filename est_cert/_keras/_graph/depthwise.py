"""Depthwise convolutions in place of the grouped ones with which KerasHub spells them.

TensorFlow's CPU kernel for the grouped form makes a MobileNet over ten times slower.
"""

import inspect
from functools import partial
from typing import Any

import keras
from keras import KerasTensor, layers, ops

from est_cert._keras._graph.layers import all_layers, own_weights

_KEPT_SETTINGS = (
    *("name", "dtype", "trainable", "kernel_size", "strides", "padding"),
    *("dilation_rate", "activation", "use_bias"),
)


def with_depthwise_layers(network: keras.Model) -> keras.Model:
    """The same function, as a graph whose clones and files are fast too. It takes the layers."""
    if not any(map(_is_depthwise, all_layers(network))):
        return network
    # A block builds its own layers again when it is loaded, so they must leave it for the graph.
    while any(map(_is_plain_block, network.layers)):
        network = keras.models.clone_model(
            network, clone_function=lambda layer: layer, call_function=_unrolled
        )
    return keras.models.clone_model(network, clone_function=_replaced)


def use_depthwise_kernels(model: keras.Model) -> keras.Model:
    """For a user's file that we opened, which must keep its classes, and be saved as it was."""
    if keras.backend.backend() == "tensorflow":
        for conv in filter(_is_depthwise, all_layers(model)):
            conv.convolution_op = partial(_convolve, conv.strides, conv.padding, conv.dilation_rate)
    return model


def _convolve(strides: Any, padding: str, dilation: Any, x: Any, kernel: Any) -> Any:
    kernel = ops.swapaxes(kernel, 2, 3)
    return ops.depthwise_conv(x, kernel, strides, padding, "channels_last", dilation)


def _is_depthwise(layer: Any) -> bool:
    return (
        type(layer) is layers.Conv2D
        and layer.built
        and layer.data_format == "channels_last"
        and layer.groups == layer.filters > 1 == layer.kernel.shape[2]
        and layer.strides[0] == layer.strides[1]
    )


def _is_plain_block(layer: Any) -> bool:
    """Whether it only wires other layers together, and in the same way during training."""
    if not isinstance(layer, keras.Layer) or isinstance(layer, keras.Model):
        return False
    has_no_weights_of_its_own = bool(layer.weights) and not own_weights(layer)
    return has_no_weights_of_its_own and len(inspect.signature(layer.call).parameters) == 1


def _unrolled(layer: Any, *inputs: Any, **options: Any) -> KerasTensor:
    if not _is_plain_block(layer):
        return layer(*inputs, **options)
    for index, part in enumerate(all_layers(layer)[1:]):
        part.name = f"{layer.name}_{index}"  # names must be unique in a graph
    return layer.call(*inputs)


def _replaced(layer: Any) -> Any:
    if not _is_depthwise(layer):
        return layer
    config = layer.get_config()
    depthwise = layers.DepthwiseConv2D.from_config({name: config[name] for name in _KEPT_SETTINGS})
    depthwise.build((None, None, None, layer.filters))
    kernel, *bias = layer.get_weights()
    depthwise.set_weights([kernel.swapaxes(2, 3), *bias])
    return depthwise
