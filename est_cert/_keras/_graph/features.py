"""A network's penultimate features: what its last weighted layer takes."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, layers, ops

from est_cert._keras._graph.layers import has_graph, has_simple_graph, producer_of, with_xla_of
from est_cert._keras.seeding import seeded

_WIDEST = 4096
_ONLY_RESCALING = (layers.BatchNormalization, layers.LayerNormalization)


@dataclass(frozen=True)
class FeatureView:
    """``network`` gives each image's scores and then its features as one row, in one pass."""

    network: keras.Model
    head: keras.Layer
    n_scores: int

    @classmethod
    def of(cls, model: keras.Model, widest: int | None = None) -> "FeatureView | None":
        """None if the model has no graph, or branches meet after its last weighted layer."""
        if (found := _split_model(model)) is None:
            return None
        head, both = found
        given = [keras.Input(one.shape[1:], dtype=one.dtype) for one in both.outputs]
        scores = layers.Flatten(dtype="float32")(given[0])
        row = ops.concatenate([scores, as_feature_rows(given[1], widest)], axis=-1)
        return cls(_followed_by(both, given, row), head, scores.shape[-1])


def _followed_by(model: keras.Model, given: list[KerasTensor], result: KerasTensor) -> keras.Model:
    """The new steps get a model of their own, or their names may clash with a loaded model's."""
    steps = keras.Model(given, result, name="est_cert_rows")
    return keras.Model(model.inputs[0], steps(model.outputs), name=model.name)


def feature_view_of(network: keras.Model) -> FeatureView | None:
    """For the calibrators, which keep a sample of the features."""
    with seeded(0):
        if view := FeatureView.of(network, _WIDEST):
            with_xla_of(network, view.network)
    return view


def checked_witness(witness: object) -> keras.Model:
    """The witness as a model that gives one row for each image."""
    if not isinstance(witness, keras.Model):
        raise TypeError(f"witness must be a Keras 3 model; got {type(witness).__name__}.")
    if not has_simple_graph(witness):
        raise ValueError(
            "witness must be a Sequential or functional model, from one image to its embedding."
        )
    shape = witness.outputs[0].shape
    if len(shape) == 2 and shape[1] <= _WIDEST:
        return witness
    with seeded(0):
        given = [keras.Input(shape[1:], dtype=witness.outputs[0].dtype)]
        return with_xla_of(
            witness, _followed_by(witness, given, as_feature_rows(given[0], _WIDEST))
        )


def as_feature_rows(features: Any, widest: int | None = None) -> Any:
    """Shape (N, D) in float32. A map or a sequence of tokens is averaged.

    A flattened map can be far too wide to keep, so it is cut into parts that are added up.
    """
    features = ops.cast(features, "float32")
    if inner_axes := tuple(range(1, len(features.shape) - 1)):
        features = ops.mean(features, axis=inner_axes)
    if widest is None or (width := features.shape[-1] or 0) <= widest:
        return features
    n_folds = -(-width // widest)
    padded = ops.pad(features, [(0, 0), (0, -width % n_folds)])
    return ops.sum(ops.reshape(padded, (-1, n_folds, padded.shape[-1] // n_folds)), axis=1)


def _split_model(model: keras.Model) -> tuple[keras.Layer, keras.Model] | None:
    if not has_simple_graph(model) or (found := _split_tensor(model.outputs[0])) is None:
        return None
    head, scores, features = found
    # They may be the model's very input.
    features = layers.Identity(dtype="float32", name="est_cert_features")(features)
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
    is_opaque = getattr(operation, "weights", None) and not isinstance(operation, _ONLY_RESCALING)
    if is_opaque or (found := _split_tensor(inputs[0])) is None:
        return None
    head, before, features = found
    if before is not inputs[0]:  # the same call, with its other arguments, on the new source
        tensor = keras.Model(inputs[0], tensor, name=f"est_cert_{operation.name}")(before)
    return head, tensor, features
