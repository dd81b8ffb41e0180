"""From raw images to the outputs that a calibrator takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol, TypeAlias, TypeGuard

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.inputs import check_labels, check_probabilities
from est_cert._base.options import option
from est_cert._base.outputs import Outputs, unrounded
from est_cert._base.pixels import ValueRange
from est_cert._base.progress import Advance
from est_cert._base.saving import Saved
from est_cert._base.scored import CLEAN, Scored, ShiftKey, Shifts
from est_cert._keras.chunks import Images, read_chunks, regroup
from est_cert._keras.graph import Shape, check_model, image_shape_of
from est_cert._keras.inference import Inference
from est_cert._keras.logits import LogitView
from est_cert.corruptions import corrupt

Measure = Callable[[np.ndarray], np.ndarray]  # from images to one row for each


class Sampler(Protocol):
    """A predictor of `est_cert.methods`, as far as it matters here."""

    image_shape: Shape | None
    from_logits: bool

    def predict(self, x: Images) -> np.ndarray: ...


Classifier: TypeAlias = keras.Model | Sampler


def is_sampler(model: object) -> TypeGuard[Sampler]:
    return isinstance(model, Saved) and hasattr(model, "predict_samples")


def input_shape_of(model: Classifier) -> Shape | None:
    return model.image_shape if is_sampler(model) else image_shape_of(model)


class Scorer:
    """Gives logits where the model has them (``gives_logits``), and probabilities otherwise."""

    def __init__(
        self,
        model: Classifier,
        from_logits: bool = False,
        preprocess: keras.Layer | None = None,
        batch_size: int = 64,
    ) -> None:
        if preprocess is not None and not isinstance(preprocess, keras.Layer):
            raise TypeError(
                "preprocess must be a Keras layer or model, so that it can be saved; "
                f"got {type(preprocess).__name__}."
            )
        self.preprocess, self.batch_size = preprocess, batch_size
        self.model = model if is_sampler(model) else check_model(model)
        steps = [] if preprocess is None else [preprocess]
        self.image_shape = input_shape_of(self.model)
        self._view = None
        self.gives_logits = False
        if is_sampler(self.model):
            if from_logits and not self.model.from_logits:
                raise ValueError(
                    f"{type(model).__name__} gives probabilities. If its networks give logits, "
                    "pass from_logits=True to it instead."
                )
            self.network = None
        else:
            self._view = LogitView(self.model)
            if from_logits and self._view.network is not None:
                raise ValueError(
                    f"{option('from_logits', True)} is set, but the model ends in a softmax or "
                    "a sigmoid."
                )
            self.gives_logits = from_logits or self._view.network is not None
            self.network = self.model if self._view.network is None else self._view.network
            steps.append(self.network)
        self._steps = Inference(steps)

    def refresh(self) -> None:
        if self._view is not None:
            self._view.refresh()

    def preprocess_model(self, image_shape: tuple[int, ...]) -> keras.Model:
        """``preprocess`` as a model, which is what Keras can save."""
        if isinstance(self.preprocess, keras.Model):
            return self.preprocess
        # The image size stays free, as it is for the bare layer.
        free_shape = (None, None, image_shape[2]) if len(image_shape) == 3 else image_shape
        return keras.Sequential([keras.Input(free_shape), self.preprocess])

    def scores(self, x: Images) -> np.ndarray:
        self.refresh()
        return np.concatenate([self._of_chunk(images) for images, _ in read_chunks(x)])

    def score(
        self,
        x: Images,
        y: Any = None,
        shifts: Shifts | None = None,
        *,
        labelled: bool = True,
        statistics: Measure | None = None,
        value_range: ValueRange | None = None,
        seed: Sequence[int] = (0,),
        advance: Advance | None = None,
    ) -> Scored:
        """Read the data once, and keep only outputs: each corrupted chunk is dropped after use."""
        self.refresh()
        shifts = shifts or {}
        scores: dict[ShiftKey, list[np.ndarray]] = {key: [] for key in (CLEAN, *shifts)}
        described: dict[ShiftKey, list[np.ndarray]] = {key: [] for key in scores}
        labels: list[Any] = []
        extremes: list[float] = []
        for images, chunk_labels in read_chunks(x, y, labelled=labelled):
            corrupted = _corrupted(images, shifts, value_range, [*seed, len(labels)])
            for key, version in zip(scores, chain([images], corrupted)):
                scores[key].append(self._of_chunk(version))
                if statistics:
                    described[key].append(statistics(version))
                if advance:
                    advance(len(images))
            labels.append(chunk_labels)
            extremes += float(images.min()), float(images.max())
        sets = {
            key: replace(
                Outputs.read(np.concatenate(scores[key]), self.gives_logits),
                pixel_statistics=np.concatenate(described[key]) if statistics else None,
            )
            for key in scores
        }
        clean = sets.pop(CLEAN)
        indices = (
            check_labels(np.concatenate(labels), clean.values.shape, "y") if labelled else None
        )
        return Scored(clean, indices, sets, images.shape[1:], (min(extremes), max(extremes)))

    def _of_chunk(self, images: np.ndarray) -> np.ndarray:
        if is_sampler(self.model):
            if self.preprocess is None:
                return self.model.predict(images)
            # Regrouped, since preprocessing may enlarge the images a great deal.
            batches = (
                (self._steps.run(images[rows], self.batch_size), None)
                for rows in row_blocks(len(images), 1, self.batch_size)
            )
            return np.concatenate([self.model.predict(chunk) for chunk, _ in regroup(batches)])
        scores = self._steps.run(images, self.batch_size)
        if not self.gives_logits:
            scores = unrounded(scores)
            advice = f"If it gives logits, set {option('from_logits', True)}."
            check_probabilities(scores, "the model's output", logits_advice=advice)
        return scores


def measure_shifted(
    measure: Measure, x: Images, shifts: Shifts, seed: Sequence[int]
) -> list[np.ndarray]:
    """For each shift, what ``measure`` gives on the corrupted uint8 images."""
    chunks = [
        [measure(version) for version in _corrupted(images, shifts, None, [*seed, index])]
        for index, (images, _) in enumerate(read_chunks(x))
    ]
    return [np.concatenate(parts) for parts in zip(*chunks)]


def _corrupted(
    images: np.ndarray, shifts: Shifts, value_range: ValueRange | None, seed: list[int]
) -> Iterator[np.ndarray]:
    for (name, severity), corruption in shifts.items():
        # Seeded by name, so that a set doesn't depend on which others are made beside it.
        own_seed = [*seed, round(100 * severity), *name.encode()]
        yield corrupt(images, corruption, severity, value_range=value_range, seed=own_seed)
