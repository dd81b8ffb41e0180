"""From raw images to the scores that a calibrator takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import keras
import numpy as np

from est_cert._blocks import row_blocks
from est_cert._inputs import check_probabilities
from est_cert._progress import Advance
from est_cert.calibration._base import ShiftKey
from est_cert.calibration._surrogate import CLEAN
from est_cert.corruptions import corrupt
from est_cert.corruptions._corrupt import BYTE_RANGE, NameOrFunction, ValueRange
from est_cert.methods import Predictor
from est_cert.methods._chunks import Images, read_chunks, regroup
from est_cert.methods._graph import check_model, image_shape_of
from est_cert.methods._inference import Inference
from est_cert.methods._predictor import unrounded
from est_cert.model._logits import LogitView
from est_cert.model._pixel_statistics import pixel_statistics

Shifts = Mapping[ShiftKey, NameOrFunction]


@dataclass(frozen=True)
class Scored:
    """One pass over labelled images; all the arrays line up row for row."""

    clean: np.ndarray
    labels: np.ndarray
    shifted: dict[ShiftKey, np.ndarray]
    image_shape: tuple[int, ...]
    pixel_range: tuple[float, float]
    # If asked for: the `pixel_statistics` of `CLEAN`, and of each shifted set.
    statistics: dict[ShiftKey, np.ndarray] = field(default_factory=dict)


class Scorer:
    """Gives logits where the model has them (``gives_logits``), and probabilities otherwise."""

    def __init__(
        self,
        model: keras.Model | Predictor,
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
        self.model = model if isinstance(model, Predictor) else check_model(model)
        steps = [] if preprocess is None else [preprocess]
        self._view = None
        self.gives_logits = False
        if isinstance(self.model, Predictor):
            if from_logits and not self.model.from_logits:
                raise ValueError(
                    f"{type(model).__name__} gives probabilities. If its networks give logits, "
                    "pass from_logits=True to it instead."
                )
            self.network = None
            self.image_shape = self.model.image_shape
        else:
            self._view = LogitView(self.model)
            if from_logits and self._view.network is not None:
                raise ValueError(
                    "from_logits=True (or --logits), but the model ends in a softmax or a sigmoid."
                )
            self.gives_logits = from_logits or self._view.network is not None
            self.network = self.model if self._view.network is None else self._view.network
            self.image_shape = image_shape_of(self.model)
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

    def score_labelled(
        self,
        x: Images,
        y: Any,
        shifts: Shifts | None = None,
        *,
        value_range: ValueRange | None = None,
        seed: Sequence[int] = (0,),
        advance: Advance | None = None,
        with_statistics: bool = False,
    ) -> Scored:
        """Read the data once, and keep only outputs: each corrupted chunk is dropped after use."""
        self.refresh()
        shifts = shifts or {}
        outputs: dict[ShiftKey, list[np.ndarray]] = {key: [] for key in (CLEAN, *shifts)}
        described: dict[ShiftKey, list[np.ndarray]] = {
            key: [] for key in outputs if with_statistics
        }
        labels: list[Any] = []
        darkest, brightest = np.inf, -np.inf
        for images, chunk_labels in read_chunks(x, y, labelled=True):
            versions = chain(
                [images], _corrupted(images, shifts, value_range, [*seed, len(labels)])
            )
            for key, version in zip(outputs, versions):
                outputs[key].append(self._of_chunk(version))
                if with_statistics:
                    described[key].append(pixel_statistics(version, value_range or BYTE_RANGE))
                if advance:
                    advance(len(images))
            labels.append(chunk_labels)
            darkest, brightest = (
                min(darkest, float(images.min())),
                max(brightest, float(images.max())),
            )
        shifted, statistics = (
            {key: np.concatenate(parts) for key, parts in sets.items()}
            for sets in (outputs, described)
        )
        return Scored(
            clean=shifted.pop(CLEAN),
            labels=np.concatenate(labels),
            shifted=shifted,
            statistics=statistics,
            image_shape=images.shape[1:],
            pixel_range=(darkest, brightest),
        )

    def _of_chunk(self, images: np.ndarray) -> np.ndarray:
        if isinstance(self.model, Predictor):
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
            advice = "If it gives logits, set from_logits=True (or --logits)."
            check_probabilities(scores, "the model's output", logits_advice=advice)
        return scores


def measure_shifted(
    measure: Callable[[np.ndarray], np.ndarray], x: Images, shifts: Shifts, seed: Sequence[int]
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
