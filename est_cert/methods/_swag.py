"""SWAG's posterior over the weights, and how it is collected during ``model.fit``."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from est_cert._base.arguments import check_count, check_number
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.saving import Saved

_VARIANCE_FLOOR = 1e-30


@dataclass(frozen=True, eq=False, repr=False)
class SWAGPosterior(Saved):
    """N(mean, scale (diag(variance) + D D^T / (K - 1))), where D holds K deviations as columns.

    Attributes
    ----------
    mean, variance : arrays of shape (P,)
        Over all snapshots; flat, in the order of ``model.trainable_weights``.
    deviations : K arrays of shape (P,)
        The latest snapshots, each less the running mean at its time.
    n_snapshots : int

    Examples
    --------
    >>> posterior = SWAGPosterior(np.zeros(3), np.ones(3), [np.ones(3), -np.ones(3)], 2)
    >>> posterior.sample(seed=0).shape
    (3,)
    """

    key = "swag_posterior"

    mean: np.ndarray
    variance: np.ndarray
    deviations: Sequence[np.ndarray]
    n_snapshots: int

    def sample(
        self, scale: float = 0.5, *, diagonal: bool = False, seed: int | Sequence[int] | None = None
    ) -> np.ndarray:
        """Draw one set of weights.

        Parameters
        ----------
        scale : float, default=0.5
            Multiplies the covariance.
        diagonal : bool, default=False
            Leave out the deviations.
        seed : int, sequence of int or None, default=None
            Repeats the draw.

        Returns
        -------
        float32 array of shape (P,)
            Flat, in the order of ``mean``.
        """
        spread = math.sqrt(check_number("scale", scale))
        rng = np.random.default_rng(seed)
        columns = () if diagonal else self.deviations
        norm = math.sqrt(len(self.deviations) - 1)
        loadings = (rng.standard_normal(len(columns)) / norm).tolist()
        weights = rng.standard_normal(len(self.mean), np.float32)

        def fill(part: slice) -> None:
            noise = weights[part] * np.sqrt(self.variance[part])
            for loading, column in zip(loadings, columns):
                noise += loading * column[part]
            weights[part] = self.mean[part] + spread * noise

        map_blocks(fill, row_blocks(len(weights), 1))
        return weights

    def distribution(self, scale: float = 0.5) -> Any:
        """The same Gaussian, as TensorFlow Probability's low-rank-plus-diagonal normal.

        Parameters
        ----------
        scale : float, default=0.5
            Multiplies the covariance.

        Returns
        -------
        tfp.distributions.MultivariateNormalDiagPlusLowRankCovariance
            Over float32 vectors of shape (P,).
        """
        import tensorflow_probability as tfp

        scale = check_number("scale", scale)
        factor = np.stack(self.deviations, axis=1) * math.sqrt(scale / (len(self.deviations) - 1))
        return tfp.distributions.MultivariateNormalDiagPlusLowRankCovariance(
            loc=self.mean.astype(np.float32),
            cov_diag_factor=np.maximum(scale * self.variance, _VARIANCE_FLOOR).astype(np.float32),
            cov_perturb_factor=factor.astype(np.float32),
        )


class SWAG(keras.callbacks.Callback):
    """Takes a snapshot of the trainable weights after each epoch from ``start_epoch`` on.

    It holds rank + 3 float32 copies of the weights. The learning rate is left to you: see
    `SWAGSchedule`.

    From Maddox et al., "A Simple Baseline for Bayesian Uncertainty in Deep Learning".

    Parameters
    ----------
    start_epoch : int
        Counts from 0.
    rank : int, default=20
        How many of the latest deviations from the mean to keep.

    Attributes
    ----------
    n_snapshots : int
        How many it has taken. `posterior` needs two.

    Examples
    --------
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    >>> model.compile("sgd", "sparse_categorical_crossentropy")
    >>> swag = SWAG(start_epoch=1)
    >>> _ = model.fit(np.eye(4), np.arange(4) % 2, epochs=3, callbacks=[swag], verbose=0)
    >>> swag.n_snapshots, swag.posterior.mean.shape
    (2, (10,))
    """

    def __init__(self, *, start_epoch: int, rank: int = 20) -> None:
        super().__init__()
        self.start_epoch = check_count("start_epoch", start_epoch, minimum=0)
        self.rank = check_count("rank", rank, minimum=2)
        self.n_snapshots = 0
        self._mean, self._variance = np.zeros(0), np.zeros(0, np.float32)
        self._deviations: deque[np.ndarray] = deque(maxlen=self.rank)
        self._handed_out = False

    @property
    def posterior(self) -> SWAGPosterior:
        """The posterior so far. Further training doesn't change it."""
        if self.n_snapshots < 2:
            raise ValueError(
                f"SWAG needs at least 2 snapshots, and has {self.n_snapshots}. With start_epoch="
                f"{self.start_epoch}, pass it to model.fit for {self.start_epoch + 2} epochs or "
                "more."
            )
        self._handed_out = True
        return SWAGPosterior(self._mean, self._variance, tuple(self._deviations), self.n_snapshots)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Take a snapshot, if one is due. Keras calls this.

        Parameters
        ----------
        epoch : int
            Counts from 0.
        logs : dict or None, default=None
            Ignored.
        """
        if epoch < self.start_epoch:
            return
        weights = self.model.trainable_weights
        snapshot = np.concatenate([np.ravel(one.numpy()) for one in weights], dtype=np.float32)
        if not np.isfinite(snapshot).all():
            raise ValueError(
                f"The weights are not finite after epoch {epoch}. Lower the learning rate."
            )
        self._collect(snapshot)

    def keep_latest(self, n_snapshots: int) -> None:
        """Forget the earlier snapshots, such as those from while the loss still fell.

        Parameters
        ----------
        n_snapshots : int
            How many to keep: at most ``rank``.
        """
        if check_count("n_snapshots", n_snapshots) > len(self._deviations):
            raise ValueError(f"Only the last {len(self._deviations)} snapshots can be kept.")
        mean, snapshots = self._mean, []
        for count in range(self.n_snapshots, self.n_snapshots - n_snapshots, -1):
            deviation = self._deviations.pop()
            snapshots.append((mean + deviation).astype(np.float32))
            mean = mean - deviation / max(1, count - 1)  # the running mean before this snapshot
        self.n_snapshots, self._deviations = 0, deque(maxlen=self.rank)
        for snapshot in reversed(snapshots):
            self._collect(snapshot)

    def _state(self) -> list[np.ndarray]:
        """What a checkpoint needs."""
        return [np.array(self.n_snapshots), self._mean, self._variance, *self._deviations]

    def _restore(self, state: list[np.ndarray]) -> None:
        count, self._mean, self._variance, *deviations = state
        self.n_snapshots, self._deviations = int(count), deque(deviations, self.rank)

    def _collect(self, snapshot: np.ndarray) -> None:
        if not self.n_snapshots:
            self._mean, self._variance = np.zeros(len(snapshot)), np.zeros_like(snapshot)
        elif len(snapshot) != len(self._mean):
            raise ValueError(
                f"The model has {len(snapshot):,} trainable weights, but earlier snapshots had "
                f"{len(self._mean):,}. Use a new SWAG callback."
            )
        elif self._handed_out:
            self._mean, self._variance = self._mean.copy(), self._variance.copy()
        self._handed_out = False
        self.n_snapshots += 1
        # Welford's update: the mean square less the squared mean would cancel in float32.
        for part in row_blocks(len(snapshot), 1):
            surprise = snapshot[part] - self._mean[part]
            self._mean[part] += surprise / self.n_snapshots
            deviation = snapshot[part] - self._mean[part]
            self._variance[part] += (surprise * deviation - self._variance[part]) / self.n_snapshots
            snapshot[part] = deviation
        self._deviations.append(snapshot)


@keras.saving.register_keras_serializable("est_cert")
class SWAGSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Maddox et al.'s learning rate, for an optimizer. It changes once an epoch.

    It is ``initial_rate`` until half of ``start_epoch``, moves linearly to ``swag_rate`` by 90%
    of it, and stays there.

    Parameters
    ----------
    initial_rate, swag_rate : float
        The rate at first, and while snapshots are taken.
    start_epoch : int
        The epoch of the first snapshot, counting from 0.
    steps_per_epoch : int
        The number of batches in an epoch.

    Examples
    --------
    >>> schedule = SWAGSchedule(0.1, 0.02, start_epoch=10, steps_per_epoch=5)
    >>> [round(float(schedule(5 * epoch)), 3) for epoch in (5, 7, 9)]
    [0.1, 0.06, 0.02]
    """

    def __init__(
        self, initial_rate: float, swag_rate: float, *, start_epoch: int, steps_per_epoch: int
    ) -> None:
        self.initial_rate = check_number("initial_rate", initial_rate)
        self.swag_rate = check_number("swag_rate", swag_rate)
        self.start_epoch = check_count("start_epoch", start_epoch, minimum=0)
        self.steps_per_epoch = check_count("steps_per_epoch", steps_per_epoch)

    def __call__(self, step: Any) -> Any:
        epoch = ops.cast(ops.cast(step, "int32") // self.steps_per_epoch, "float32")
        progress = epoch / self.start_epoch if self.start_epoch else ops.ones_like(epoch)
        share = ops.clip((progress - 0.5) / 0.4, 0, 1)
        return self.initial_rate + share * (self.swag_rate - self.initial_rate)

    def get_config(self) -> dict[str, Any]:
        """What Keras needs to make it again.

        Returns
        -------
        dict
            The constructor's arguments.
        """
        names = ("initial_rate", "swag_rate", "start_epoch", "steps_per_epoch")
        return {name: getattr(self, name) for name in names}
