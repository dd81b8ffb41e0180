"""Deep ensembles."""

import warnings
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from est_cert._keras.graph import check_model, has_graph, image_shape_of, weights_digest
from est_cert._keras.inference import Inference
from est_cert.methods._predictor import Predictor


class DeepEnsemble(Predictor):
    """The mean of several trained networks' probabilities.

    From Lakshminarayanan et al., "Simple and Scalable Predictive Uncertainty Estimation using
    Deep Ensembles". `est_cert.training.train_ensemble` trains the members for you.

    Parameters
    ----------
    models : iterable of keras.Model
        With the same input and classes.
    from_logits : bool, default=False
        Whether they give logits.
    batch_size : int, default=64
        Images in each forward pass.

    Examples
    --------
    >>> from est_cert.networks import mlp
    >>> ensemble = DeepEnsemble([mlp((8, 8), 3, seed=seed) for seed in (0, 1)])
    >>> ensemble.predict_samples(np.zeros((5, 8, 8))).shape
    (2, 5, 3)
    """

    key, saved_fields = "deep_ensemble", ("models", "from_logits", "batch_size")

    def __init__(
        self, models: Iterable[keras.Model], *, from_logits: bool = False, batch_size: int = 64
    ) -> None:
        if isinstance(models, keras.Model):
            raise TypeError("models must be a list of Keras models; got a single model.")
        self.models = [check_model(model, f"models[{i}]") for i, model in enumerate(models)]
        if not self.models:
            raise ValueError("models is empty; an ensemble needs at least one member.")
        _require_same_classes([m.outputs[0].shape[1:] for m in self.models if has_graph(m)])
        if len({weights_digest(model) for model in self.models}) < len(self.models):
            warnings.warn(
                "Some members have identical weights, so they add nothing. A seeded initialiser "
                "makes every clone of a model the same.",
                stacklevel=2,
            )
        super().__init__(image_shape_of(self.models[0]), len(self.models), from_logits, batch_size)
        self._members = [Inference([model]) for model in self.models]

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        shapes = []
        for member in self._members:
            outputs = member.run(images, self.batch_size)
            shapes.append(outputs.shape[1:])
            _require_same_classes(shapes)
            yield outputs[None]


def _require_same_classes(shapes: list[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise ValueError(f"The members must have the same classes; their outputs are {shapes}.")
