"""The Gaussian over weights that SWAG fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from est_cert._base.arguments import check_number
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

    key, saved_fields = "swag_posterior", ("mean", "variance", "deviations", "n_snapshots")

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
        loadings = (rng.standard_normal(len(columns)) / self._column_norm).tolist()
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
        factor = np.stack(self.deviations, axis=1) * (math.sqrt(scale) / self._column_norm)
        return tfp.distributions.MultivariateNormalDiagPlusLowRankCovariance(
            loc=self.mean.astype(np.float32),
            cov_diag_factor=np.maximum(scale * self.variance, _VARIANCE_FLOOR).astype(np.float32),
            cov_perturb_factor=factor.astype(np.float32),
        )

    @property
    def _column_norm(self) -> float:
        return math.sqrt(len(self.deviations) - 1)
