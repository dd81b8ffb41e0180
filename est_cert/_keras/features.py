"""A network's penultimate features: what its last weighted layer takes."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, layers, ops

from est_cert._keras.graph import has_graph, producer_of


@dataclass(frozen=True)
class FeatureView:
    """``network`` gives each image's scores and then its features as one row, in one pass."""

    network: keras.Model
    head: keras.Layer
    n_scores: int

    @classmethod
    def of(cls, model: keras.Model) -> "FeatureView | None":
        """None if the model has no graph, or branches meet after its last weighted layer."""
        if (found := _split_model(model)) is None:
            return None
        head, both = found
        scores, features = both.outputs
        scores = layers.Flatten(dtype="float32")(scores)
        row = ops.concatenate([scores, as_feature_rows(features)], axis=-1)
        return cls(keras.Model(both.inputs[0], row, name=model.name), head, scores.shape[-1])


def as_feature_rows(features: Any) -> Any:
    """Shape (N, D) in float32. A map or a sequence of tokens is averaged."""
    features = ops.cast(features, "float32")
    inner_axes = tuple(range(1, len(features.shape) - 1))
    return ops.mean(features, axis=inner_axes) if inner_axes else features


def _split_model(model: keras.Model) -> tuple[keras.Layer, keras.Model] | None:
    if not has_graph(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        return None
    if (found := _split_tensor(model.outputs[0])) is None:
        return None
    head, scores, features = found
    features = layers.Identity(dtype="float32")(features)  # they may be the model's very input
    return head, keras.Model(model.inputs[0], [scores, features], name=model.name)


def _split_tensor(tensor: KerasTensor) -> tuple[keras.Layer, KerasTensor, KerasTensor] | None:
    """The head, a tensor equal to this one, and the head's input."""
    operation, inputs = producer_of(tensor)
    if len(inputs) != 1:
        return None
    if has_graph(operation) and (inner := _split_model(operation)):
        return inner[0], *inner[1](inputs[0], training=False)
    if hasattr(operation, "kernel"):
        return operation, tensor, inputs[0]
    is_opaque = getattr(operation, "weights", None) and not _only_rescales(operation)
    if is_opaque or (found := _split_tensor(inputs[0])) is None:
        return None
    head, before, features = found
    return head, tensor if before is inputs[0] else _repeat(tensor, before), features


def _only_rescales(operation: Any) -> bool:
    return isinstance(operation, layers.BatchNormalization | layers.LayerNormalization)


def _repeat(tensor: KerasTensor, source: KerasTensor) -> KerasTensor:
    """The call that made ``tensor``, with its other arguments, on another source."""
    return keras.Model(producer_of(tensor)[1][0], tensor)(source)
