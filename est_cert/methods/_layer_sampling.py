"""Predictors whose samples come from noise in some layers, while all else is in inference mode."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np

from est_cert._keras._graph.layers import (
    all_layers,
    copy_of,
    final_chain,
    has_graph,
    image_shape_of,
    with_xla_of,
)
from est_cert._keras._running.inference import Inference, Tensor
from est_cert._keras.seeding import resolve_seed, seeded
from est_cert.methods._predictor import Predictor

_MAX_GROUP = 128
_GROUPED_ROWS = 256  # all their samples are in memory at once
_DRAWS_PER_GROUP = 2**16  # keeps apart the stretches of the random stream that groups use

# (layer, inputs, seed generator, G) -> G noisy outputs for each row, stacked on the batch axis
NoisyCall = Callable[[Any, Tensor, keras.random.SeedGenerator, int], Tensor]


class LayerSampler(Predictor):
    """Runs a view of ``model`` in which ``noisy_call`` stands in for each of ``noisy_layers``."""

    saved_fields: ClassVar[tuple[str, ...]] = (
        "model",
        "n_samples",
        "seed",
        "from_logits",
        "batch_size",
    )

    def __init__(
        self,
        model: keras.Model,
        noisy_layers: list[keras.Layer],
        noisy_call: NoisyCall,
        n_samples: int,
        seed: int | None,
        from_logits: bool,
        batch_size: int | None,
    ) -> None:
        super().__init__(image_shape_of(model), n_samples, from_logits, batch_size)
        self.model, self.networks = model, [model]
        self.seed = resolve_seed(seed)
        self._group = 1
        if _is_only_in_head(model, noisy_layers):
            # The noisy layer fans each row out into many, so the trunk runs once for them all.
            self._group, self._rows_at_once = min(self.n_samples, _MAX_GROUP), _GROUPED_ROWS
        self._generator = keras.random.SeedGenerator(0)

        def sample(layer: keras.Layer, inputs: Tensor, training: object = None) -> Tensor:
            return noisy_call(layer, inputs, self._generator, self._group)

        with seeded(0):
            view = with_xla_of(model, _noisy_view(model, noisy_layers, sample))
            self._network = Inference([view], self._generator)

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        for index, done in enumerate(range(0, self.n_samples, self._group)):
            # Rewinding before each batch gives every image the same version of the network.
            state = np.array([self.seed, index * _DRAWS_PER_GROUP]) % (2**31 - 1)
            rewind = partial(
                self._generator.state.assign, state.astype(self._generator.state.dtype)
            )
            outputs = self._network.run(images, self.batch_size, rewind)
            yield outputs.reshape(self._group, len(images), -1)[: self.n_samples - done]


def _is_only_in_head(model: keras.Model, noisy_layers: list[keras.Layer]) -> bool:
    """Whether there is one noisy layer, on flat features, and no path goes around it."""
    return (
        len(noisy_layers) == 1
        and sum(step is noisy_layers[0] for step in final_chain(model)) == 1
        and len(noisy_layers[0].output.shape) == 2
    )


class _Noisy(keras.layers.Layer):
    def __init__(self, layer: keras.Layer, sample: Callable[..., Tensor]) -> None:
        super().__init__(name=layer.name, dtype=layer.dtype_policy)
        self.layer = layer
        self.sample = sample
        self.built = True

    def call(self, inputs: Tensor, training: object = None) -> Tensor:
        return self.sample(self.layer, inputs)

    def compute_output_spec(self, inputs: Any, training: object = None) -> Any:
        return self.layer.compute_output_spec(inputs)


def _noisy_view(
    model: keras.Model, noisy_layers: list[keras.Layer], sample: Callable[..., Tensor]
) -> keras.Model:
    noisy_ids = {id(layer) for layer in noisy_layers}

    def swap(layer: Any) -> Any:
        if id(layer) in noisy_ids:
            return _Noisy(layer, sample)
        inner = all_layers(layer) if isinstance(layer, keras.Layer) else []
        hidden = [index for index, part in enumerate(inner) if id(part) in noisy_ids]
        if not hidden:
            return layer
        # No graph shows how it uses them (attention, a subclassed model), so change a copy.
        try:
            twin = copy_of(layer)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(
                f"{layer.name} hides a layer that must be sampled, and can't be copied. "
                f"Give {type(layer).__name__} a get_config() and a build()."
            ) from error
        twin_parts = all_layers(twin)
        for index in hidden:
            twin_parts[index].call = partial(sample, twin_parts[index])
        return twin

    if not has_graph(model):
        return swap(model)
    return keras.models.clone_model(model, clone_function=swap, recursive=True)
