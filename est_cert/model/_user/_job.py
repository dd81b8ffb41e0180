"""Bringing a user's model and images together, with the checks that catch the usual mix-ups."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.arguments import check_count
from est_cert._base.blocks import row_blocks
from est_cert._base.class_names import check_class_count
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_label_columns
from est_cert._base.pixels import ImageShape
from est_cert._keras._graph.layers import check_model
from est_cert._keras._loading.formats import FORMATS, RuntimeFile, open_model
from est_cert._keras._loading.runtimes import explained
from est_cert._keras._running.checks import N_PROBED
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.inference import conform
from est_cert._keras._running.pixel_scales import (
    preprocessing_for,
    scale_of_fit,
    scaling_for,
    shape_to_read,
    size_it_resizes_to,
)
from est_cert._keras._running.scorer import Classifier, Scorer, networks_of
from est_cert._keras.backbones import open_backbone
from est_cert.calibration import Calibrator
from est_cert.data import ImageSet, open_images
from est_cert.methods import Predictor
from est_cert.model._user._evidence import (
    N_TRIED,
    check_answers,
    find_pixel_scale,
    settle_class_order,
)

_BATCH_SIZE = 32
_SCALED_STEP = 0.1  # bytes with finer steps than this stand for scaled pixels


@dataclass(frozen=True, eq=False)
class UserJob:
    """A model, and labelled images that have been checked against it. Every job starts from one.

    Attributes
    ----------
    model : a Keras model, or a predictor
    images : est_cert.data.ImageSet
    labels : array of shape (N,), or (N, L) for a multi-label head
    class_names : list of str, or None
    n_classes : int
    shape : (height, width, channels)
        The size at which the images are read.
    pixel_scale : str
    scorer : object
        Runs the model on raw pixels. Its methods are internal.
    resize : str
        How files are brought to ``shape``.
    from_logits : bool
    calibrator : Calibrator or None
        That of a calibrated model.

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
    resize: str
    from_logits: bool
    calibrator: Calibrator | None

    @classmethod
    def open(
        cls,
        model: Any,
        data: Any,
        *,
        pixel_scale: str | None = None,
        from_logits: bool = False,
        class_names: PathLike | Sequence[str] | None = None,
        image_size: Sequence[int] | None = None,
        resize: str | None = None,
        labels: PathLike | None = None,
        multi_label: bool = False,
        witness: PathLike | keras.Model | None = None,
        other_columns: Sequence[str] = (),
    ) -> "UserJob":
        """Open a model and its images, and check that their shapes and classes agree.

        Parameters
        ----------
        model : keras.Model, Predictor, CalibratedModel or path
            A trained classifier, or its file: .keras, .h5, .onnx, .tflite, .estcert or a
            SavedModel. A calibrated model gives its network, and the defaults of what follows.
        data : path or (x, y)
            A folder with a subfolder for each class, an .npz file, or raw pixels and labels. The
            model must not have been trained on them.
        pixel_scale : {"0-255", "0-1", "signed", "imagenet", "caffe", "0-65535"}, optional
            What the model expects. None means the images' own scale, unless the model's graph or
            its accuracy shows another.
        from_logits : bool, default=False
            Whether the model gives logits.
        class_names : list of str, path or None, default=None
            The classes in the model's order, or a file with one on each line. None means the
            subfolders' alphabetical order, or their numbers' if the model's answers show that.
        image_size : (height, width) or None, default=None
            For a model that takes any size. If it resizes by itself, as a KerasHub classifier
            does, a folder is read at that size by default.
        resize : str or None, default=None
            How files are brought to that size, as in `est_cert.CalibratedModel`.
        labels : path or None, default=None
            A table of files and their classes, for a folder without subfolders.
        multi_label : bool, default=False
            As in `est_cert.CalibratedModel`.
        witness : keras.Model, str or None, default=None
            From raw pixels to embeddings: a model or its file, a name in ``keras.applications``, or
            a KerasHub preset such as "hf://facebook/dinov2-small".
        other_columns : list of str, default=()
            As in `est_cert.data.open_images`.

        Returns
        -------
        UserJob
        """
        from est_cert.model._calibrated import CalibratedModel  # it imports this file

        is_path = isinstance(data, str | os.PathLike)
        if is_path and not Path(data).exists():
            raise FileNotFoundError(f"{data} does not exist.")  # before the model's slow loading
        if isinstance(model, str | os.PathLike):
            model = load_user_model(model, from_logits, pixel_scale)
        if not isinstance(model, CalibratedModel):
            model = CalibratedModel(model, from_logits=from_logits, multi_label=multi_label)
        bare, multi_label, fit = model._scorer, model.multi_label, vars(model)  # it may be unfitted
        pixel_scale = scale_of_fit(model.value_range, fit.get("pixel_range_"), pixel_scale)
        class_names, resize = class_names or model.class_names, resize or model.resize
        images = open_images(
            data,
            class_names=class_names,
            resize=resize,
            labels=labels,
            multi_label=multi_label,
            other_columns=other_columns,
        )
        expected = fit.get("image_shape_") or bare.image_shape
        # Arrays go in as they are.
        if not image_size and is_path and Path(data).is_dir() and None in (expected or ())[:2]:
            image_size = next(map(size_it_resizes_to, networks_of(bare.model)), None)
        shape = shape_to_read(expected, images, image_size)
        first = images.read(shape, np.arange(min(len(images), N_PROBED)))
        n_classes = max(2, bare.scores(scaling_for(expected, "0-1", shape)(first)).shape[1])
        check_class_count(images.class_names, n_classes, source := data if is_path else "The data")
        assert images.labels is not None
        if multi_label:
            check_label_columns(images.labels, (len(images), n_classes), f"{source}'s labels")
        elif images.labels.max() >= n_classes:
            raise ValueError(
                f"{source} has the label {images.labels.max()}, but the model's classes are 0 to "
                f"{n_classes - 1}."
            )
        scale = find_pixel_scale(bare, images, shape, pixel_scale)
        if isinstance(witness, str | os.PathLike):
            witness = open_backbone(witness, shape)
        preprocess = preprocessing_for(expected, scale, shape)
        if preprocess and model.preprocess:
            preprocess = keras.Sequential([keras.Input(shape), preprocess, model.preprocess])
        scorer = bare  # which has traced the network already
        if preprocess or witness:
            scorer = Scorer(
                bare.model,
                model.from_logits,
                preprocess or model.preprocess,
                multi_label=multi_label,
                reads_features=True,
                witnesses=keras.tree.flatten(witness or model.witness or []),
            )
        scorer.verify(first)
        if not multi_label:
            settle_class_order(
                images, lambda rows: scorer.score(ImageStream(images, shape, rows)).clean.top
            )
        found = images.labels, images.class_names, n_classes, shape, scale, scorer
        return cls(bare.model, images, *found, resize, model.from_logits, fit.get("calibrator_"))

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
        check_count("The calibration size", calibration_size)
        if calibration_size + check_count("The test size", test_size) > total:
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
        """Before the long work: decode these rows, and stop if the first are plainly misread.

        Parameters
        ----------
        *parts : arrays of int
            Rows, such as those from `split`. The accuracy is judged on the first 128.

        Returns
        -------
        str or None
            The warning's text, if the accuracy is near chance for no reason that shows.
        """
        rows = np.concatenate(parts)
        self.images.check(self.shape, rows)
        scored = self.scorer.score(self.stream(rows[:N_TRIED]))
        return check_answers(scored, self.scorer, self.class_names)


