"""A model as a frozen trunk and a trainable head, so that the trunk can run once for many heads."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from est_cert._keras._graph.architecture import architecture_of, is_fully_described, is_same_chain
from est_cert._keras._graph.layers import all_layers, has_graph, producer_of, with_xla_of
from est_cert._keras.seeding import seeded

_MAX_FEATURES = 2**15  # beyond it, an image's features take more room than is worth keeping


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
    return is_same_chain(first, second) or (
        is_fully_described(first) and architecture_of(first) == architecture_of(second)
    )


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
