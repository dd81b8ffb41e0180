"""Handing the images' weights to a calibrator, or saying that it can't use them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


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
