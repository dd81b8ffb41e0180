"""What a network is to learn: its training and validation images, and what each class counts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.special import expit, softmax

from est_cert._base.arguments import check_choice, check_number
from est_cert._base.progress import progress_bar
from est_cert._keras.inference import Inference
from est_cert._keras.prefetch import one_ahead
from est_cert.training._examples import (
    Examples,
    Rows,
    Stream,
    features_of,
    n_outputs_of,
    open_examples,
)

_VALIDATION_SHARE = 0.1
_SMALLEST_PROBABILITY = 1e-30

ClassWeight = str | Mapping[int, float] | None


@dataclass(frozen=True)
class Task:
    training: Examples
    validation: Examples | None
    class_weights: np.ndarray
    n_outputs: int
    from_logits: bool

    @classmethod
    def open(
        cls,
        model: keras.Model,
        data: tuple[Any, Any],
        validation_data: Any,
        class_weight: ClassWeight,
        from_logits: bool,
        hold_out_seed: int | None,
    ) -> "Task":
        """With a ``hold_out_seed``, missing validation images are taken from the training ones."""
        training, validation = open_examples(*data, model), None
        if isinstance(training, Stream):
            training.warn_if_sorted()
        if validation_data is not None:
            is_pair = isinstance(validation_data, tuple | list)
            if is_pair and len(validation_data) != 2:
                raise ValueError(
                    "validation_data must be (images, labels), a folder or a data set."
                )
            x, y = validation_data if is_pair else (validation_data, None)
            is_folder = isinstance(x, str | os.PathLike) and Path(x).is_dir()
            validation = open_examples(x, y, model, training.class_names if is_folder else None)
        elif hold_out_seed is not None:
            training, validation = _held_out(training, hold_out_seed)
        n_outputs = n_outputs_of(model, training.first)
        counts = np.bincount(training.labels, minlength=max(2, n_outputs))
        return cls(training, validation, _weights(class_weight, counts), n_outputs, from_logits)

    @property
    def loss(self) -> keras.Loss:
        if self.n_outputs == 1:
            return keras.losses.BinaryCrossentropy(from_logits=self.from_logits)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=self.from_logits)

    @property
    def digests(self) -> list[Any]:
        parts = [part.digest for part in (self.training, self.validation) if part]
        return [*parts, self.class_weights.tolist(), self.from_logits]

    def on_features_of(self, trunk: keras.Model, progress: bool) -> "Task":
        network, parts = Inference([trunk]), [self.training, self.validation]
        total = sum(len(part.labels) for part in parts if part)
        with progress_bar("Computing features", total, shown=progress) as advance:
            training, validation = (part and features_of(part, network, advance) for part in parts)
        assert training
        return replace(self, training=training, validation=validation)

    def judge(
        self, network: Inference, examples: Examples, max_rows: float = np.inf
    ) -> tuple[float, float]:
        """The NLL, weighted as the training loss is, and the plain accuracy."""
        loss = weight = n_right = n_rows = 0.0
        for images, labels, weights in one_ahead(examples.chunks()):
            scores = network.run(images).astype(np.float64)
            if self.from_logits:
                scores = expit(scores) if self.n_outputs == 1 else softmax(scores, axis=1)
            proba = np.hstack([1 - scores, scores]) if self.n_outputs == 1 else scores
            likelihoods = np.maximum(proba[np.arange(len(labels)), labels], _SMALLEST_PROBABILITY)
            weights = weights * self.class_weights[labels]
            loss, weight = loss - weights @ np.log(likelihoods), weight + weights.sum()
            n_right += np.count_nonzero(proba.argmax(axis=1) == labels)
            if (n_rows := n_rows + len(labels)) >= max_rows:
                break
        return float(loss / weight), float(n_right / n_rows)


def _held_out(examples: Examples, seed: int) -> tuple[Rows, Rows]:
    n_rows = len(examples.labels)
    if isinstance(examples, Stream) or not (n_held := int(_VALIDATION_SHARE * n_rows)):
        raise ValueError(
            "The recipe's patience needs validation_data. Without it a tenth of the images is held "
            "out, but only of a folder or an array with at least ten."
        )
    held, kept = np.split(np.random.default_rng(seed).permutation(n_rows), [n_held])
    return examples.take(np.sort(kept)), examples.take(np.sort(held))


def _weights(class_weight: ClassWeight, counts: np.ndarray) -> np.ndarray:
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
