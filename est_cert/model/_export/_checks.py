"""Whether an exported file gives what ``predict`` gives. A saved model holds no images to try."""

import math
from collections.abc import Callable

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.pixels import ValueRange
from est_cert._keras.device import device_name
from est_cert.model._export._portable import has_low_precision

Named = dict[str, np.ndarray]
Run = Callable[[np.ndarray], Named]

_N_IMAGES, _N_VALUES = (48, 256), 2**22  # small images are cheap, so there are more of them
_BATCH_SIZE, _N_ALONE = 16, 3
# The largest gap, and the share of images that rounding may move to a calibrator's next bin.
_FINE, _COARSE = (2e-3, 0.025), (0.1, 0.1)


def trial_images(shape: tuple[int, ...], pixel_range: ValueRange) -> np.ndarray:
    """From dark to bright, each with a tint and a noisiness of its own."""
    rng, n_images = np.random.default_rng(0), np.clip(_N_VALUES // math.prod(shape), *_N_IMAGES)
    each = (n_images, *[1] * len(shape))
    brightness = rng.permutation(np.linspace(0, 1, n_images)).reshape(each)
    tint = rng.normal(0, 0.15, (*each[:-1], shape[-1]))
    noise = rng.random(each) ** 2 * rng.uniform(-1, 1, (n_images, *shape))
    return np.interp(brightness + tint + noise, (0, 1), pixel_range).astype(np.float32)


def check_export(
    run: Run, images: np.ndarray, expected: Named, model: keras.Model, multi_label: bool
) -> None:
    """``model`` has the layers that gave ``expected``, whose precision sets the tolerance."""
    tolerance, odd_share = _COARSE if device_name() != "cpu" or has_low_precision(model) else _FINE
    for size, n_images in ((_BATCH_SIZE, len(images)), (1, _N_ALONE)):
        batches = [run(images[rows]) for rows in row_blocks(n_images, 1, size)]
        found = {name: np.concatenate([batch[name] for batch in batches]) for name in expected}
        for name, values in found.items():
            wanted = expected[name][:n_images]
            if values.shape != wanted.shape:
                raise ValueError(f"its {name} have shape {values.shape}, and not {wanted.shape}.")
            gaps = np.abs(values - wanted).reshape(n_images, -1).max(axis=1)
            n_off = np.sum(gaps > tolerance)
            if n_off > math.ceil(odd_share * n_images) or not np.isfinite(gaps).all():
                raise ValueError(
                    f"in batches of {size}, its output {name!r} is up to {gaps.max():.2g} away "
                    f"from predict's, on {n_off} of {n_images} trial images."
                )
        proba = found["probabilities"], expected["probabilities"][:n_images]
        if n_changed := np.sum(_changes_class(*proba, multi_label, tolerance)):
            raise ValueError(
                f"in batches of {size}, it gives another class than predict for {n_changed} of "
                f"{n_images} trial images."
            )


def _changes_class(
    found: np.ndarray, wanted: np.ndarray, multi_label: bool, tolerance: float
) -> np.ndarray:
    """Whether both are clear about their class, and disagree."""
    if multi_label or found.shape[1] == 1:
        is_clear = np.minimum(np.abs(found - 0.5), np.abs(wanted - 0.5)) > tolerance
        return (is_clear & ((found > 0.5) != (wanted > 0.5))).any(axis=1)
    rows = np.arange(len(found))
    leads = [
        one.max(axis=1) - one[rows, other.argmax(axis=1)]
        for one, other in ((found, wanted), (wanted, found))
    ]
    return np.minimum(*leads) > 2 * tolerance
