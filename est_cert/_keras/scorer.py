"""From raw images to the outputs that a calibrator takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol, TypeAlias, TypeGuard

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.inputs import check_labels
from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import ValueRange
from est_cert._base.progress import Advance
from est_cert._base.saving import Saved
from est_cert._base.scored import CLEAN, Scored, ShiftKey, Shifts
from est_cert._keras.agreement import N_PROBED, check_own_predict, check_repeatable
from est_cert._keras.chunks import Images, joined_column, read_chunks, read_weighted_chunks, regroup
from est_cert._keras.graph import Shape, allows_xla, check_model, image_shape_of
from est_cert._keras.heads import check_claimed_logits, checked_probabilities, refuse_sigmoids
from est_cert._keras.inference import Inference, conform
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


def is_runtime_file(model: object) -> bool:
    """Whether it is a SavedModel, ONNX or LiteRT file: one network, whose graph is closed to us."""
    return hasattr(model, "predict_unchanged")


def networks_of(model: Classifier) -> list[keras.Model]:
    if not is_sampler(model):
        return [model]
    return getattr(model, "models", [model.model] if hasattr(model, "model") else [])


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
            self.gives_logits = is_runtime_file(self.model) and self.model.from_logits
        else:
            self._view = LogitView(self.model)
            if self._view.head == "sigmoids":
                refuse_sigmoids("The model ends in a sigmoid for each class")
            if from_logits and self._view.network is not None:
                raise ValueError(
                    f"{option('from_logits', True)} is set, but the model ends in a softmax or "
                    "a sigmoid."
                )
            self.gives_logits = from_logits or self._view.network is not None
            self.network = self.model if self._view.network is None else self._view.network
            steps.append(self.network)
        self._steps = Inference(steps)
        self._claims_logits = self.gives_logits and (self._view is None or from_logits)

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

    def verify(self, images: np.ndarray) -> None:
        """Refuse a model that is random, or whose own ``predict`` differs from what we run."""
        self.refresh()
        images = images[:N_PROBED]
        check_repeatable(self._proba, images)
        if not isinstance(model := self.model, keras.Model):
            return
        if not (allows_xla(model) or hasattr(model, "own_predict")) and model.jit_compile:
            return  # its own predict would stop at the op that XLA lacks
        inputs = images.astype(np.float32)
        if self.preprocess is not None:
            inputs = Inference([self.preprocess]).run(inputs, len(inputs))
        inputs = conform(inputs, image_shape_of(model))
        check_own_predict(model, inputs, self._proba(images), self._claims_logits)

    def check_logits(self, outputs: Outputs) -> None:
        """Refuse, or warn of, what was said to be logits but looks like probabilities."""
        if self._claims_logits:
            check_claimed_logits(outputs.values[:, 1:] if outputs.is_sigmoid else outputs.values)

    def score(
        self,
        x: Images,
        y: Any = None,
        shifts: Shifts | None = None,
        *,
        labelled: bool = True,
        sample_weight: Any = None,
        verify: bool = False,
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
        weights: list[Any] = []
        extremes: list[float] = []
        chunks = read_weighted_chunks(x, y, sample_weight, labelled=labelled)
        for images, chunk_labels, chunk_weights in chunks:
            if verify and not labels:
                self.verify(images)
            corrupted = _corrupted(images, shifts, value_range, [*seed, len(labels)])
            for key, version in zip(scores, chain([images], corrupted)):
                scores[key].append(self._of_chunk(version))
                if statistics:
                    described[key].append(statistics(version))
                if advance:
                    advance(len(images))
            labels.append(chunk_labels)
            weights.append(chunk_weights)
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
        pixel_range = min(extremes), max(extremes)
        return Scored(clean, indices, sets, images.shape[1:], pixel_range, joined_column(weights))

    def _proba(self, images: np.ndarray) -> np.ndarray:
        return Outputs.read(self._of_chunk(images), self.gives_logits).proba()

    def _of_chunk(self, images: np.ndarray) -> np.ndarray:
        if is_sampler(self.model):
            predict = getattr(self.model, "predict_unchanged" if self.gives_logits else "predict")
            if self.preprocess is None:
                return predict(images)
            # Regrouped, since preprocessing may enlarge the images a great deal.
            batches = (
                (self._steps.run(images[rows], self.batch_size), None)
                for rows in row_blocks(len(images), 1, self.batch_size)
            )
            return np.concatenate([predict(chunk) for chunk, _ in regroup(batches)])
        scores = self._steps.run(images, self.batch_size)
        return scores if self.gives_logits else checked_probabilities(scores)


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
