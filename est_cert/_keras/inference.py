"""Running a network on NumPy images, without touching the user's own model."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._keras.fast_cpu import fast_for_inference
from est_cert._keras.graph import Shape, allows_xla, has_graph, image_shape_of

Tensor = Any


class Inference(keras.Model):
    """Layers in a row, always in inference mode and traced once.

    ``state`` holds further variables that they read, which JAX must be told about.
    """

    def __init__(self, steps: Sequence[keras.Layer], state: Any = None) -> None:
        super().__init__(autocast=False)
        self.steps = [fast_for_inference(step) for step in steps]
        self.state = state
        self.built = True
        if not all(map(allows_xla, steps)):
            self.jit_compile = False

    def call(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = call_for_inference(step, x)
        return keras.ops.cast(x, "float32")

    def run(
        self, images: np.ndarray, batch_size: int, before_batch: Callable[[], Any] = lambda: None
    ) -> np.ndarray:
        """Shape (N, ...), with one column for a flat output."""
        first = self.steps[0]
        images = conform(images, image_shape_of(first))
        dtype = first.inputs[0].dtype if has_graph(first) else "float32"
        outputs = []
        for rows in row_blocks(len(images), 1, batch_size):
            before_batch()
            outputs.append(self.predict_on_batch(images[rows].astype(dtype, copy=False)))
        result = np.concatenate(outputs)
        return result[:, None] if result.ndim == 1 else result


def call_for_inference(layer: keras.Layer, x: Tensor) -> Tensor:
    """A bare call would leave augmentation layers on."""
    if has_graph(layer) and isinstance(structure := getattr(layer, "input", None), dict | list):
        x = keras.tree.pack_sequence_as(structure, [x])
    outputs = keras.tree.flatten(layer(x, training=False))
    if len(outputs) != 1:
        raise ValueError(f"{layer.name} must have one output; it has {len(outputs)}.")
    return outputs[0]


def conform(images: np.ndarray, expected: Shape | None) -> np.ndarray:
    """Add or drop a grey image's channel axis to suit the model, or say what doesn't fit."""
    if expected is None:
        return images
    for candidate in (
        images,
        images[..., None],
        images[..., 0] if images.shape[-1] == 1 else images,
    ):
        shape = candidate.shape[1:]
        if len(shape) == len(expected) and all(e in (None, s) for e, s in zip(expected, shape)):
            return candidate
    raise ValueError(
        f"The model takes a batch of images of shape {expected}, but got a batch whose images "
        f"have shape {images.shape[1:]}. One image needs a batch axis, and a data set must be "
        "batched."
    )
