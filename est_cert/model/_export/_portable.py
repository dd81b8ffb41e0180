"""Twins of a model without what LiteRT and ONNX lack: low precision, and most ways to resize."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from est_cert._base.blocks import row_blocks
from est_cert._keras._graph.layers import (
    all_layers,
    copy_of,
    copy_weights,
    has_graph,
    is_unusual_resizing,
    linear_weights_of,
    own_objects,
)

_HALF = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")


def has_low_precision(layer: keras.Layer) -> bool:
    return any(part.compute_dtype in _HALF or part.quantization_mode for part in all_layers(layer))


def needs_fixed_size(layer: keras.Layer) -> bool:
    """Whether its portable twin works only at an image size that is known beforehand."""
    return any(map(_needs_matrices, all_layers(layer)))


def portable(layer: keras.Layer) -> keras.Layer:
    if any(part.compute_dtype in _HALF for part in all_layers(layer)):
        config = _in_float32(keras.saving.serialize_keras_object(layer))
        # Safe mode guards against strangers' files. This is the caller's own model.
        twin = keras.saving.deserialize_keras_object(config, own_objects(layer), safe_mode=False)
        _copy_by_place(layer, twin)
        layer = twin
    return _with_plain_steps(layer)


def _copy_by_place(layer: keras.Layer, twin: keras.Layer) -> None:
    """A layer that several nested models share has a twin in each."""
    if not has_graph(layer):
        return copy_weights(layer, twin)
    for pair in zip(layer.layers, twin.layers, strict=True):
        _copy_by_place(*pair)


def _in_float32(config: Any) -> Any:
    if isinstance(config, dict):
        return {name: _in_float32(value) for name, value in config.items()}
    if isinstance(config, list | tuple):
        return type(config)(map(_in_float32, config))
    return "float32" if isinstance(config, str) and config in _HALF else config


def _needs_matrices(layer: Any) -> bool:
    if not is_unusual_resizing(layer) or layer.data_format != "channels_last":
        return False
    return not (layer.pad_to_aspect_ratio and layer.fill_value)  # that is not linear


def _is_quantized_dense(layer: Any) -> bool:
    return type(layer) is layers.Dense and bool(layer.quantization_mode)


def _with_plain_steps(layer: Any) -> Any:
    if _needs_matrices(layer):
        return _MatrixResizing(layer)
    if _is_quantized_dense(layer):
        return _dequantized(layer)
    if has_graph(layer) and (
        needs_fixed_size(layer) or any(map(_is_quantized_dense, all_layers(layer)))
    ):
        return keras.models.clone_model(layer, clone_function=_with_plain_steps)
    return layer


def _dequantized(dense: layers.Dense) -> layers.Dense:
    linear, width = copy_of(dense, activation="linear"), dense.kernel.shape[0]
    twin = layers.Dense(dense.units, dense.activation, name=dense.name, dtype="float32")
    twin.build((None, width))
    twin.set_weights(linear_weights_of(linear, width))
    return twin


class _MatrixResizing(layers.Layer):
    """Resizing is linear, and treats each axis alone: so it is two matrix products."""

    def __init__(self, resizing: layers.Resizing) -> None:
        super().__init__(name=resizing.name, dtype="float32")
        self.resizing = resizing
        self.built = True

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.resizing.compute_output_shape(input_shape)

    def call(self, x: Any, training: object = None) -> Any:
        import tensorflow as tf

        size = tuple(x.shape[1:3])
        if size == (self.resizing.height, self.resizing.width):
            return x
        with tf.init_scope():  # the matrices are worked out now, and enter the graph as constants
            down, across = (self._matrix(size, axis) for axis in (0, 1))
        x = ops.matmul(ops.transpose(x, (0, 3, 1, 2)), across)
        return ops.transpose(ops.matmul(ops.transpose(x, (0, 1, 3, 2)), down), (0, 3, 2, 1))

    def _matrix(self, size: tuple[int, ...], axis: int) -> np.ndarray:
        """Row i is what the layer makes of an image that is 1 on its i-th line along this axis."""
        lines = np.expand_dims(np.eye(size[axis], dtype=np.float32), (2 - axis, 3))
        rows = []
        for block in row_blocks(size[axis], size[0] * size[1]):
            images = np.broadcast_to(lines[block], (len(lines[block]), *size, 1))
            resized = np.asarray(self.resizing(images))[..., 0]
            rows.append(resized.take(resized.shape[2 - axis] // 2, axis=2 - axis))
        return np.concatenate(rows)
