"""Running a network on NumPy images, without touching the user's own model."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._keras._graph.fast_cpu import fast_for_inference
from est_cert._keras._graph.layers import Shape, all_layers, allows_xla, has_graph, image_shape_of
from est_cert._keras.device import (
    device_name,
    is_out_of_memory,
    n_replicas,
    rounded_up,
    suited_batch_size,
)

Tensor = Any
Launch = Callable[[np.ndarray], Tensor]


class Inference(keras.Model):
    """Layers in a row, always in inference mode and traced once.

    ``state`` holds further variables that they read, which JAX must be told about. With
    ``as_they_are``, no faster twin stands in for them, and they run eagerly: that suits a few
    images, since a trace takes as long as a thousand small ones.
    """

    def __init__(
        self, steps: Sequence[keras.Layer], state: Any = None, as_they_are: bool = False
    ) -> None:
        super().__init__(autocast=False)
        self.steps = [step if as_they_are else fast_for_inference(step) for step in steps]
        self.state, self.as_they_are = state, as_they_are
        self.built = True
        self._traces: dict[Shape, Launch] = {}
        self._largest_batch = math.inf
        if not all(map(allows_xla, steps)):
            self.jit_compile = False

    def call(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = call_for_inference(step, x)
        return keras.ops.cast(x, "float32")

    def run(
        self,
        images: np.ndarray,
        batch_size: int | None = None,
        before_batch: Callable[[], Any] = lambda: None,
    ) -> np.ndarray:
        """Shape (N, ...), with one column for a flat output. None picks the device's batch size.

        Steps that give G rows for each image, stacked on the batch axis, make that (G N, ...).
        """
        images = conform(images, image_shape_of(self.steps[0]))
        wanted = batch_size or suited_batch_size(math.prod(images.shape[1:]))
        while True:
            size = int(min(wanted, self._largest_batch))
            try:
                result = self._run_batches(images, size, before_batch)
            except Exception as error:
                if not is_out_of_memory(error) or min(size, len(images)) == 1:
                    raise
                self._largest_batch = min(size, len(images)) // 2
                warnings.warn(
                    f"Out of memory, so predicting goes on in batches of {self._largest_batch}.",
                    stacklevel=2,
                )
            else:
                return result[:, None] if result.ndim == 1 else result

    def _run_batches(
        self, images: np.ndarray, size: int, before_batch: Callable[[], Any]
    ) -> np.ndarray:
        # XLA compiles anew for each batch size, so on a device a short batch is filled up.
        fills_up = device_name() != "cpu"
        launched = []
        for rows in row_blocks(len(images), 1, size):
            batch, n_rows = images[rows], rows.stop - rows.start
            n_run = min(size, 1 << (n_rows - 1).bit_length()) if fills_up else n_rows
            n_run = rounded_up(n_run, n_replicas())
            if n_run > n_rows:
                batch = np.resize(batch, (n_run, *batch.shape[1:]))
            before_batch()
            launched.append((self._launch(batch), n_run, n_rows))
        # Only now wait for the device, and fetch everything in one transfer.
        outputs, n_run, n_rows = zip(*launched)
        join = np.concatenate if isinstance(outputs[0], np.ndarray) else keras.ops.concatenate
        flat, fan_out = keras.ops.convert_to_numpy(join(outputs)), len(outputs[0]) // n_run[0]
        groups = [
            part.reshape(fan_out, -1, *flat.shape[1:])[:, :kept]
            for part, kept in zip(np.split(flat, fan_out * np.cumsum(n_run)[:-1]), n_rows)
        ]
        return np.concatenate(groups, axis=1).reshape(-1, *flat.shape[1:])

    def _launch(self, batch: np.ndarray) -> Tensor:
        first = self.steps[0]
        dtype = first.inputs[0].dtype if has_graph(first) else "float32"
        if self.as_they_are:
            return self(keras.ops.convert_to_tensor(batch.astype(dtype, copy=False)))
        if (shape := batch.shape[1:]) not in self._traces:
            trace = _jax_function if keras.backend.backend() == "jax" else _tensorflow_function
            self._traces[shape] = trace(self, shape, dtype)
        # Bytes are widened on the device, which quarters the transfer.
        pixels = batch if batch.dtype == np.uint8 else batch.astype(dtype, copy=False)
        return self._traces[shape](pixels)


def _tensorflow_function(model: keras.Model, shape: Shape, dtype: str) -> Launch:
    """Keras's own waits for each batch, and traces again for a second batch size."""
    import tensorflow as tf

    function = tf.function(lambda x: model(x), jit_compile=model.jit_compile or None)
    traced = function.get_concrete_function(tf.TensorSpec((None, *shape), dtype))
    return lambda batch: traced(tf.cast(tf.constant(batch), dtype))


def _jax_function(model: keras.Model, shape: Shape, dtype: str) -> Launch:
    """Keras's own gives the weights' memory away to the step, so a step that fails loses them."""
    import jax

    if not all(layer.built for layer in all_layers(model)):
        model(keras.ops.zeros((1, *shape), dtype))
    weights = set(map(id, model.weights))
    fixed = model.non_trainable_variables
    seeds = {index: state for index, state in enumerate(fixed) if id(state) not in weights}

    def step(values: list[list[Tensor]], x: Tensor) -> tuple[Tensor, list[Tensor]]:
        outputs, updated = model.stateless_call(*values, x.astype(dtype))
        return outputs, [updated[index] for index in seeds]

    compiled = jax.jit(step) if model.jit_compile else step

    def launch(batch: Tensor) -> np.ndarray:
        if (distribution := keras.distribution.distribution()) is not None:
            batch = jax.device_put(batch, distribution.get_data_layout(batch.shape).backend_layout)
        values = [[one.value for one in group] for group in (model.trainable_variables, fixed)]
        outputs, advanced = compiled(values, batch)
        outputs = np.asarray(outputs)  # a failure surfaces here, before any state is replaced
        for state, value in zip(seeds.values(), advanced):
            state.assign(value)
        return outputs

    return launch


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
    without_axis = images[..., 0] if images.shape[-1] == 1 else images
    for candidate in (images, images[..., None], without_axis):
        shape = candidate.shape[1:]
        if len(shape) == len(expected) and all(e in (None, s) for e, s in zip(expected, shape)):
            return candidate
    raise ValueError(
        f"The model takes a batch of images of shape {expected}, but got a batch whose images "
        f"have shape {images.shape[1:]}. One image needs a batch axis, and a data set must be "
        "batched."
    )
