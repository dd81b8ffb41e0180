"""Prediction with weights drawn from a SWAG posterior."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from est_cert._base.arguments import check_number
from est_cert._keras._graph.layers import check_model, image_shape_of
from est_cert._keras._graph.sharing import learning_batch_norms, split_frozen
from est_cert._keras._running.chunks import Images, read_chunks
from est_cert._keras._running.inference import Inference, Tensor, call_for_inference, conform
from est_cert._keras.device import device_name, one_ahead
from est_cert._keras.seeding import resolve_seed
from est_cert.methods._predictor import SAMPLER_FIELDS, Predictor
from est_cert.methods._swag import SWAGPosterior

_LARGE = 2.0**20
_NORM_BATCH, _NORM_VALUES = 64, 2**27  # pixels kept for batch norm: 891 images of 224 px
# Drawn weights that stay on the device. A CPU's passes are so slow that drawing again costs little.
_KEPT_BYTES_ON_CPU, _KEPT_BYTES = 2**28, 2**31


class SWAGModel(Predictor):
    """The mean prediction over weights drawn from a `SWAGPosterior`.

    A sample is kept as its seed and its batch-norm statistics, which are computed once, here.
    Its weights are drawn once too, as far as 2 GB hold them (256 MB on a CPU).

    From Maddox et al., "A Simple Baseline for Bayesian Uncertainty in Deep Learning".

    Parameters
    ----------
    model : keras.Model
        The one that the posterior was collected from.
    posterior : SWAGPosterior
        Such as a `SWAG` callback's ``posterior``.
    scale : float, default=0.5
        Multiplies the covariance. 0 gives SWA: one network, with the mean weights.
    batch_norm_data : array, data set or None, default=None
        Training images, needed if the model has trainable batch norm. A few thousand suffice,
        in any order.
    seed : int or None, default=None
        Repeats the draws; None gives new ones.
    diagonal : bool, default=False
        SWAG-diagonal, which Maddox et al. use with ``scale=1``.
    n_samples, from_logits, batch_size : various
        As in `Predictor`.

    Examples
    --------
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    >>> posterior = SWAGPosterior(np.zeros(10), np.ones(10), [np.ones(10)] * 2, 2)
    >>> SWAGModel(model, posterior, n_samples=3).predict_samples(np.eye(4)).shape
    (3, 4, 2)
    """

    key = "swag_model"
    saved_fields = (*SAMPLER_FIELDS, "posterior", "scale", "diagonal")

    def __init__(
        self,
        model: keras.Model,
        posterior: SWAGPosterior,
        *,
        n_samples: int = 30,
        scale: float = 0.5,
        batch_norm_data: Images | None = None,
        seed: int | None = None,
        diagonal: bool = False,
        from_logits: bool = False,
        batch_size: int | None = None,
    ) -> None:
        self.model, self.posterior = check_model(model), posterior
        self.scale, self.diagonal = check_number("scale", scale), bool(diagonal)
        self.seed = resolve_seed(seed)
        shape = image_shape_of(self.model)
        super().__init__(shape, n_samples if scale else 1, from_logits, batch_size)
        if not isinstance(posterior, SWAGPosterior):
            raise TypeError(
                "posterior must be a SWAGPosterior, such as a SWAG callback's .posterior; "
                f"got {type(posterior).__name__}."
            )
        weights = self.model.trainable_weights
        if (n_weights := sum(math.prod(one.shape) for one in weights)) != len(posterior.mean):
            raise ValueError(
                f"The model has {n_weights:,} trainable weights, but the posterior is over "
                f"{len(posterior.mean):,}. Is it the same model, with the same layers frozen?"
            )
        self.networks, self._norms = [self.model], learning_batch_norms(self.model)
        moving = [v for norm in self._norms for v in (norm.moving_mean, norm.moving_variance)]
        self._weights, self._moving = _StandIns(weights), _StandIns(moving)
        split = None if self._norms else split_frozen(self.model)
        self._features = None if split is None else Inference([split.trunk])
        sampled = self.model if split is None else split.head
        self._network = Inference([_Substituted(sampled, [self._weights, self._moving])])
        self._kept: list[list[Tensor]] = []
        self._statistics = self._refreshed_statistics(batch_norm_data)

    def _load_each_sample(self) -> Iterator[int]:
        """Yields a sample's number once its weights are in place."""
        n_kept = len(self._kept)
        room = _KEPT_BYTES_ON_CPU if device_name() == "cpu" else _KEPT_BYTES
        # The host draws them, since a device's random numbers differ between backends.
        drawn = one_ahead(
            self.posterior.sample(self.scale, diagonal=self.diagonal, seed=[self.seed, sample])
            for sample in range(n_kept, self.n_samples)
        )
        for sample in range(self.n_samples):
            values = self._kept[sample] if sample < n_kept else self._weights.cut(next(drawn))
            if sample == len(self._kept) < room // (4 * len(self.posterior.mean)):
                self._kept.append(values)
            self._weights.load(values)
            yield sample

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        images = conform(images, self.image_shape)
        if self._features is not None:
            images = self._features.run(images, self.batch_size)
        for sample in self._load_each_sample():
            self._moving.assign(self._statistics[sample])
            yield self._network.run(images, self.batch_size)[None]

    def _refreshed_statistics(self, data: Images) -> np.ndarray:
        """For each sample, the size-weighted mean of the batch statistics over ``data``.

        Momentum is fixed once a graph is traced. So each batch updates statistics that start
        from zero, which leaves its own statistics times a gain that is divided out.
        """
        if isinstance(data, _Known):
            return data.statistics
        if not self._norms:
            return np.zeros((self.n_samples, 0), np.float32)
        if data is None:
            raise ValueError(
                "The model has batch norm, whose statistics don't fit sampled weights. "
                "Pass training images as batch_norm_data."
            )
        stand_ins = [self._weights, self._moving]
        probe = Inference([_Substituted(self.model, stand_ins, report_updates=True)])
        trained = np.concatenate([np.ravel(v.numpy()) for v in self._moving.originals])
        images = conform(_random_sample(data, self.seed), self.image_shape)
        batches = np.array_split(images, -(-len(images) // (self.batch_size or _NORM_BATCH)))
        gain = self._update_gain(probe, batches[0], trained)
        self._moving.assign(np.where(gain > 0, 0, trained))
        totals = [
            sum(probe.run(batch, len(batch)).sum(axis=0, dtype=np.float64) for batch in batches)
            for _ in self._load_each_sample()
        ]
        refreshed = np.array(totals) / len(images) / np.where(gain > 0, gain, 1)
        return np.where(gain > 0, refreshed, trained).astype(np.float32)

    def _update_gain(self, probe: Inference, batch: np.ndarray, trained: np.ndarray) -> np.ndarray:
        """The weight that one pass gives a batch's statistics: 0 where held in inference mode."""
        next(self._load_each_sample())

        def updated(start: np.ndarray) -> np.ndarray:
            self._moving.assign(start)
            return probe.run(batch, len(batch))[0].astype(np.float64)

        sizes = [2 * math.prod(norm.moving_mean.shape) for norm in self._norms]
        changes = np.split(updated(trained) != trained, np.cumsum(sizes)[:-1])
        is_live = np.repeat([change.any() for change in changes], sizes)
        # Measured rather than read from `momentum`, since a shared layer updates more than once.
        low, high = (updated(np.where(is_live, start, trained)) for start in (0, _LARGE))
        return np.where(is_live, 1 - (high - low) / _LARGE, 0)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"statistics": self._statistics}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(batch_norm_data=_Known(state.pop("statistics")), **state)


class _Known(NamedTuple):
    """A file's batch-norm statistics, in place of the images that they came from."""

    statistics: np.ndarray


def _random_sample(data: Images, seed: int) -> np.ndarray:
    """Shuffled, since batches of one class would give batch norm too little variance."""
    rng = np.random.default_rng(seed)
    rows = (image.copy() for images, _ in read_chunks(data) for image in images)
    n_kept = max(_NORM_BATCH, _NORM_VALUES // (first := next(rows)).size)
    return np.stack(heapq.nsmallest(n_kept, chain([first], rows), key=lambda _: rng.random()))


class _StandIns(keras.layers.Layer):
    """A variable of our own for each of some of the user's."""

    def __init__(self, originals: Sequence[keras.Variable]) -> None:
        super().__init__(name="stand_ins")
        self.originals = list(originals)
        self.own = [
            self.add_weight(v.shape, "zeros", v.dtype, trainable=False, autocast=False)
            for v in originals
        ]
        self.built = True

    def cut(self, flat: np.ndarray) -> list[Tensor]:
        """Each variable's part, on the device."""
        parts = np.split(flat, np.cumsum([math.prod(one.shape) for one in self.own], dtype=int))
        return [
            keras.ops.convert_to_tensor(part.reshape(variable.shape).astype(variable.dtype))
            for variable, part in zip(self.own, parts)
        ]

    def load(self, values: Sequence[Tensor]) -> None:
        for variable, value in zip(self.own, values):
            variable.assign(keras.ops.copy(value))  # JAX uses up the arrays of variables

    def assign(self, flat: np.ndarray) -> None:
        self.load(self.cut(flat))


class _Substituted(keras.layers.Layer):
    """Calls a model with stand-ins for some variables. The model's own are never written."""

    def __init__(
        self, model: keras.Model, stand_ins: list[_StandIns], report_updates: bool = False
    ) -> None:
        super().__init__(autocast=False, dtype="float32", name="substituted")
        self.model, self.stand_ins, self.report_updates = model, stand_ins, report_updates
        self.built = True

    def call(self, x: Tensor) -> Tensor:
        own = {id(a): b for group in self.stand_ins for a, b in zip(group.originals, group.own)}
        values = [(v, own.get(id(v), v).value) for v in self.model.variables]
        with keras.StatelessScope(values) as scope:
            if not self.report_updates:
                return call_for_inference(self.model, x)
            self.model(x, training=True)
        moving = [keras.ops.ravel(scope.get_current_value(v)) for v in self.stand_ins[-1].originals]
        # A row for each image, as `Inference` expects.
        return keras.ops.tile(keras.ops.concatenate(moving)[None], (keras.ops.shape(x)[0], 1))
