"""What networks can share: an architecture, and a frozen trunk that runs once for many heads."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from est_cert._keras._graph.layers import (
    all_layers,
    has_graph,
    own_objects,
    producer_of,
    with_xla_of,
)
from est_cert._keras.seeding import seeded

_LINKS = ("keras_history", "input_layers", "output_layers")  # these refer to layers by name
_MAX_FEATURES = 2**15  # beyond it, an image's features take more room than is worth keeping


def architecture_of(model: keras.Model) -> str:
    """A digest of the layers' settings and wiring, less the names that differ from run to run."""
    names: dict[str, int] = {}

    def plain(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            kept = sorted(value.keys() - {"shared_object_id"})
            return [(one, plain(value[one], key if "dtype" in key else one)) for one in kept]
        if isinstance(value, list | tuple):
            return [plain(item, key) for item in value]
        is_name = isinstance(value, str) and key in ("name", *_LINKS)
        return names.setdefault(value, len(names)) if is_name else value

    parts = all_layers(model)
    if is_fully_described(model):
        described: Any = plain(model.get_config())
    else:
        described = [
            (type(part).__name__, plain(part.get_config()) if _is_stock_leaf(part) else None)
            for part in parts
        ]
    weights = [(weight.shape, weight.trainable) for weight in model.weights]
    # Normalization's statistics are constants in a traced graph.
    baked = [
        [weight.numpy().tobytes() for weight in part.weights]
        for part in parts
        if hasattr(part, "finalize_state")
    ]
    return hashlib.sha256(repr((described, weights, baked)).encode()).hexdigest()


def is_fully_described(model: keras.Model) -> bool:
    """Whether equal digests prove equal functions. A user's own code may do what no config says."""
    return has_graph(model) and not own_objects(model)


def _chain(model: keras.Model) -> list[Any] | None:
    """Equal if two run the very same layers, or equal ones without weights, one after another."""
    steps, tensor = [], model.outputs[0]
    while tensor is not model.inputs[0]:
        layer, index, output = tensor._keras_history
        call = layer._inbound_nodes[index].arguments
        if len(call.keras_tensors) != 1 or len(call.args) != 1:
            return None
        is_plain = isinstance(layer, keras.Layer) and not layer.weights and _is_stock_leaf(layer)
        what = (type(layer), repr(layer.get_config() | {"name": ""})) if is_plain else id(layer)
        steps.append((what, output, repr(call.kwargs)))
        (tensor,) = call.keras_tensors
    return [*steps, tensor.shape, tensor.dtype]


def _is_stock_leaf(layer: keras.Layer) -> bool:
    return not isinstance(layer, keras.Model) and not own_objects(layer)


class Split(NamedTuple):
    trunk: keras.Model
    head: keras.Model


def split_frozen(model: keras.Model) -> Split | None:
    """Views that share the model's layers. None unless all its first weights are frozen."""
    untaken = {id(weight) for weight in model.trainable_weights}
    if not (has_graph(model) and untaken and model.non_trainable_weights):
        return None
    cut = model.outputs[0]
    # Dropout, which has a random state and no weights, stays with the head.
    while untaken or _is_noise(producer_of(cut)[0]):
        operation, inputs = producer_of(cut)
        if len(inputs) != 1:
            return None
        untaken -= {id(weight) for weight in getattr(operation, "trainable_weights", ())}
        (cut,) = inputs
    shape = cut.shape[1:]
    if cut is model.inputs[0] or None in shape or np.prod(shape) > _MAX_FEATURES:
        return None
    with seeded(0):
        trunk = keras.Model(model.inputs[0], cut, name="trunk")
        if not is_frozen(trunk):
            return None
        head = keras.Model(cut, model.outputs[0], name="head")
    return Split(with_xla_of(model, trunk), with_xla_of(model, head))


def is_frozen(layer: keras.Layer) -> bool:
    return bool(layer.weights) and not layer.trainable_weights


def _is_noise(operation: object) -> bool:
    return (
        isinstance(operation, keras.Layer) and bool(operation.variables) and not operation.weights
    )


def learning_batch_norms(model: keras.Model) -> list[keras.Layer]:
    # A frozen block's inner layers don't say so themselves once it comes back from a file.
    trainable = set(map(id, model.trainable_weights))
    return [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        if trainable.issuperset(map(id, layer.trainable_weights))
    ]


def joined(trunk: keras.Model, head: keras.Model) -> keras.Model:
    with seeded(0):
        images = keras.Input(trunk.inputs[0].shape[1:], dtype=trunk.inputs[0].dtype)
        return with_xla_of(trunk, keras.Model(images, head(trunk(images))))


def is_same_trunk(first: keras.Model, second: keras.Model) -> bool:
    """Whether they use the very same variables, in the same way."""
    if list(map(id, first.weights)) != list(map(id, second.weights)):
        return False
    # A large backbone takes a second to describe, and is mostly one shared step of a chain.
    if (chain := _chain(first)) is not None and chain == _chain(second):
        return True
    return is_fully_described(first) and architecture_of(first) == architecture_of(second)


def shared_trunk(models: Sequence[keras.Model]) -> tuple[keras.Model, list[keras.Model]] | None:
    """The trunk of them all, and each one's head."""
    splits: list[Split] = []
    for model in models:
        split = split_frozen(model)
        if split is None or (splits and not is_same_trunk(splits[0].trunk, split.trunk)):
            return None
        splits.append(split)
    return splits[0].trunk, [split.head for split in splits]


def varies_in_training(trunk: keras.Model, images: np.ndarray) -> bool:
    """Whether it draws random numbers or moves statistics then, as augmentation layers do."""
    state = [variable.value for variable in trunk.non_trainable_variables]
    if len(state) == len(trunk.weights) and is_fully_described(trunk):
        return False
    x = keras.ops.cast(images, trunk.inputs[0].dtype)
    outputs, after = trunk.stateless_call([], state, x, training=True)
    pairs = zip([outputs, *after], [trunk(x, training=False), *state])
    return not all(np.array_equal(one, other) for one, other in pairs)
