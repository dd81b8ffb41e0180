"""Feeding image files to a calibrated model."""

from dataclasses import replace
from typing import Any

import numpy as np

from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert._base.progress import progress_bar
from est_cert.data import ImageSet
from est_cert.model._calibrated import CalibratedModel
from est_cert.model._user._image_stream import ImageStream
from est_cert.model._user._pixel_scales import preprocessing_for, shape_to_read

_SCALES: dict[Any, str] = {(0, 255): "0-255", (0, 1): "0-1", (-1, 1): "signed"}


def observe_files(
    model: CalibratedModel,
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
    >>> from est_cert.data import load_splits, open_images
    >>> from est_cert.networks import mlp
    >>> from est_cert.training import train
    >>> data = load_splits("digits")
    >>> model = CalibratedModel(train(mlp((8, 8, 1), 10), *data.train)).fit(*data.calibration)
    >>> model.predict(observe_files(model, open_images(data.test))).shape
    (449, 10)
    """
    images = replace(images, resize=model.resize)  # the copy still reports to the original
    shape = shape_to_read(model.image_shape_, images)
    scaling = preprocessing_for(model.image_shape_, _scale_for(model, pixel_scale), shape)
    with progress_bar("Predicting", len(images), shown=progress) as advance:

        def prepare(pixels: np.ndarray) -> np.ndarray:
            advance(len(pixels))
            return pixels if scaling is None else scaling.predict_on_batch(pixels)

        outputs = model.observe(ImageStream(images, shape, np.arange(len(images)), prepare))
    if not images.unreadable:
        return outputs
    if len(images.unreadable) == len(images):
        raise ValueError(f"No image can be read. {images.unreadable[0]}")
    return outputs[np.delete(np.arange(len(images)), list(images.unreadable))]


def _scale_for(model: CalibratedModel, given: str | None) -> str:
    stated = _SCALES.get(model.value_range)
    if stated and given not in (None, stated):
        raise ValueError(
            f"The file already holds its pixel scaling, and takes the scale {stated}. "
            f"Leave {option('pixel_scale')} out."
        )
    if scale := stated or given:
        return scale
    darkest, brightest = model.pixel_range_
    if model.value_range is None and darkest >= 0 and 16 < brightest <= 255:
        return "0-255"
    raise ValueError(
        f"The model was fitted on pixels from {darkest:.4g} to {brightest:.4g}, so image files "
        f"need scaling first. Say how, with {option('pixel_scale')}."
    )
