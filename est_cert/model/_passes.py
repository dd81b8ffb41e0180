"""A calibrated model's passes over images: what each reads beside the scores, and what it keeps."""

import warnings
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert._base.pixels import BYTE_RANGE, pixel_statistics
from est_cert._base.progress import progress_bar
from est_cert._base.scored import CLEAN, Needs, Scored, Shifts
from est_cert._keras._running.chunks import Images, checked_weights
from est_cert.model._companions import FeatureSample
from est_cert.model._fit_checks import check_new_scale
from est_cert.model._user._model_inputs import for_use

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel


def score_for_fit(
    model: "CalibratedModel",
    x: Images,
    y: Any,
    shifts: Shifts,
    *,
    weights: Any = None,
    needs: Needs = Needs(),  # noqa: B008 - frozen
    sample: FeatureSample | None = None,
    progress: bool = False,
) -> Scored:
    statistics = partial(pixel_statistics, value_range=model.value_range or BYTE_RANGE)
    with progress_bar("Calibrating", _total(x, len(shifts) + 1), shown=progress) as advance:
        return model._scorer.score(
            x,
            y,
            shifts,
            sample_weight=weights,
            verify=True,
            statistics=statistics if needs.pixel_statistics else None,
            features=[CLEAN] if sample and not model.multi_label else [],
            digest=sample or (lambda outputs: outputs),
            value_range=model.value_range,
            seed=[model.seed],
            advance=advance,
        )


def score_new(
    model: "CalibratedModel",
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


def _total(x: Images, n_versions: int = 1) -> int | None:
    return x.shape[0] * n_versions if hasattr(x, "shape") else None


def _comparable_statistics(model: "CalibratedModel", images: np.ndarray) -> np.ndarray:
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
