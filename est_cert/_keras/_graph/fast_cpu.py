"""The CPU fast paths.

TensorFlow's CPU convolution gradients are slow when the map is small and the channels are many,
which is most of VGG-16 and ResNet-50 on 32 px images. Those become matrix products. Batch norm,
which Keras spells out in a dozen passes over its input, becomes TensorFlow's fused kernel.

KerasHub spells depthwise convolutions as grouped ones, whose CPU kernel makes a MobileNet over ten
times slower. Those become depthwise again.
"""

import inspect
from functools import partial
from typing import Any

import cv2
import keras
from keras import KerasTensor, layers, ops

from est_cert._keras._graph.layers import all_layers, has_simple_graph, own_weights
from est_cert._keras.device import device_name

Tensor = Any

_MAX_SIDE, _MAX_SIDE_WITH_AVX_512 = 8, 2
_AVX_512 = 13  # OpenCV's number for this CPU feature
_MIN_CHANNELS = 64
_MIN_FUSED_EPSILON = 1.001e-5
_FUSED_DTYPES = ("float32", "bfloat16")
_KEPT_SETTINGS = (
    *("name", "dtype", "trainable", "kernel_size", "strides", "padding"),
    *("dilation_rate", "activation", "use_bias"),
)


def fast_on_cpu(model: keras.Model) -> keras.Model:
    """A twin of ``model`` that shares its weights, and trains faster on a CPU.

    Compile and fit the twin, with any callbacks, and go on using ``model``. Saving the twin
    saves ``model``, so files hold stock layers. On a GPU, and for a subclassed model, this
    returns ``model`` itself.

    It fuses batch norm, and computes convolutions on small maps as matrix products. Use it along
    with ``TF_ENABLE_ONEDNN_OPTS=1``, which alone can slow deep networks down. With AVX-512, oneDNN
    is on by default, and the twin gains little.

    Parameters
    ----------
    model : keras.Model
        Training the twin changes its weights.

    Returns
    -------
    keras.Model
        The twin, not compiled; or ``model``.

    Examples
    --------
    >>> from est_cert.networks import mlp
    >>> model = mlp((8, 8), 3)
    >>> fast_on_cpu(model).count_params() == model.count_params()
    True
    """
    if device_name() != "cpu" or not _is_graph(model):
        return model
    clone = keras.models.clone_model(model, clone_function=_faster, recursive=True)
    return _Twin(clone.inputs[0], clone.outputs[0], model)


def fast_for_inference(layer: keras.Layer) -> keras.Layer:
    """Fuses bfloat16 batch norm, which Keras would take through float32 and back."""

    def gains(part: Any) -> bool:
        is_norm = type(part) is layers.BatchNormalization
        return is_norm and part.compute_dtype == "bfloat16" and _can_fuse(part)

    def holds_any(part: Any) -> bool:
        return any(map(holds_any, part.layers)) if _is_graph(part) else gains(part)

    if not (_is_graph(layer) and holds_any(layer)) or device_name() != "cpu":
        return layer
    return keras.models.clone_model(
        layer, clone_function=lambda p: _FusedBatchNorm(p) if gains(p) else p, recursive=True
    )


def _is_graph(model: keras.Model) -> bool:
    return has_simple_graph(model) and not isinstance(model, _Twin)


class _Twin(keras.Model):
    def __init__(self, inputs: Any, outputs: Any, original: keras.Model) -> None:
        super().__init__(inputs, outputs, name=original.name)
        self.original_of_twin = lambda: original  # an attribute would be tracked as a sublayer
        self.save, self.save_weights = original.save, original.save_weights
        self.load_weights, self.export = original.load_weights, original.export


def _faster(layer: Any) -> Any:
    if type(layer) is layers.Conv2D and _gains(layer):
        return _MatrixConv(layer)
    if type(layer) is layers.BatchNormalization and _can_fuse(layer):
        return _FusedBatchNorm(layer)
    return layer


def _can_fuse(norm: layers.BatchNormalization) -> bool:
    is_plain = norm.center and norm.scale and not (norm.activity_regularizer or norm.synchronized)
    is_map = len(norm.input.shape) == 4 and norm.axis in (-1, 3)
    is_supported = norm.epsilon >= _MIN_FUSED_EPSILON and norm.compute_dtype in _FUSED_DTYPES
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return is_tensorflow and is_plain and is_map and is_supported and not getattr(norm, "renorm", 0)


def _gains(conv: layers.Conv2D) -> bool:
    is_plain = conv.data_format == "channels_last" and conv.groups == 1
    if not is_plain or conv.dilation_rate != (1, 1) or conv.activity_regularizer:
        return False
    _, height, width, channels = conv.input.shape
    if None in (height, width) or max(height, width) > _MAX_SIDE or channels < _MIN_CHANNELS:
        return False
    if conv.kernel_size == (3, 3):
        # With AVX-512, oneDNN's own kernel wins on all but the smallest maps.
        if cv2.checkHardwareSupport(_AVX_512) and max(height, width) > _MAX_SIDE_WITH_AVX_512:
            return False
        return conv.strides == (1, 1) and conv.padding == "same" and channels >= 2 * _MIN_CHANNELS
    return conv.kernel_size == (1, 1)


class _MatrixConv(layers.Layer):
    def __init__(self, conv: layers.Conv2D) -> None:
        super().__init__(name=conv.name, dtype=conv.dtype_policy, trainable=conv.trainable)
        self.conv = conv
        self.built = True

    def call(self, x: Tensor) -> Tensor:
        conv, kernel = self.conv, self.conv.kernel
        height, width = x.shape[1:3]
        if conv.strides != (1, 1):
            x = x[:, :: conv.strides[0], :: conv.strides[1]]
        elif conv.kernel_size == (3, 3) and height == width == 1:
            kernel = kernel[1, 1]  # the other taps see only padding
        elif conv.kernel_size == (3, 3):
            padded = ops.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
            taps = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
            x = ops.concatenate(taps, axis=-1)
        y = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), ops.reshape(kernel, (-1, conv.filters)))
        if conv.use_bias:
            y = y + conv.bias
        return conv.activation(ops.reshape(y, (-1, *x.shape[1:3], conv.filters)))


class _FusedBatchNorm(layers.Layer):
    def __init__(self, norm: layers.BatchNormalization) -> None:
        super().__init__(name=norm.name, dtype=norm.dtype_policy, trainable=norm.trainable)
        self.norm = norm
        self.built = self.supports_masking = True

    def call(self, x: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        import tensorflow as tf

        norm = self.norm
        if mask is not None:  # the fused kernel takes none
            return norm(x, training=training, mask=mask)
        fused = partial(
            tf.compat.v1.nn.fused_batch_norm,
            x,
            norm.gamma.value,
            norm.beta.value,
            epsilon=norm.epsilon,
        )
        if not (training and norm.trainable):
            return fused(norm.moving_mean.value, norm.moving_variance.value, is_training=False)[0]
        y, mean, unbiased = fused()
        # Keras tracks the biased variance.
        variance = unbiased * (1 - 1 / ops.cast(ops.prod(tf.shape(x)[:3]), "float32"))
        for moving, value in ((norm.moving_mean, mean), (norm.moving_variance, variance)):
            moving.assign(moving * norm.momentum + value * (1 - norm.momentum))
        return y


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
