"""Sensor noise."""

from functools import cache

import numpy as np
from numpy.random import Generator

_POISSON_QUANTILES = 4096


def gaussian_noise(x: np.ndarray, rng: Generator, sd: float) -> np.ndarray:
    return x + sd * rng.standard_normal(x.shape, np.float32)


def speckle_noise(x: np.ndarray, rng: Generator, sd: float) -> np.ndarray:
    return x * (1 + sd * rng.standard_normal(x.shape, np.float32))


def impulse_noise(x: np.ndarray, rng: Generator, share: float) -> np.ndarray:
    draws = rng.random(x.shape, np.float32)
    return np.where(draws < share, draws < share / 2, x)


def shot_noise(x: np.ndarray, rng: Generator, photons: int) -> np.ndarray:
    """Poisson(photons x) / photons, on 8-bit pixels."""
    quantiles = rng.integers(_POISSON_QUANTILES, size=x.shape, dtype=np.int32)
    return _poisson_table(photons).take(x * np.int32(_POISSON_QUANTILES) + quantiles)


@cache
def _poisson_table(photons: int) -> np.ndarray:
    """The noisy value for each grey level and quantile; a look-up is far faster than a draw."""
    from scipy.special import pdtr

    cumulative = pdtr(np.arange(photons), photons * np.arange(256)[:, None] / 255)
    quantiles = (np.arange(_POISSON_QUANTILES) + 0.5) / _POISSON_QUANTILES
    counts = np.concatenate([np.searchsorted(row, quantiles) for row in cumulative])
    return np.rint(counts * 255 / photons).astype(np.uint8)
