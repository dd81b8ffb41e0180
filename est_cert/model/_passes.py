"""A calibrated model's passes over images: what each takes, reads beside the scores, and keeps."""

import os
import warnings
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from est_cert._base.class_names import check_class_count, class_indices, names_in
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import BYTE_RANGE, pixel_statistics
from est_cert._base.progress import one_line, progress_bar, say
from est_cert._base.scored import CLEAN, Needs, Scored
from est_cert._keras._running.chunks import (
    Images,
    checked_weights,
    in_model_order,
    stated_class_names,
)
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.pixel_scales import scale_of_fit, scaling_for, shape_to_read
from est_cert.data import ImageSet, open_images
from est_cert.model._fit_parts import FeatureSample, plan_shifts
from est_cert.model._user._evidence import check_new_scale, settle_class_order
from est_cert.model._user._job import UserJob

if TYPE_CHECKING:
    from est_cert.model._answers import Answers
    from est_cert.model._calibrated import CalibratedModel


def for_fit(model: "CalibratedModel", x: Images, y: Any) -> tuple[Images, Any]:
    """Images and numbered labels. The model takes on their class names, and a folder's scaling."""
    if not isinstance(x, str | os.PathLike):
        model.class_names = names = model.class_names or stated_class_names(x) or names_in(y)
        return in_model_order(x, names), class_indices(y, names)
    job = UserJob.open(model, x, labels=y)
    job.check_pixels(rows := np.random.default_rng(model.seed).permutation(len(job.images)))
    for note in job.images.notes:
        say(one_line(note))
    model.class_names, stream = job.class_names, job.stream(rows)
    if model.value_range is None:
        model.value_range, model.preprocess = BYTE_RANGE, job.scorer.preprocess
        model._use(model.model, model.multi_label)
    else:
        stream.prepare = scaling_for(None, job.pixel_scale, job.shape)
    return stream, None


def for_use(
    model: "Answers", x: Images, y: Any = None, *, labelled: bool = False
) -> tuple[Images, Any]:
    """As `for_fit`, for a fitted model. A folder's images come in the order of their paths."""
    names = model.class_names
    if not isinstance(x, str | os.PathLike):
        if labelled and not names:
            check_class_count(stated_class_names(x), model.calibrator_.n_classes_, "The data set")
        return in_model_order(x, names) if labelled else x, class_indices(y, names)
    images = open_images(
        x, labelled=labelled, class_names=names, labels=y, multi_label=model.multi_label
    )
    stream = _stream(model, images, None)
    for note in images.notes:
        say(one_line(note))
    return stream, None


def score_for_fit(
    model: "CalibratedModel",
    x: Images,
    y: Any,
    weights: Any,
    needs: Needs,
    sample: FeatureSample,
    progress: bool,
) -> Scored:
    score = partial(
        model._scorer.score, x, y, verify=True, value_range=model.value_range, seed=[model.seed]
    )
    shifts = plan_shifts(needs, model.corruption, model.severities, score)
    statistics = partial(pixel_statistics, value_range=model.value_range or BYTE_RANGE)
    with progress_bar("Calibrating", _total(x, len(shifts) + 1), shown=progress) as advance:
        return score(
            shifts,
            sample_weight=weights,
            statistics=statistics if needs.pixel_statistics else None,
            features=[] if model.multi_label else [CLEAN],
            digest=sample,
            advance=advance,
        )


def score_new(
    model: "Answers",
    x: Images,
    y: Any = None,
    *,
    weights: Any = None,
    labelled: bool = False,
    as_batch: bool = False,
    foreignness: bool = False,
    progress: bool = False,
) -> Scored:
    """A batch that is judged as a whole needs no statistics of each image."""
    calibrator = model._fitted()
    x, y = for_use(model, x, y, labelled=labelled)
    if isinstance(x, Outputs):
        return Scored(x, y, weights=None if weights is None else checked_weights(weights, len(x)))
    reads_pixels = calibrator.needs.pixel_statistics and not as_batch
    keeps_features = calibrator.reads_features or (calibrator.adapts and foreignness)
    detector = model.foreign_detector_ if foreignness else None

    def digest(outputs: Outputs) -> Outputs:
        """Features can be a thousand times the size of the scores, so they go once used."""
        if detector is not None:
            outputs = replace(outputs, foreignness=detector.foreignness(outputs))
        return outputs if keeps_features else replace(outputs, features=())

    with progress_bar("Predicting", _total(x), shown=progress) as advance:
        scored = model._scorer.score(
            x,
            y,
            labelled=labelled,
            sample_weight=weights,
            statistics=partial(_comparable_statistics, model) if reads_pixels else None,
            features=[CLEAN] if keeps_features or detector else [],
            digest=digest,
            advance=advance,
        )
    check_new_scale(x, scored, model.pixel_range_, model.value_range)
    if as_batch and scored.weights is not None and np.ptp(scored.weights):
        warnings.warn("The data set has weights, but here all images count alike.", stacklevel=4)
    return scored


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
    stream = _stream(model, images, pixel_scale)
    outputs = score_new(model, stream, foreignness=True, progress=progress).clean
    if not images.unreadable:
        return outputs
    if len(images.unreadable) == len(images):
        raise ValueError(f"No image can be read. {images.unreadable[0]}")
    return outputs[np.delete(np.arange(len(images)), list(images.unreadable))]


def _stream(model: "Answers", images: ImageSet, scale: str | None) -> ImageStream:
    images.resize, shape = model.resize, shape_to_read(model.image_shape_, images)
    scale = scale_of_fit(model.value_range, model.pixel_range_, scale) or "0-255"
    scaling = scaling_for(model.image_shape_, scale, shape)
    stream = partial(ImageStream, images, shape, prepare=scaling)
    if images.labels is not None and images.class_names and not model.multi_label:
        if model.class_names and images.is_order_assumed:
            images.renumber(model.class_names)
        check_class_count(images.class_names, model.calibrator_.n_classes_, "The data")
        settle_class_order(images, lambda rows: score_new(model, stream(rows)).clean.top)
    return stream(np.arange(len(images)))


def _total(x: Images, n_versions: int = 1) -> int | None:
    return x.shape[0] * n_versions if hasattr(x, "shape") else None


def _comparable_statistics(model: "Answers", images: np.ndarray) -> np.ndarray:
    statistics = pixel_statistics(images, model.value_range or BYTE_RANGE)
    if (*images.shape[1:], 1)[:3] == (*model.image_shape_, 1)[:3]:  # grey may lack its axis
        return statistics
    warnings.warn(
        f"The images have shape {images.shape[1:]}, and those of the fit had "
        f"{model.image_shape_}. Their pixels can't be compared, so this is plain temperature "
        "scaling. Resize them, or adapt to them.",
        stacklevel=6,
    )
    return np.full_like(statistics, np.nan)
