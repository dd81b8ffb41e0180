"""New ensemble members from one model."""

from typing import Any

import keras
import numpy as np

from est_cert._base.progress import say
from est_cert._keras._graph.layers import all_layers, copy_weights, has_graph


class Template:
    """``fresh`` is "trainable" or "head": the layers that start anew in each member.

    With None, the template's weights decide.
    """

    def __init__(self, model: keras.Model, fresh: str | None) -> None:
        self.model, self.fresh = model, fresh
        self._first: keras.Model | None = None
        self._learners = [p for p in all_layers(model) if _own_weights(p) and not _is_frozen(p)]
        heads = [part for part in self._learners if hasattr(part, "kernel")]
        if fresh == "head" and not heads:
            raise ValueError("fresh='head' needs a trainable dense or convolutional layer.")
        self._head = heads[-1] if heads else None

    def member(self) -> keras.Model:
        """The members share one copy of the frozen layers, so those can run once for them all."""
        clone = _clone(self.model) if self._first is None else _clone(self._first, share=True)
        shared = set() if self._first is None else set(map(id, all_layers(self._first)))
        pairs = list(zip(all_layers(self.model), all_layers(clone), strict=True))
        self.fresh = self.fresh or self._suited_fresh(pairs)
        for original, copy in pairs:
            if id(copy) in shared:
                continue
            if _is_frozen(original):
                copy_weights(original, copy)  # Keras's clone starts these anew too
                copy.trainable = original.trainable
                continue
            is_kept = self.fresh == "head" and original is not self._head
            is_norm = isinstance(original, keras.layers.BatchNormalization)
            for old, new in zip(_own_weights(original), _own_weights(copy), strict=True):
                if is_kept or not (old.trainable or is_norm):  # as the kernel under LoRA
                    new.assign(old.numpy())
        if self._first is None:
            self._first = clone
        return clone

    def _suited_fresh(self, pairs: list[tuple[keras.Layer, keras.Layer]]) -> str:
        """Keep whatever has been learnt, and else start afresh, which varies the members most."""
        body = [part for part in self._learners if part is not self._head]
        if not body:
            return "trainable"
        if self._head is not None and any(
            _has_left_its_start(old, new)
            for original, copy in pairs
            if not _is_frozen(original)
            for old, new in zip(_own_weights(original), _own_weights(copy), strict=True)
        ):
            say("The template has been trained, so each member keeps all but its last layer.")
            return "head"
        drawn = [part for part in body if hasattr(part, "kernel_initializer")]
        if all(map(_is_as_first_drawn, drawn or self._learners)):
            return "trainable"
        raise ValueError(
            "The template's weights don't show whether it has been trained. Pass fresh='head' to "
            "keep all but its last layer, or fresh='trainable' to start afresh."
        )


def _clone(model: keras.Model, share: bool = False) -> keras.Model:
    def new_unless_frozen(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer) or _is_frozen(layer):
            return layer
        is_plain = has_graph(layer) and type(layer).__module__.startswith("keras.")
        return _clone(layer, share) if is_plain else type(layer).from_config(layer.get_config())

    if share and has_graph(model) and any(map(_is_frozen, all_layers(model))):
        return keras.models.clone_model(model, clone_function=new_unless_frozen)
    clone = keras.models.clone_model(model)
    if not clone.built:
        clone.build_from_config(model.get_build_config())
    return clone


def _is_frozen(layer: keras.Layer) -> bool:
    return bool(layer.weights) and not layer.trainable_weights


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    inner = {id(weight) for part in all_layers(layer)[1:] for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def _has_left_its_start(old: keras.Variable, new: keras.Variable) -> bool:
    """Biases and batch norm start from a constant, which gives training away."""
    start = new.numpy()
    return start.size > 1 and not np.ptp(start) and not np.array_equal(old.numpy(), start)


def _is_as_first_drawn(layer: keras.Layer) -> bool:
    """An initialiser repeats its draw, until a file loses its seed."""
    if not (hasattr(layer, "kernel_initializer") and hasattr(layer, "kernel")):
        return False
    return np.allclose(layer.kernel_initializer(tuple(layer.kernel.shape)), layer.kernel)