def load_user_model(
    path: PathLike, from_logits: bool = False, pixel_scale: str | None = None
) -> Any:
    """A Keras model or a calibrated one. A file for another runtime becomes a predictor."""
    found = open_model(path)
    if isinstance(found, Calibrator):
        raise ValueError(f"{path} holds only a calibrator of scores. Pass the model itself.")
    if not isinstance(found, RuntimeFile):
        return check_model(found, str(path)) if isinstance(found, keras.Model) else found
    content = np.frombuffer(found.content, np.uint8)
    model = RuntimeModel(content, found.format, from_logits, name=path)
    # Its bytes span the range that it was trained on, whatever that was, as raw pixels do.
    step, _ = model._runtime.byte_scale
    model.takes_bytes = pixel_scale in (None, "0-255") and 0 < step < _SCALED_STEP
    return model


class RuntimeModel(Predictor):
    """A SavedModel, ONNX or LiteRT classifier, as a predictor of one sample.

    With ``takes_bytes``, raw pixels go into a quantised uint8 input as they are.
    """

    key, saved_fields = "runtime_model", ("content", "format", "from_logits", "takes_bytes")
    is_average = False
    _why_no_graph = "it came as a SavedModel, ONNX or LiteRT file, which has no Keras layers"

    def __init__(
        self,
        content: np.ndarray,
        format: str,
        from_logits: bool,
        takes_bytes: bool = False,
        name: PathLike = "The model",
    ) -> None:
        self.content, self.format, self.takes_bytes = content, format, takes_bytes
        title, start = FORMATS[format].title, FORMATS[format].start
        with explained(f"{name} can't be run as {title}"):
            assert start is not None
            self._runtime = start(content.tobytes())
        super().__init__(self._runtime.image_shape, 1, from_logits, self._runtime.input_shape[0])

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        images, (step, zero) = conform(images, self.image_shape), self._runtime.byte_scale
        if self.takes_bytes and step:
            images = (np.rint(images.astype(np.float32)) - zero) * step
        blocks = row_blocks(len(images), 1, self.batch_size or _BATCH_SIZE)
        scores = [self._runtime.scores(images[rows], self.from_logits) for rows in blocks]
        yield np.concatenate(scores)[None]
