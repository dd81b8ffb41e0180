"""``--adapt``, for a calibrated model and for a calibrator alike."""

from typing import Any, TypeVar

from est_cert._base.outputs import Outputs
from est_cert._base.progress import say
from est_cert.calibration import Calibrator

Adaptable = TypeVar("Adaptable", bound=Any)

FEWEST_TO_ADAPT = 10


def require_adapting(calibrator: Calibrator, file: str) -> None:
    if not calibrator.adapts:
        raise ValueError(
            f"{file} holds {type(calibrator).__name__}, which can't adapt to a batch. "
            "Calibrate a model with --calibration feature_aware."
        )


def adapted(fitted: Adaptable, outputs: Outputs, **labels: Any) -> Adaptable:
    """A handful of images can't show a shift, and would pass for clean ones."""
    if len(outputs) >= FEWEST_TO_ADAPT:
        return fitted.adapted_to(outputs, **labels)
    say(
        f"est-cert: warning: Adapting needs at least {FEWEST_TO_ADAPT} images, but got "
        f"{len(outputs)}. So nothing is adapted, and each image is judged alone."
    )
    return fitted
