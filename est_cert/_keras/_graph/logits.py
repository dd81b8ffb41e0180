"""A model's true logits, read from its graph.

The logarithm of the probabilities is no substitute: a confident softmax underflows to 0.
"""

from typing import Any, Literal

import keras
from keras import activations, layers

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


class LogitView:
    """``network`` is ``model`` without its final softmax or sigmoid, or None if it shows none.

    It shares every layer with ``model``, except for a copy of one with a built-in activation.
    ``head`` says which activation was taken off.
    """

    def __init__(self, model: keras.Model) -> None:
        self._copies: list[tuple[keras.Layer, keras.Layer]] = []
        self.head: Head | None = None
        with seeded(0):
            self.network = self._of_model(model)
        if self.network is not None:
            with_xla_of(model, self.network)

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
