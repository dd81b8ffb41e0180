"""A network's true logits, and its penultimate features: what its last weighted layer takes.

Both are read from its graph. The logarithm of the probabilities is no substitute for the logits:
a confident softmax underflows to 0.
"""

from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import KerasTensor, activations, layers, ops

from est_cert._keras._graph.layers import (
    copy_of,
    copy_weights,
    has_simple_graph,
    producer_of,
    with_xla_of,
)
from est_cert._keras.seeding import seeded

# "sigmoid" is a single output, and "sigmoids" one for each class. Logits are "open".
Head = Literal["softmax", "sigmoid", "sigmoids", "open"]

_HARMLESS = (layers.Identity, layers.Flatten, layers.Reshape, layers.Dropout)
_WIDEST = 4096  # for the calibrators, which keep a sample of the features
_ONLY_RESCALING = (layers.BatchNormalization, layers.LayerNormalization)


class LogitView:
    """``network`` is ``model`` without its final softmax or sigmoid, or None if it shows none.

    It shares every layer with ``model``, except for a copy of one with a built-in activation.
    ``head`` says which activation was taken off.
    """

    def __init__(self, model: keras.Model) -> None:
        self._copies: list[tuple[keras.Layer, keras.Layer]] = []
        self.head: Head | None = None
        with seeded(0):
            network = self._of_model(model)
        self.network = None if network is None else with_xla_of(model, network)

    def refresh(self) -> None:
        """Follow the model's weights, in case it has been trained since."""
        for original, copy in self._copies:
            copy_weights(original, copy)

    def _of_model(self, model: keras.Model) -> keras.Model | None:
        if not has_simple_graph(model):
            return None
        logits = self._of_tensor(model.outputs[0])
        if logits is model.inputs[0]:
            logits = layers.Identity(name="est_cert_logits")(logits)
        return None if logits is None else keras.Model(model.inputs[0], logits, name=model.name)

    def _of_tensor(self, tensor: keras.KerasTensor) -> keras.KerasTensor | None:
        operation, inputs = producer_of(tensor)
        if len(inputs) != 1:
            return None
        source = inputs[0]
        if isinstance(operation, keras.Model):
            inner = self._of_model(operation)
            return None if inner is None else inner(source)
        if _is_harmless(operation):
            logits = self._of_tensor(source)
            return None if logits is None else operation(logits)
        is_single = len(tensor.shape) == 1 or tensor.shape[-1] == 1
        activation = _activation_of(operation, len(tensor.shape))
        if _is_function(activation, "sigmoid"):
            self.head = "sigmoid" if is_single else "sigmoids"
        elif _is_function(activation, "softmax", "softmax_v2") and not is_single:
            self.head = "softmax"
        else:
            return None
        if not getattr(operation, "weights", None):
            return source
        self._copies.append((operation, copy_of(operation, activation="linear")))
        return self._copies[-1][1](source)


def _is_function(activation: Any, *names: str) -> bool:
    """Whether it is Keras's or tf.nn's function of one of these names."""
    is_stock = str(getattr(activation, "__module__", "")).startswith(("keras.", "tensorflow."))
    return is_stock and getattr(activation, "__name__", None) in names


def _is_keras_op(operation: Any, *names: str) -> bool:
    kind = type(operation)
    return kind.__module__.startswith("keras.") and kind.__name__ in names


def _is_harmless(operation: Any) -> bool:
    """Whether it only reshapes or casts, and so may follow the activation."""
    if type(operation) is layers.Activation:
        return operation.activation is activations.linear
    return type(operation) in _HARMLESS or _is_keras_op(operation, "Cast", "Squeeze", "Reshape")


def _activation_of(operation: Any, rank: int) -> Any:
    if _is_keras_op(operation, "Softmax"):  # the layer, or keras.ops.softmax
        return activations.softmax if operation.axis in (-1, rank - 1) else None
    if _is_keras_op(operation, "Sigmoid"):
        return activations.sigmoid
    # Another library's layer may do more after its activation.
    is_known = type(operation).__module__.startswith(("keras.", "est_cert."))
    return getattr(operation, "activation", None) if is_known else None


@dataclass(frozen=True)
class FeatureView:
    """``network`` gives each image's scores and then its features as one row, in one pass."""

    network: keras.Model
    head: keras.Layer
    n_scores: int


def _followed_by(model: keras.Model, given: list[KerasTensor], result: KerasTensor) -> keras.Model:
    """The new steps get a model of their own, or their names may clash with a loaded model's."""
    steps = keras.Model(given, result, name="est_cert_rows")
    return keras.Model(model.inputs[0], steps(model.outputs), name=model.name)


def feature_view_of(model: keras.Model, widest: int | None = _WIDEST) -> FeatureView | None:
    """None if the model has no graph, or branches meet after its last weighted layer."""
    with seeded(0):
        if (found := _split_model(model)) is None:
            return None
        head, both = found
        given = [keras.Input(one.shape[1:], dtype=one.dtype) for one in both.outputs]
        scores = layers.Flatten(dtype="float32")(given[0])
        row = ops.concatenate([scores, as_feature_rows(given[1], widest)], axis=-1)
        network = with_xla_of(model, _followed_by(both, given, row))
    return FeatureView(network, head, scores.shape[-1])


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
    if inner := _split_model(operation):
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
