"""From the raw pixels of image files to the size and scale that a model expects."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from est_cert._base.arguments import check_choice
from est_cert._base.choices import PIXEL_SCALES
from est_cert._base.options import option
from est_cert._base.pixels import ImageShape
from est_cert._keras.graph import Shape
from est_cert._keras.seeding import seeded
from est_cert.data import ImageSet

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (
    np.array([0.485, 0.456, 0.406]),
    np.array([0.229, 0.224, 0.225]),
)
_CAFFE_MEAN_BGR = np.array([103.939, 116.779, 123.68])

_MAX_ASSUMED_SIDE = 512


def preprocessing_for(
    expected: Shape | None, pixel_scale: str, shape: Sequence[int]
) -> keras.Model | None:
    """Stock layers from raw pixels of this shape to the scale and shape that a model expects."""
    check_choice("pixel_scale", pixel_scale, PIXEL_SCALES)
    if pixel_scale in ("imagenet", "caffe") and shape[2] != 3:
        raise ValueError(
            f"The pixel scale {pixel_scale!r} is for RGB, but the model takes grey images."
        )
    steps: list[keras.Layer] = []
    with seeded(0):
        if pixel_scale in ("0-1", "signed"):
            steps = [
                layers.Rescaling(1 / 255)
                if pixel_scale == "0-1"
                else layers.Rescaling(1 / 127.5, -1)
            ]
        elif pixel_scale == "imagenet":
            gain, offset = 1 / (255 * _IMAGENET_DEVIATION), -_IMAGENET_MEAN / _IMAGENET_DEVIATION
            steps = [layers.Rescaling(gain.tolist(), offset.tolist())]
        elif pixel_scale == "caffe":
            steps = [layers.Conv2D(3, 1, trainable=False, name="to_centred_bgr")]
            steps[0].build((None, *shape))
            steps[0].set_weights([np.eye(3)[None, None, ::-1], -_CAFFE_MEAN_BGR])
        if expected is not None and len(expected) < 3 and (steps or len(expected) == 1):
            steps.append(layers.Reshape((-1,) if len(expected) == 1 else tuple(shape[:2])))
        return keras.Sequential([keras.Input(tuple(shape)), *steps]) if steps else None


def shape_to_read(
    expected: Shape | None, images: ImageSet, image_size: Sequence[int] | None = None
) -> ImageShape:
    """The model's own input size where it has one; otherwise the given, or the first image's."""
    height, width, channels = images.own_shape
    height, width = image_size or (height, width)
    if expected is None or expected == (math.prod((height, width, channels)),):
        return height, width, channels
    if len(expected) not in (2, 3) or (*expected, 1)[2] not in (1, 3, None):
        raise ValueError(
            f"The model takes inputs of shape {expected}, which is not that of a grey or RGB image "
            "with its channels last."
        )
    shape = (expected[0] or height, expected[1] or width, (*expected, 1)[2] or channels)
    if not image_size and None in expected[:2] and max(shape[:2]) > _MAX_ASSUMED_SIDE:
        raise ValueError(
            f"The model takes images of any size, and the first is {height}x{width}. Give the size "
            f"that it was trained on, with {option('image_size')}."
        )
    if image_size and shape[:2] != tuple(image_size):
        raise ValueError(f"The model takes {shape[0]}x{shape[1]} images, not {height}x{width}.")
    return shape
