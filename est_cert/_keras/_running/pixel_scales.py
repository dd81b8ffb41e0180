"""From the raw pixels of image files to the size and scale that a model expects."""

import math
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
from keras import layers

from est_cert._base.arguments import check_choice, option
from est_cert._base.choices import PIXEL_SCALES
from est_cert._base.pixels import ImageShape, ValueRange
from est_cert._keras._graph.layers import Shape, leading_layers
from est_cert._keras.seeding import seeded
from est_cert.data import ImageSet

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225])
_CAFFE_MEAN_BGR = np.array([103.939, 116.779, 123.68])
_GAINS_AND_OFFSETS = {
    "0-1": (1 / 255, 0.0),
    "signed": (1 / 127.5, -1.0),
    "0-65535": (65535 / 255, 0.0),
    "imagenet": (
        (1 / (255 * _IMAGENET_DEVIATION)).tolist(),
        (-_IMAGENET_MEAN / _IMAGENET_DEVIATION).tolist(),
    ),
}
_RANGES: dict[ValueRange | None, str] = {
    (0, 255): "0-255",
    (0, 1): "0-1",
    (-1, 1): "signed",
    (0, 65535): "0-65535",
}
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
        if pixel_scale in _GAINS_AND_OFFSETS:
            steps = [layers.Rescaling(*_GAINS_AND_OFFSETS[pixel_scale])]
        elif pixel_scale == "caffe":
            steps = [layers.Conv2D(3, 1, trainable=False, name="to_centred_bgr")]
            steps[0].build((None, *shape))
            steps[0].set_weights([np.eye(3)[None, None, ::-1], -_CAFFE_MEAN_BGR])
        if expected is not None and len(expected) < 3 and (steps or len(expected) == 1):
            steps.append(layers.Reshape((-1,) if len(expected) == 1 else tuple(shape[:2])))
        return keras.Sequential([keras.Input(tuple(shape)), *steps]) if steps else None


def scaling_for(
    expected: Shape | None, pixel_scale: str, shape: Sequence[int]
) -> Callable[[np.ndarray], np.ndarray]:
    """`preprocessing_for`, as a function of arrays."""
    steps = preprocessing_for(expected, pixel_scale, shape)
    return np.asarray if steps is None else lambda x: keras.ops.convert_to_numpy(steps(x))


def scale_of_fit(
    value_range: ValueRange | None, pixel_range: ValueRange | None, given: str | None
) -> str | None:
    """The scale that a calibrated model takes. None if it is not fitted, and states none."""
    stated = _RANGES.get(value_range)
    if stated and given not in (None, stated):
        raise ValueError(
            f"The file already holds its pixel scaling, and takes the scale {stated}. "
            f"Leave {option('pixel_scale')} out."
        )
    if stated or given or not (extremes := value_range or pixel_range):
        return stated or given
    if value_range is None and extremes[0] >= 0 and 16 < extremes[1] <= 255:
        return "0-255"
    raise ValueError(
        f"The model takes pixels from {extremes[0]:.4g} to {extremes[1]:.4g}, so image files need "
        f"scaling first. Say how, with {option('pixel_scale')} or {option('value_range')}."
    )


def rescalings_of(steps: Sequence[keras.Layer]) -> Iterator[layers.Rescaling]:
    """Those that the pixels pass before any weights."""
    for step in steps:
        yield from (one for one in leading_layers(step) if isinstance(one, layers.Rescaling))
        if step.weights:
            return


def size_it_resizes_to(network: keras.Model) -> tuple[int, int] | None:
    """Files of this size pass the network's own resizing unchanged."""
    resizings = (one for one in leading_layers(network) if isinstance(one, layers.Resizing))
    return next(((layer.height, layer.width) for layer in resizings), None)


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
