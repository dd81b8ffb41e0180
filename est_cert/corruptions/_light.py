"""Changes of light and colour. The HSV ones are in closed form, with no round trip."""

import cv2
import numpy as np
from numpy.random import Generator

from est_cert.corruptions._common import each_image, over_channels

_TINY = np.float32(1e-12)


def brightness(x: np.ndarray, rng: Generator, lift: float) -> np.ndarray:
    """Raise HSV value, which scales all channels alike."""
    x = x + _TINY  # so that black turns grey
    value = over_channels(np.maximum, x)
    return x * (np.minimum(value + lift, 1) / value)


def contrast(x: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    def fade(image: np.ndarray) -> np.ndarray:
        channels = image.shape[-1]
        means = np.array(cv2.mean(image)[:channels])
        return cv2.transform(image, np.c_[factor * np.eye(channels), (1 - factor) * means])

    return each_image(fade, x)


def saturate(x: np.ndarray, rng: Generator, gain: float, offset: float) -> np.ndarray:
    """Change HSV saturation, which scales each channel's distance below the largest."""
    if x.shape[-1] == 1:
        return x
    value = over_channels(np.maximum, x)
    chroma = value - over_channels(np.minimum, x)
    new_chroma = np.minimum(gain * chroma + offset * value, value)
    result = value - (value - x) * (new_chroma / np.maximum(chroma, _TINY))
    if offset:  # a grey pixel has hue 0, so it turns red
        reddening = (new_chroma * (chroma == 0))[..., 0]
        result[..., 1] -= reddening
        result[..., 2] -= reddening
    return result
