"""Deep ensembles."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from est_cert._keras._graph.layers import check_model, has_graph, image_shape_of, weights_digest
from est_cert._keras._graph.sharing import joined, shared_trunk
from est_cert._keras._running.inference import Inference
from est_cert.methods._predictor import Predictor


class DeepEnsemble(Predictor):
    """The mean of several trained networks' probabilities.

    From Lakshminarayanan et al., "Simple and Scalable Predictive Uncertainty Estimation using
    Deep Ensembles". `est_cert.training.train_ensemble` trains the members for you. If they share
    the layers of a frozen backbone, it runs once for them all, and is saved once.

    Parameters
    ----------
    models : iterable of keras.Model
        With the same input and classes.
    from_logits, batch_size : various
        As in `Predictor`.

    Examples
    --------
    >>> from est_cert.networks import mlp
    >>> ensemble = DeepEnsemble([mlp((8, 8), 3, seed=seed) for seed in (0, 1)])
    >>> ensemble.predict_samples(np.zeros((5, 8, 8))).shape
    (2, 5, 3)
    """

    key, saved_fields = "deep_ensemble", ("models", "from_logits", "batch_size")

    def __init__(
        self,
        models: Iterable[keras.Model],
        *,
        from_logits: bool = False,
        batch_size: int | None = None,
    ) -> None:
        if isinstance(models, keras.Model):
            raise TypeError("models must be a list of Keras models; got a single model.")
        self.models = [check_model(model, f"models[{i}]") for i, model in enumerate(models)]
        if not self.models:
            raise ValueError("models is empty; an ensemble needs at least one member.")
        _require_same_classes([m.outputs[0].shape[1:] for m in self.models if has_graph(m)])
        self._trunk: keras.Model | None
        self._trunk, self._heads = shared_trunk(self.models) or (None, self.models)
        if len({weights_digest(head) for head in self._heads}) < len(self.models):
            warnings.warn(
                "Some members have identical weights, so they add nothing. A seeded initialiser "
                "makes every clone of a model the same.",
                stacklevel=2,
            )
        super().__init__(image_shape_of(self.models[0]), len(self.models), from_logits, batch_size)
        self.networks = self.models
        self._features = None if self._trunk is None else Inference([self._trunk])
        self._members = [Inference([head]) for head in self._heads]

    def _graph(self, run: Callable[[keras.Model, str], keras.KerasTensor]) -> keras.KerasTensor:
        members = [run(model, f"member_{index}") for index, model in enumerate(self.models)]
        if self.from_logits:
            members = [ops.sigmoid(m) if m.shape[-1] == 1 else ops.softmax(m) for m in members]
        return sum(members[1:], members[0]) / len(members)

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        if self._features is not None:
            images = self._features.run(images, self.batch_size)
        shapes = []
        for member in self._members:
            outputs = member.run(images, self.batch_size)
            shapes.append(outputs.shape[1:])
            _require_same_classes(shapes)
            yield outputs[None]

    def _state(self) -> dict[str, Any]:
        parts = {} if self._trunk is None else {"trunk": self._trunk, "models": self._heads}
        return super()._state() | parts

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        if (trunk := state.pop("trunk", None)) is not None:
            state["models"] = [joined(trunk, head) for head in state["models"]]
        return cls(**state)


def _require_same_classes(shapes: list[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise ValueError(f"The members must have the same classes; their outputs are {shapes}.")
