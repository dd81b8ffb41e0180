"""Looking inside a Keras model. The uses of Keras's private attributes all live here."""

import hashlib
from collections.abc import Iterator
from typing import Any

import keras

from est_cert._keras.fast_cpu import original_of

Shape = tuple[int | None, ...]


def check_model(model: object, name: str = "model") -> keras.Model:
    if not isinstance(model, keras.Model):
        raise TypeError(f"{name} must be a Keras 3 model; got {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"{name} is not built yet. Train it, load it, or call it on a batch.")
    if has_graph(model):
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise ValueError(
                f"{name} must have one input and one output; it has {len(model.inputs)} and "
                f"{len(model.outputs)}. Make a keras.Model from the image to the class scores."
            )
        if len(shape := model.outputs[0].shape) > 2:
            raise ValueError(
                f"{name} must give one row of scores for each image; it gives {shape}."
            )
    return original_of(model)


def has_graph(layer: object) -> bool:
    """Whether this is a Sequential or functional model, whose graph says all that it does."""
    return (
        isinstance(layer, keras.Model)
        and hasattr(layer, "outputs")
        and type(layer).call.__module__.startswith("keras.")
    )


def image_shape_of(model: keras.Model) -> Shape | None:
    return tuple(model.inputs[0].shape[1:]) if has_graph(model) else None


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and every layer inside it, however deep, in the order in which they run."""
    inner = layer.layers if has_graph(layer) else layer._flatten_layers(False, recursive=False)
    found = [layer, *(deep for child in inner for deep in all_layers(child))]
    return list({id(item): item for item in found}.values())


def producer_of(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The operation that made a tensor, and that call's input tensors."""
    operation, node_index, _ = tensor._keras_history
    return operation, operation._inbound_nodes[node_index].input_tensors


def final_chain(model: keras.Model) -> Iterator[Any]:
    """The operations that everything passes through last, from the output backwards."""
    if not has_graph(model):
        return
    tensor = model.outputs[0]
    while len((step := producer_of(tensor))[1]) == 1:
        operation, (tensor,) = step
        if not has_graph(operation):
            yield operation
            continue
        inner = list(final_chain(operation))
        yield from inner
        if len(inner) != sum(not isinstance(op, keras.layers.InputLayer) for op in _ops(operation)):
            return  # it branches inside


def _ops(model: keras.Model) -> Iterator[Any]:
    for operation in getattr(model, "operations", None) or model.layers:
        yield from _ops(operation) if has_graph(operation) else [operation]


def copy_of(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """A built copy with the same weights, which shares nothing with the original."""
    twin = type(layer).from_config(layer.get_config() | changes)
    if build_config := layer.get_build_config():
        twin.build_from_config(build_config)
    copy_weights(layer, twin)
    return twin


def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    target.set_weights(source.get_weights())
    for layer in all_layers(target):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()  # Normalization goes on using its old statistics otherwise


def weights_digest(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()
