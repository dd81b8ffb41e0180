"""The calibrated model as stock Keras, and its twins without what LiteRT and ONNX lack.

They lack low precision, and most ways to resize.
"""

import math
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from est_cert._base.blocks import row_blocks
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import PROBABILITY_FLOOR
from est_cert._base.pixels import BYTE_RANGE, statistics_with
from est_cert._keras._graph.layers import (
    all_layers,
    copy_of,
    copy_weights,
    has_graph,
    is_unusual_resizing,
    linear_weights_of,
    own_objects,
    with_xla_of,
)
from est_cert._keras._running.inference import call_for_inference
from est_cert._keras._running.scorer import Scorer, networks_of
from est_cert._keras.seeding import seeded

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel

_SMALLEST_NORMAL = 1.2e-38  # runtimes flush smaller float32 values to 0
_HALF = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")


def deployable_model(fitted: "CalibratedModel", with_confidence: bool) -> keras.Model:
    scorer, calibrator, fitted_shape = fitted._scorer, fitted.calibrator_, fitted.image_shape_
    witnesses = scorer.witnesses if calibrator.reads_features else []
    parts = [*scorer.first_steps, *networks_of(scorer.model), *witnesses]
    for layer in (layer for part in parts for layer in all_layers(part)):
        if type(layer).__module__.startswith("est_cert."):
            raise ValueError(
                f"The model can't be exported: {type(layer).__name__} is not a stock Keras layer."
            )

    scorer.refresh()
    own_shape = scorer.image_shape if scorer.preprocess is None else None
    reads_pixels = calibrator.needs.pixel_statistics
    if own_shape and reads_pixels:  # their statistics hold only at the size of the fit
        own_shape = tuple(own or side for own, side in zip(own_shape, (*fitted_shape, 1)))
    with seeded(0):
        images = keras.Input(own_shape or fitted_shape, name="images")
        x = images if scorer.preprocess is None else _run(scorer.preprocess, images, "preprocess")
        scores, features = _scores_and_features(scorer, x, calibrator.reads_features)
        features += [_as_rows(_run(one, images, f"witness_{i}")) for i, one in enumerate(witnesses)]
        is_sigmoid = scores.shape[-1] == 1 and not scorer.multi_label
        value_range = fitted.value_range or BYTE_RANGE
        statistics = statistics_with(ops, images, value_range) if reads_pixels else None
        outputs = GraphOutputs(keras, _logits(scorer, scores), statistics, features=tuple(features))
        proba, confidence = calibrator.to_graph(outputs)
        wanted = {"probabilities": proba[:, 1:] if is_sigmoid else proba}
        if with_confidence:
            wanted["confidence"] = confidence if scorer.multi_label else confidence[:, 0]
        if calibrator.operating_point_:
            wanted["flag"] = calibrator.flag_graph(outputs)[:, 0]
        named = [layers.Identity(name=name, dtype="float32")(one) for name, one in wanted.items()]
        model = keras.Model(images, named if named[1:] else named[0], name="calibrated")
    for part in parts:
        with_xla_of(part, model)
    return model


def _logits(scorer: Scorer, scores: KerasTensor) -> KerasTensor:
    """Two for a sigmoid, and each label's log-odds for a multi-label head."""

    def log(proba: KerasTensor) -> KerasTensor:
        is_zero = ops.cast(ops.less(proba, _SMALLEST_NORMAL), "float32")
        return ops.log(ops.maximum(proba, is_zero)) + is_zero * math.log(PROBABILITY_FLOOR)

    if scorer.multi_label:
        return scores if scorer.gives_logits else log(scores) - log(1 - scores)
    if scores.shape[-1] > 1:
        return scores if scorer.gives_logits else log(scores)
    # Widened by broadcasting: LiteRT folds a column of zeros to one of no rows.
    row = GraphOutputs.constant
    return scores * row([0, 1]) if scorer.gives_logits else log(scores * row([-1, 1]) + row([1, 0]))


def _scores_and_features(
    scorer: Scorer, x: KerasTensor, reads_features: bool
) -> tuple[KerasTensor, list[KerasTensor]]:
    if not reads_features or (view := scorer.feature_view) is None:
        return _network_scores(scorer, x), []
    both = _run(view.network, x, "features")
    is_one_network = scorer.network is not None
    scores = both[:, : view.n_scores] if is_one_network else _network_scores(scorer, x)
    return scores, [both[:, view.n_scores :]]


def _network_scores(scorer: Scorer, x: KerasTensor) -> KerasTensor:
    if scorer.network is not None:
        return _as_rows(_run(scorer.network, x, "network"))
    return scorer.model.to_graph(lambda network, name: _as_rows(_run(network, x, name)))


def _run(layer: keras.Layer, x: KerasTensor, name: str) -> KerasTensor:
    """Call a layer inside a model of the given name: its own may clash with another's.

    Inference mode is fixed in the graph, or a SavedModel would keep augmentation on.
    """
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    return keras.Model(inputs, call_for_inference(layer, inputs), name=name)(x, training=False)


def _as_rows(scores: KerasTensor) -> KerasTensor:
    scores = scores if scores.dtype == "float32" else ops.cast(scores, "float32")
    return ops.expand_dims(scores, -1) if len(scores.shape) == 1 else scores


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
    parts = all_layers(layer) if has_graph(layer) else []
    if any(_needs_matrices(part) or _is_quantized_dense(part) for part in parts):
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
