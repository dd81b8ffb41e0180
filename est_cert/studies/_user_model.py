"""Bringing a user's model and images together, with the checks that catch the usual mix-ups."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import layers

from est_cert._archives import open_zip
from est_cert._arguments import check_choice, check_count
from est_cert._choices import PIXEL_SCALES
from est_cert._files import PathLike, existing_file
from est_cert._outputs import Outputs
from est_cert.data import ImageSet, open_images
from est_cert.data._image_files import ImageShape
from est_cert.data._text_table import read_text
from est_cert.methods import Predictor
from est_cert.methods._archive import MANIFEST
from est_cert.methods._graph import Shape, all_layers, check_model, image_shape_of
from est_cert.methods._keras_files import load_keras_model
from est_cert.model import CalibratedModel, load
from est_cert.model._scorer import Scorer
from est_cert.networks._seeding import seeded
from est_cert.studies._image_stream import ImageStream

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (
    np.array([0.485, 0.456, 0.406]),
    np.array([0.229, 0.224, 0.225]),
)
_CAFFE_MEAN_BGR = np.array([103.939, 116.779, 123.68])

_PROBED_IMAGES = 128
_MAX_ASSUMED_SIDE = 512

Classifier: TypeAlias = keras.Model | Predictor


def load_user_model(path: PathLike) -> Classifier:
    """A Keras model, or a predictor that est_cert saved."""
    if existing_file(path).suffix not in (".h5", ".hdf5"):
        with open_zip(path, "a Keras model (.keras or .h5)") as archive:
            is_ours = MANIFEST in archive.namelist()
        if is_ours:
            if isinstance(saved := load(path), CalibratedModel):
                raise ValueError(
                    f"{path} is already calibrated. Pass the model that it was made from."
                )
            return saved
    return check_model(load_keras_model(path), str(path))


def input_shape_of(model: Classifier) -> Shape | None:
    return model.image_shape if isinstance(model, Predictor) else image_shape_of(model)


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
            "that it was trained on, with --image-size."
        )
    if image_size and shape[:2] != tuple(image_size):
        raise ValueError(f"The model takes {shape[0]}x{shape[1]} images, not {height}x{width}.")
    return shape


def read_class_names(given: PathLike | Sequence[str] | None) -> list[str] | None:
    """From a list, a file with one name on each line, or one text with commas."""
    if given is None or not isinstance(given, str | os.PathLike):
        return None if given is None else list(given)
    is_list = (
        isinstance(given, str) and "," in given and not (len(given) < 250 and Path(given).exists())
    )
    names = [
        name.strip()
        for name in (str(given).split(",") if is_list else read_text(given).splitlines())
    ]
    if not any(names):
        raise ValueError(f"{given} holds no class names.")
    return [name for name in names if name]


@dataclass(frozen=True, eq=False)
class UserJob:
    """A model, and labelled images that have been checked against it."""

    model: Classifier
    images: ImageSet
    labels: np.ndarray
    class_names: list[str] | None
    n_classes: int
    shape: ImageShape
    pixel_scale: str
    scorer: Scorer

    @classmethod
    def open(
        cls,
        model: PathLike | Classifier,
        data: Any,
        *,
        pixel_scale: str | None = None,
        from_logits: bool = False,
        class_names: PathLike | Sequence[str] | None = None,
        image_size: Sequence[int] | None = None,
    ) -> "UserJob":
        images = open_images(data, class_names=read_class_names(class_names))
        network = load_user_model(model) if isinstance(model, str | os.PathLike) else model
        network = network if isinstance(network, Predictor) else check_model(network)
        shape = shape_to_read(expected := input_shape_of(network), images, image_size)
        scale = pixel_scale or ("0-1" if images.is_unit_scale else "0-255")
        if pixel_scale is None and scale == "0-255" and not _scales_its_input(network):
            warnings.warn(
                "The model has no Rescaling or Normalization layer, and is given raw pixels from 0 "
                "to 255. If it was trained on another scale, set --pixel-scale.",
                stacklevel=3,
            )
        scorer = Scorer(network, from_logits, preprocessing_for(expected, scale, shape))
        n_classes = max(2, scorer.scores(images.read(shape, [0])).shape[1])
        assert images.labels is not None
        source = "The data" if isinstance(data, tuple) else data
        if images.class_names is not None and len(images.class_names) != n_classes:
            raise ValueError(
                f"{source} has {len(images.class_names)} classes, but the model has {n_classes}. "
                "List all the model's classes, in its order, with --class-names."
            )
        if images.labels.max() >= n_classes:
            raise ValueError(
                f"{source} has the label {images.labels.max()}, but the model's classes are 0 to "
                f"{n_classes - 1}."
            )
        return cls(
            network, images, images.labels, images.class_names, n_classes, shape, scale, scorer
        )

    def split(
        self, calibration_size: int | None, test_size: int | None, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Random rows for calibration and for testing; by default half of the images each."""
        total = len(self.images)
        if calibration_size is None:
            calibration_size = total // 2 if test_size is None else max(1, total - test_size)
        if test_size is None:
            test_size = max(1, total - calibration_size)
        needed = check_count("The calibration size", calibration_size) + check_count(
            "The test size", test_size
        )
        if needed > total:
            raise ValueError(
                f"There are {total:,} images, too few for {calibration_size:,} calibration and "
                f"{test_size:,} test."
            )
        rows = np.random.default_rng(seed).permutation(total)
        return rows[:calibration_size], rows[-test_size:]

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names else str(label)

    def stream(self, rows: np.ndarray) -> ImageStream:
        return ImageStream(self.images, self.shape, rows)

    def check_pixels(self, *parts: np.ndarray) -> str | None:
        """Before the long work: decode these rows, and warn if the first are mostly misread."""
        rows = np.concatenate(parts)
        self.images.check(self.shape, rows)
        some = rows[:_PROBED_IMAGES]
        top = Outputs.read(self.scorer.scores(self.stream(some)), self.scorer.gives_logits).top
        accuracy = np.mean(top == self.labels[some])
        chance = 1 / self.n_classes
        if accuracy > chance + 0.1 * (1 - chance):
            return None
        message = (
            f"Accuracy is {accuracy:.1%}, near chance ({chance:.1%}). The likely causes are the "
            f"pixel scale (now {self.pixel_scale}; see --pixel-scale) and the class order (see "
            "--class-names)."
        )
        warnings.warn(message, stacklevel=3)
        return message


def _scales_its_input(model: Classifier) -> bool:
    network = (
        getattr(model, "models", [getattr(model, "model", model)])[0]
        if isinstance(model, Predictor)
        else model
    )
    return any(
        isinstance(part, layers.Rescaling | layers.Normalization) for part in all_layers(network)
    )
