"""Folders, text labels and data sets with class names, as a calibrated model takes them."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np

from est_cert._base.class_names import check_class_count, class_indices, names_in
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import BYTE_RANGE, ValueRange
from est_cert._base.progress import Advance, one_line, progress_bar, say
from est_cert._keras._running.chunks import Images, in_model_order, stated_class_names
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.pixel_scales import scale_of_fit, scaling_for, shape_to_read
from est_cert.data import ImageSet, open_images
from est_cert.model._user._evidence import settle_class_order
from est_cert.model._user._job import UserJob

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel

Files = str | os.PathLike


class ForFit(NamedTuple):
    """The data of a fit, and the model's settings with what the data has added to them."""

    x: Images
    y: Any
    class_names: list[str] | None
    preprocess: keras.Layer | None
    value_range: ValueRange | None


def for_fit(model: "CalibratedModel", x: Any, y: Any) -> ForFit:
    """With a folder, ``y`` is None or a table of labels."""
    preprocess, value_range = model.preprocess, model.value_range
    if not isinstance(x, Files):
        names = model.class_names or stated_class_names(x) or names_in(y)
        x, y = in_model_order(x, names), class_indices(y, names)
        return ForFit(x, y, names, preprocess, value_range)
    job = UserJob.open(model, x, labels=y)
    job.check_pixels(rows := np.random.default_rng(model.seed).permutation(len(job.images)))
    _say_notes(job.images)
    if value_range is None:
        return ForFit(job.stream(rows), None, job.class_names, job.scorer.preprocess, BYTE_RANGE)
    stream = ImageStream(job.images, job.shape, rows, scaling_for(None, job.pixel_scale, job.shape))
    return ForFit(stream, None, job.class_names, preprocess, value_range)


def for_use(
    model: "CalibratedModel", x: Any, y: Any = None, *, labelled: bool = False
) -> tuple[Images, Any]:
    """As `for_fit`, for a fitted model. A folder's images come in the order of their paths."""
    names, n_classes = model.class_names, model.calibrator_.n_classes_
    if not isinstance(x, Files):
        if labelled and not names:
            check_class_count(stated_class_names(x), n_classes, "The data set")
        return in_model_order(x, names) if labelled else x, class_indices(y, names)
    images = open_images(
        x, labelled=labelled, class_names=names, labels=y, multi_label=model.multi_label
    )
    stream = _stream(model, images, None)
    _say_notes(images)
    return stream, None


def observe_files(
    model: "CalibratedModel",
    images: ImageSet,
    *,
    pixel_scale: str | None = None,
    progress: bool = False,
) -> Outputs:
    """`CalibratedModel.observe` on image files, resized and scaled as those of the fit were.

    Parameters
    ----------
    model : CalibratedModel
    images : what `est_cert.data.open_images` gives
        If they have labels, those are renumbered into the model's class order.
    pixel_scale : str, optional
        Needed only if the model was fitted on scaled pixels, with no ``value_range``.
    progress : bool
        Show a bar on standard error.

    Returns
    -------
    Outputs
        An opaque result, which the model's methods take in place of images. It leaves out the rows
        in ``images.unreadable``.

    Examples
    --------
    >>> from est_cert import CalibratedModel
    >>> from est_cert.data import load_splits, open_images
    >>> from est_cert.networks import mlp
    >>> from est_cert.training import train
    >>> data = load_splits("digits")
    >>> model = CalibratedModel(train(mlp((8, 8, 1), 10), *data.train)).fit(*data.calibration)
    >>> model.predict(observe_files(model, open_images(data.test))).shape
    (449, 10)
    """
    with progress_bar("Predicting", len(images), shown=progress) as advance:
        outputs = model.observe(_stream(model, images, pixel_scale, advance))
    if not images.unreadable:
        return outputs
    if len(images.unreadable) == len(images):
        raise ValueError(f"No image can be read. {images.unreadable[0]}")
    return outputs[np.delete(np.arange(len(images)), list(images.unreadable))]


def _stream(
    model: "CalibratedModel", images: ImageSet, scale: str | None, advance: Advance | None = None
) -> ImageStream:
    shape = shape_to_read(model.image_shape_, images)
    scale = scale_of_fit(model.value_range, model.pixel_range_, scale) or "0-255"
    scaling = scaling_for(model.image_shape_, scale, shape)

    def stream(rows: np.ndarray, advance: Advance | None = None) -> ImageStream:
        # The copy still reports to the original.
        return ImageStream(replace(images, resize=model.resize), shape, rows, scaling, advance)

    def predict(rows: np.ndarray) -> np.ndarray:
        return Outputs.read(model.predict(stream(rows)), False).top

    if images.labels is not None and images.class_names and not model.multi_label:
        if model.class_names and images.is_order_assumed:
            images.renumber(model.class_names)
        check_class_count(images.class_names, model.calibrator_.n_classes_, "The data")
        settle_class_order(images, predict)
    return stream(np.arange(len(images)), advance)


def _say_notes(images: ImageSet) -> None:
    for note in images.notes:
        say(one_line(note))
