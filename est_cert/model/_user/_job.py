"""Bringing a user's model and images together, with the checks that catch the usual mix-ups."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import layers

from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike
from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import ImageShape
from est_cert._keras.graph import all_layers, check_model
from est_cert._keras.scorer import Classifier, Scorer, input_shape_of
from est_cert.data import ImageSet, open_images
from est_cert.methods import Predictor
from est_cert.model._user._formats import load_user_model
from est_cert.model._user._image_stream import ImageStream
from est_cert.model._user._pixel_scales import preprocessing_for, shape_to_read

_PROBED_IMAGES = 128


@dataclass(frozen=True, eq=False)
class UserJob:
    """A model, and labelled images that have been checked against it. Every job starts from one.

    Attributes
    ----------
    model : a Keras model, or a predictor
    images : est_cert.data.ImageSet
    labels : array of shape (N,)
    class_names : list of str, or None
    n_classes : int
    shape : (height, width, channels)
        The size at which the images are read.
    pixel_scale : str
    scorer : object
        Runs the model on raw pixels. Its methods are internal.

    Examples
    --------
    >>> from est_cert.networks import mlp
    >>> job = UserJob.open(mlp((8, 8, 1), 3), (np.zeros((4, 8, 8), np.uint8), [0, 1, 2, 0]))
    >>> job.n_classes, job.shape, job.pixel_scale
    (3, (8, 8, 1), '0-255')
    """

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
        """Open a model and its images, and check that their shapes and classes agree.

        Parameters
        ----------
        model : keras.Model, Predictor or path
            A trained classifier, or its file.
        data : path or (x, y)
            A folder with a subfolder for each class, an .npz file, or raw pixels and labels. The
            model must not have been trained on them.
        pixel_scale : {"0-255", "0-1", "signed", "imagenet", "caffe"} or None, default=None
            What the model expects. None means the images' own scale.
        from_logits : bool, default=False
            Whether the model gives logits.
        class_names : list of str, path or None, default=None
            The classes in the model's order, or a file with one on each line. None means the
            subfolders' alphabetical order.
        image_size : (height, width) or None, default=None
            For a model that takes any size.

        Returns
        -------
        UserJob
        """
        images = open_images(data, class_names=class_names)
        network = load_user_model(model) if isinstance(model, str | os.PathLike) else model
        network = network if isinstance(network, Predictor) else check_model(network)
        shape = shape_to_read(expected := input_shape_of(network), images, image_size)
        scale = pixel_scale or ("0-1" if images.is_unit_scale else "0-255")
        if pixel_scale is None and scale == "0-255" and not _scales_its_input(network):
            warnings.warn(
                "The model has no Rescaling or Normalization layer, and is given raw pixels from 0 "
                f"to 255. If it was trained on another scale, set {option('pixel_scale')}.",
                stacklevel=3,
            )
        scorer = Scorer(network, from_logits, preprocessing_for(expected, scale, shape))
        n_classes = max(2, scorer.scores(images.read(shape, [0])).shape[1])
        assert images.labels is not None
        source = "The data" if isinstance(data, tuple) else data
        if images.class_names is not None and len(images.class_names) != n_classes:
            raise ValueError(
                f"{source} has {len(images.class_names)} classes, but the model has {n_classes}. "
                f"List all the model's classes, in its order, with {option('class_names')}."
            )
        if images.labels.max() >= n_classes:
            raise ValueError(
                f"{source} has the label {images.labels.max()}, but the model's classes are 0 to "
                f"{n_classes - 1}."
            )
        return cls(
            network, images, images.labels, images.class_names, n_classes, shape, scale, scorer
        )

    @staticmethod
    def scorer_for(
        path: PathLike, shape: Sequence[int], pixel_scale: str, from_logits: bool
    ) -> Scorer:
        """What `open` makes of a model's file, for a worker that has its images already.

        Parameters
        ----------
        path : path
            The model's file.
        shape : (height, width, channels)
            The size at which the images are read.
        pixel_scale : str
            What the model expects, as in `open`.
        from_logits : bool
            Whether the model gives logits.

        Returns
        -------
        Scorer
            As the attribute ``scorer``.
        """
        model = load_user_model(path)
        return Scorer(
            model, from_logits, preprocessing_for(input_shape_of(model), pixel_scale, shape)
        )

    def split(
        self, calibration_size: int | None, test_size: int | None, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Random rows for calibration and for testing; by default half of the images each.

        Parameters
        ----------
        calibration_size, test_size : int or None
            If only one is None, it takes the remaining images.
        seed : int
            For the shuffle.

        Returns
        -------
        tuple of arrays
            The calibration rows and the test rows, which never overlap.
        """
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
        """A class's name, or its number if the classes have no names.

        Parameters
        ----------
        label : int
            A class index.

        Returns
        -------
        str
        """
        return self.class_names[label] if self.class_names else str(label)

    def stream(self, rows: np.ndarray) -> ImageStream:
        """These images and their labels, decoded a batch at a time.

        Parameters
        ----------
        rows : array of int
            Positions among the images.

        Returns
        -------
        keras.utils.PyDataset
        """
        return ImageStream(self.images, self.shape, rows)

    def check_pixels(self, *parts: np.ndarray) -> str | None:
        """Before the long work: decode these rows, and warn if the first are mostly misread.

        Parameters
        ----------
        *parts : arrays of int
            Rows, such as those from `split`. The accuracy is judged on the first 128.

        Returns
        -------
        str or None
            The warning's text, if there was one.
        """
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
            f"pixel scale (now {self.pixel_scale}; see {option('pixel_scale')}) and the class "
            f"order (see {option('class_names')})."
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
