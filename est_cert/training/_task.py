"""What a network is to learn: its training and validation images, and what each class counts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from scipy.special import expit, softmax

from est_cert._base.arguments import check_choice, check_number
from est_cert._base.progress import progress_bar
from est_cert._keras._graph.layers import final_chain
from est_cert._keras._graph.views import LogitView
from est_cert._keras._running.checks import head_of_scores
from est_cert._keras._running.inference import Inference
from est_cert._keras.device import one_ahead
from est_cert.training._examples import Batch, Examples, Rows, on_disk

_VALIDATION_SHARE, _SCREENED_ROWS = 0.1, 2048
_SMALLEST_PROBABILITY = 1e-30
_N_PROBED = 64  # images on which a model shows whether it gives probabilities

ClassWeight = str | Mapping[int, float] | None


@dataclass(frozen=True)
class Task:
    training: Examples
    validation: Examples | None
    class_weights: np.ndarray
    n_outputs: int
    from_logits: bool

    @property
    def loss(self) -> keras.Loss:
        if self.n_outputs == 1:
            return keras.losses.BinaryCrossentropy(from_logits=self.from_logits)
        return keras.losses.CategoricalCrossentropy(from_logits=self.from_logits)

    def on_features_of(self, trunk: keras.Model, progress: bool) -> "Task":
        network, parts = Inference([trunk]), [self.training, self.validation]
        total = sum(part.n_rows for part in parts if part)
        with progress_bar("Computing features", total, shown=progress) as advance:

            def features_of(examples: Examples) -> Iterator[Batch]:
                for images, shares, weights in examples.chunks():
                    yield network.run(images), shares, weights
                    advance(len(images))

            training, validation = (part and on_disk(features_of(part)) for part in parts)
        assert training
        return replace(self, training=training, validation=validation)

    def judge(self, network: Inference) -> tuple[float, float]:
        """The NLL, weighted as the training loss is, and the plain accuracy.

        They are of the validation images, or else of some of the training images.
        """
        step = 1 if self.validation else -(-self.training.n_rows // _SCREENED_ROWS)
        loss = weight = n_right = n_rows = 0.0
        for images, shares, weights in one_ahead((self.validation or self.training).chunks(step)):
            scores = network.run(images).astype(np.float64)
            if self.from_logits:
                scores = expit(scores) if self.n_outputs == 1 else softmax(scores, axis=1)
            proba = np.hstack([1 - scores, scores]) if self.n_outputs == 1 else scores
            losses = -np.sum(shares * np.log(np.maximum(proba, _SMALLEST_PROBABILITY)), axis=1)
            weights = weights * (shares @ self.class_weights)
            loss, weight = loss + weights @ losses, weight + weights.sum()
            n_right += np.count_nonzero(proba.argmax(axis=1) == shares.argmax(axis=1))
            n_rows += len(images)
        return float(loss / weight), float(n_right / n_rows)


def check_head(model: keras.Model, task: Task) -> None:
    """Cross-entropy would take either kind of scores for the other, and teach the wrong thing."""
    if LogitView(model).network is not None:
        if task.from_logits:
            raise ValueError("from_logits=True is set, but the model ends in a softmax or sigmoid.")
    elif not task.from_logits:
        last: Any = next(final_chain(model), None)
        is_linear = type(last) is keras.layers.Dense and last.activation is keras.activations.linear
        scores = Inference([model]).run(next(task.training.chunks())[0][:_N_PROBED])
        if is_linear or head_of_scores(scores) not in ("softmax", "sigmoid"):
            raise ValueError(
                "The model doesn't give probabilities. If it gives logits, set from_logits=True."
            )


def held_out(examples: Examples, seed: int) -> tuple[Rows, Rows]:
    n_rows = examples.n_rows
    if not isinstance(examples, Rows) or not (n_held := int(_VALIDATION_SHARE * n_rows)):
        raise ValueError(
            "The recipe's patience needs validation_data. Without it a tenth of the images is held "
            "out, but only of a folder or an array with at least ten."
        )
    held, kept = np.split(np.random.default_rng(seed).permutation(n_rows), [n_held])
    return examples.take(np.sort(kept)), examples.take(np.sort(held))


def class_weights(class_weight: ClassWeight, counts: np.ndarray) -> np.ndarray:
    weights = np.ones(len(counts))
    if isinstance(class_weight, Mapping):
        for label, weight in class_weight.items():
            if label not in range(len(counts)):
                raise ValueError(
                    f"class_weight has the key {label!r}, but the classes are 0 to "
                    f"{len(counts) - 1}."
                )
            weights[int(label)] = check_number("Each class weight", weight)
        if not weights @ counts:
            raise ValueError("class_weight gives every training image a weight of 0.")
    elif class_weight is not None:
        check_choice("class_weight, unless it is a dict,", class_weight, ["balanced"])
        present = counts > 0
        weights[present] = counts.sum() / (present.sum() * counts[present])
    return weights
