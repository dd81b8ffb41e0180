"""Handing a calibrator what it takes, or saying that it can't use what was given."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert._keras.scorer import Scorer
from est_cert.calibration import CALIBRATORS, Calibrator, PerLabel


def calibrator_for(method: str | Calibrator, scorer: Scorer) -> Any:
    """A new calibrator that suits the model's outputs."""
    calibrator = CALIBRATORS[method]() if isinstance(method, str) else clone(method)
    if scorer.multi_label and not isinstance(calibrator, PerLabel):
        calibrator = PerLabel(calibrator)
    if calibrator.needs.features and not scorer.has_features:
        raise ValueError(
            f"The method {calibrator.key!r} needs features, but this model's can't be read: that "
            "takes a Sequential or functional Keras model whose head is one weighted layer. Give "
            f"it a {option('witness')}, or choose 'shift_aware'."
        )
    return calibrator.set_params(from_logits=scorer.gives_logits)


def label_options(calibrator: Calibrator, x: Any, y: Any) -> dict[str, Any]:
    """The keyword arguments that give a calibrator some of a batch's labels."""
    if y is None:
        return {}
    if "y" not in inspect.signature(calibrator.estimate_accuracy).parameters:
        raise ValueError(
            f"The method {calibrator.key!r} can't use a new batch's labels; 'feature_aware' can."
        )
    if not (isinstance(x, Outputs | list) or hasattr(x, "shape")):
        raise ValueError(
            "x is a data set, which may reshuffle, so y might not line up with it. If its order is "
            "fixed, pass model.observe(x) in its place."
        )
    return {"y": y}


def weight_options(step: Callable[..., Any], weights: np.ndarray | None) -> dict[str, Any]:
    """The keyword arguments for ``step``, a calibrator's bound method."""
    if weights is None or np.ptp(weights) == 0 < weights[0]:
        return {}
    if "sample_weight" not in inspect.signature(step).parameters:
        key = step.__self__.key  # type: ignore[attr-defined]
        raise ValueError(
            f"The images have weights, but the method {key!r} can't use them in {step.__name__}(). "
            "Leave the weights out, or choose another method."
        )
    return {"sample_weight": weights}
