"""From raw images to the outputs that a calibrator takes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol, TypeAlias, runtime_checkable

import keras
import numpy as np
from keras import KerasTensor
from scipy.special import expit

from est_cert._base.arguments import option
from est_cert._base.blocks import row_blocks
from est_cert._base.features import check_features
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import ValueRange
from est_cert._base.progress import Advance
from est_cert._base.scored import CLEAN, Scored, ShiftKey, Shifts
from est_cert._keras._graph.layers import Shape, check_model, image_shape_of
from est_cert._keras._graph.views import LogitView, checked_witness, feature_view_of
from est_cert._keras._running.checks import (
    N_PROBED,
    check_claimed_logits,
    check_own_predict,
    check_repeatable,
    checked_probabilities,
)
from est_cert._keras._running.chunks import (
    Images,
    joined_column,
    read_chunks,
    read_weighted_chunks,
    regroup,
)
from est_cert._keras._running.inference import Inference, conform
from est_cert._keras.device import one_ahead
from est_cert.corruptions import corrupt

_PREPROCESSED_AT_ONCE = 64
_FEATURE_ROWS = 1024

Measure = Callable[[np.ndarray], np.ndarray]  # from images to one row for each


@runtime_checkable
class Sampler(Protocol):
    """The contract of the predictors of `est_cert.methods`, whose base class documents it."""

    image_shape: Shape | None
    from_logits: bool
    networks: Sequence[keras.Model]
    is_average: bool

    def scores(self, x: Images) -> np.ndarray: ...

    def to_graph(self, run: Callable[[keras.Model, str], KerasTensor]) -> KerasTensor: ...


Classifier: TypeAlias = keras.Model | Sampler


def networks_of(model: Classifier) -> list[keras.Model]:
    return list(model.networks) if isinstance(model, Sampler) else [model]


def input_shape_of(model: Classifier) -> Shape | None:
    return model.image_shape if isinstance(model, Sampler) else image_shape_of(model)


class Scorer:
    """Gives logits where the model has them (``gives_logits``), and probabilities otherwise.

    With ``reads_features``, the same pass can give the network's features, where its graph shows
    them, and the witnesses' embeddings. A predictor's are those of its first network.
    """

    def __init__(
        self,
        model: Classifier,
        from_logits: bool = False,
        preprocess: keras.Layer | None = None,
        batch_size: int | None = None,
        *,
        multi_label: bool = False,
        reads_features: bool = False,
        witnesses: Sequence[keras.Model] = (),
    ) -> None:
        if preprocess is not None and not isinstance(preprocess, keras.Layer):
            raise TypeError(
                "preprocess must be a Keras layer or model, so that it can be saved; "
                f"got {type(preprocess).__name__}."
            )
        self.preprocess, self.batch_size, self.multi_label = preprocess, batch_size, multi_label
        self.model = model if isinstance(model, Sampler) else check_model(model)
        self.image_shape = input_shape_of(self.model)
        self._view, self.network = None, None
        if isinstance(self.model, Sampler):
            self._check_sampler(self.model, from_logits)
            self.gives_logits = self.model.from_logits and not self.model.is_average
        else:
            self._view = LogitView(self.model)
            self._check_head(self._view, from_logits)
            self.multi_label |= self._view.head == "sigmoids"
            self.gives_logits = from_logits or self._view.network is not None
            self.network = self.model if self._view.network is None else self._view.network
        self._claims_logits = self.gives_logits and (self._view is None or from_logits)

        self.witnesses = [checked_witness(witness) for witness in witnesses]
        self._witness_steps = [Inference([witness]) for witness in self.witnesses]
        sources = networks_of(self.model) if self.network is None else [self.network]
        self.feature_view = feature_view_of(sources[0]) if reads_features and sources else None
        self.has_features = bool(self.feature_view or self.witnesses)
        self.first_steps = first = [] if preprocess is None else [preprocess]
        self._preprocessing = Inference(first)
        last = self.feature_view.network if self.feature_view else self.network
        self._steps = Inference([*first, *([] if last is None else [last])])

    def _check_sampler(self, sampler: Sampler, from_logits: bool) -> None:
        name = type(sampler).__name__
        if from_logits and not sampler.from_logits:
            raise ValueError(
                f"{name} gives probabilities. If its networks give logits, pass from_logits=True "
                "to it instead."
            )
        if self.multi_label and sampler.is_average:
            raise ValueError(f"{name} can't sample a multi-label head.")

    def _check_head(self, view: LogitView, from_logits: bool) -> None:
        if from_logits and view.network is not None:
            raise ValueError(
                f"{option('from_logits', True)} is set, but the model ends in a softmax or "
                "a sigmoid."
            )
        if self.multi_label and view.head == "softmax":
            raise ValueError(
                f"{option('multi_label', True)} is set, but the model ends in a softmax."
            )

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
        chunks = one_ahead(read_chunks(x))
        return np.concatenate([self._of_chunk(images)[0] for images, _ in chunks])

    def verify(self, images: np.ndarray) -> None:
        """Refuse a model that is random, or whose own ``predict`` differs from what we run."""
        self.refresh()
        images = images[:N_PROBED]
        check_repeatable(self._proba, images)
        if not isinstance(model := self.model, keras.Model):
            return
        inputs = images.astype(np.float32)
        if self.preprocess is not None:
            inputs = self._preprocessing.run(inputs, len(inputs))
        inputs = conform(inputs, image_shape_of(model))
        check_own_predict(model, inputs, self._proba(images), self._claims_logits, self.multi_label)

    def check_logits(self, outputs: Outputs) -> None:
        """Refuse what was said to be logits but looks like probabilities."""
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
        features: Collection[ShiftKey] = (),
        digest: Callable[[Outputs], Outputs] = lambda outputs: outputs,
        value_range: ValueRange | None = None,
        seed: Sequence[int] = (0,),
        advance: Advance | None = None,
    ) -> Scored:
        """Read the data once, and keep only outputs: each corrupted chunk is dropped after use.

        ``features`` names the sets that get them. ``digest`` may shrink the outputs as they come.
        """
        self.refresh()
        shifts = shifts or {}
        parts: dict[ShiftKey, list[Outputs]] = {key: [] for key in (CLEAN, *shifts)}
        labels: list[Any] = []
        weights: list[Any] = []
        extremes: list[float] = []
        chunks = read_weighted_chunks(x, y, sample_weight, labelled=labelled)

        def versions() -> Iterator[tuple[ShiftKey, np.ndarray, np.ndarray | None]]:
            for images, chunk_labels, chunk_weights in chunks:
                seeds = [*seed, len(labels)]
                labels.append(chunk_labels)
                weights.append(chunk_weights)
                extremes.extend([float(images.min()), float(images.max())])
                corrupted = _corrupted(images, shifts, value_range, seeds)
                for key, version in zip(parts, chain([images], corrupted)):
                    yield key, version, statistics(version) if statistics else None

        # The host reads and corrupts the next images while the network is busy with these.
        for key, images, described in one_ahead(versions()):
            if verify and not parts[CLEAN]:
                self.verify(images)
            # A chunk's features can take far more room than its images.
            at_once = _FEATURE_ROWS if self.has_features else len(images)
            for rows in row_blocks(len(images), 1, at_once):
                outputs = self._outputs(images[rows], key in features)
                own = None if described is None else described[rows]
                parts[key].append(digest(replace(outputs, pixel_statistics=own)))
            if advance:
                advance(len(images))
        sets = {key: Outputs.joined(parts.pop(key)) for key in list(parts)}
        clean = sets.pop(CLEAN)
        indices = clean.checked_labels(np.concatenate(labels)) if labelled else None
        pixel_range = min(extremes), max(extremes)
        return Scored(clean, indices, sets, images.shape[1:], pixel_range, joined_column(weights))

    def _proba(self, images: np.ndarray) -> np.ndarray:
        outputs = self._outputs(images, False)
        if not self.multi_label:
            return outputs.proba()
        return expit(outputs.values) if self.gives_logits else outputs.values

    def _outputs(self, images: np.ndarray, with_features: bool) -> Outputs:
        scores, views = self._of_chunk(images)
        outputs = Outputs.read(scores, self.gives_logits, multi_label=self.multi_label)
        if not with_features:
            return outputs
        if self.feature_view and self.network is None:
            views = [self._steps.run(images, self.batch_size)[:, self.feature_view.n_scores :]]
        views += [witness.run(images, self.batch_size) for witness in self._witness_steps]
        return replace(outputs, features=check_features(views, len(images)) if views else ())

    def _of_chunk(self, images: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The scores, and any features that come with them for free."""
        is_sampled = self.network is None
        scores = self._sampled(images) if is_sampled else self._steps.run(images, self.batch_size)
        views = []
        if self.feature_view and not is_sampled:
            width = self.feature_view.n_scores
            scores, views = scores[:, :width].copy(), [scores[:, width:]]
        is_plain = self.gives_logits or self.multi_label
        return scores if is_plain else checked_probabilities(scores), views

    def _sampled(self, images: np.ndarray) -> np.ndarray:
        if self.preprocess is None:
            return self.model.scores(images)
        # Regrouped, since preprocessing may enlarge the images a great deal.
        batches = (
            (self._preprocessing.run(images[rows], self.batch_size), None)
            for rows in row_blocks(len(images), 1, self.batch_size or _PREPROCESSED_AT_ONCE)
        )
        return np.concatenate([self.model.scores(chunk) for chunk, _ in regroup(batches)])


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
