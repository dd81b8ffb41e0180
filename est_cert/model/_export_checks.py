"""Whether an exported file gives what ``predict`` gives. A saved model holds no images to try."""

import keras
import numpy as np

from est_cert._base.pixels import ValueRange
from est_cert._keras.device import device_name
from est_cert._keras.portable import uses_half_precision
from est_cert.model._exports import Named, Run

_N_IMAGES, _N_ALONE = 7, 3
_TOLERANCE, _COARSE_TOLERANCE = 2e-3, 0.1


def trial_images(shape: tuple[int, ...], pixel_range: ValueRange) -> np.ndarray:
    """From flat to pure noise, so that the outputs differ from row to row."""
    rng = np.random.default_rng(0)
    noisiness = np.linspace(0.1, 1, _N_IMAGES).reshape(-1, *[1] * len(shape))
    colours = rng.random((_N_IMAGES, *[1] * (len(shape) - 1), shape[-1]))
    mixed = noisiness * rng.random((_N_IMAGES, *shape)) + (1 - noisiness) * colours
    return np.interp(mixed, (mixed.min(), mixed.max()), pixel_range).astype(np.float32)


def check_export(run: Run, images: np.ndarray, expected: Named, parts: list[keras.Layer]) -> None:
    """``parts`` are the layers that gave ``expected``, whose precision sets the tolerance."""
    is_coarse = device_name() != "cpu" or any(map(uses_half_precision, parts))
    together = run(images)
    alone = [run(images[row : row + 1]) for row in range(_N_ALONE)]
    for name, wanted in expected.items():
        for size, found in (
            (len(images), np.asarray(together[name])),
            (1, np.concatenate([outputs[name] for outputs in alone])),
        ):
            rows = wanted if size > 1 else wanted[:_N_ALONE]
            if found.shape != rows.shape:
                raise ValueError(f"its {name} have shape {found.shape}, and not {rows.shape}.")
            # The median, since rounding may move the odd image to a calibrator's next bin.
            gap = np.median(np.abs(found - rows).reshape(len(rows), -1).max(axis=1))
            if not gap <= (_COARSE_TOLERANCE if is_coarse else _TOLERANCE):
                raise ValueError(
                    f"in batches of {size}, its output {name!r} is {gap:.2g} away from predict's."
                )
