"""The kernel of Błasiok and Nakkiran's smooth ECE: a Gaussian, reflected at 0 and 1."""

import math

import numpy as np

N_CELLS = 2048
_MIN_WIDTH = 1e-3  # two cells
_BISECTIONS = 14  # of the width's logarithm, which leaves 0.04%
_FREQUENCIES = np.pi * np.arange(N_CELLS + 1)


def smoothed(counts: np.ndarray, hits: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Spread these sums over their cells, with the kernel whose width equals the error left."""
    sums = np.array([counts, hits, confidence])
    # A mirror image makes the transform's circular convolution a reflected one.
    spectra = np.fft.rfft(np.hstack([sums, sums[:, ::-1]]))
    gaps = (spectra[1] - spectra[2]) / counts.sum()
    narrow, wide = _MIN_WIDTH, 1.0
    for _ in range(_BISECTIONS):
        width = math.sqrt(narrow * wide)
        is_too_narrow = np.abs(_blurred(gaps, width)).sum() > width
        narrow, wide = (width, wide) if is_too_narrow else (narrow, width)
    sums = _blurred(spectra, wide)
    # Far from every row, only the transform's rounding is left.
    return np.where(sums[0] > 1e-11 * sums[0].max(), np.clip(sums, 0, np.abs(sums[0])), 0)


def rows_under_kernel(counts: np.ndarray, error: float) -> np.ndarray:
    """The size of a plain sample whose mean is as precise as the kernel's."""
    span = min(1.0, 2 * math.sqrt(math.pi) * max(error, _MIN_WIDTH))
    return np.minimum(counts * N_CELLS * span, counts.sum())


def _blurred(spectra: np.ndarray, width: float) -> np.ndarray:
    damping = np.exp(np.maximum(-0.5 * (_FREQUENCIES * width) ** 2, -100))
    return np.fft.irfft(spectra * damping)[..., :N_CELLS]
