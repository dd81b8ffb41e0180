"""New ensemble members from one model."""

import warnings
from typing import Any

import keras
import numpy as np

from est_cert._keras.graph import all_layers, copy_weights, has_graph


class Template:
    """``fresh`` is "trainable" or "head": the layers that start anew in each member."""

    def __init__(self, model: keras.Model, fresh: str) -> None:
        self.model, self.fresh = model, fresh
        self._first: keras.Model | None = None
        trained = [part for part in all_layers(model) if _own_weights(part) and part.trainable]
        heads = [part for part in trained if hasattr(part, "kernel")]
        if fresh == "head" and not heads:
            raise ValueError("fresh='head' needs a trainable dense or convolutional layer.")
        self._head = heads[-1] if heads else None

    def member(self) -> keras.Model:
        """The members share one copy of the frozen layers, so those can run once for them all."""
        clone = _clone(self.model) if self._first is None else _clone(self._first, share=True)
        shared = set() if self._first is None else set(map(id, all_layers(self._first)))
        is_trained = False
        for original, copy in zip(all_layers(self.model), all_layers(clone), strict=True):
            if id(copy) in shared:
                continue
            if _is_frozen(original):
                copy_weights(original, copy)  # Keras's clone starts these anew too
                copy.trainable = original.trainable
            elif original is not self._head:
                for old, new in zip(_own_weights(original), _own_weights(copy), strict=True):
                    if self.fresh == "head":
                        new.assign(old.numpy())
                    elif self._first is None:
                        is_trained = is_trained or _has_left_its_start(old, new)
        if is_trained:
            warnings.warn(
                "The template has been trained, but its trainable layers start afresh in each "
                "member. To fine-tune it, pass fresh='head', or freeze its backbone.",
                stacklevel=2,
            )
        if self._first is None:
            self._first = clone
        return clone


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
