"""Running a calibrated model's file on images."""

from typing import TYPE_CHECKING

from est_cert._base.choices import RESIZINGS
from est_cert._base.outputs import Outputs
from est_cert._base.progress import say
from est_cert._base.saving import load
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import say_notes
from est_cert.data import ImageSet

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel

FEWEST_TO_ADAPT = 10


def load_calibrated(file: str, to_adapt: bool, reclassify: bool = False) -> "CalibratedModel":
    start_keras()
    from est_cert.calibration import Calibrator
    from est_cert.model import CalibratedModel

    if isinstance(model := load(file), Calibrator):
        raise ValueError(f"{file} holds a calibrator for scores, and no network.")
    if not isinstance(model, CalibratedModel):
        raise ValueError(f"{file} is not calibrated yet. Run est-cert calibrate on it first.")
    # Refused before the long work.
    model.calibrator_.require(*["adapts"] * to_adapt, *["reclassifies"] * reclassify)
    return model


def observe(
    model: "CalibratedModel",
    images: ImageSet,
    pixel_scale: str | None = None,
    resize: str | None = None,
) -> Outputs:
    from est_cert.model import observe_files

    if resize not in (None, model.resize):
        say(f"The model was calibrated with --resize {model.resize}, so its confidence may be off.")
    model.resize = resize or model.resize
    outputs = observe_files(model, images, pixel_scale=pixel_scale, progress=True)
    say_notes(images.notes)
    return outputs


def can_adapt_to(outputs: Outputs) -> bool:
    """A handful of images can't show a shift, and would pass for clean ones."""
    if len(outputs) < FEWEST_TO_ADAPT:
        say(
            f"est-cert: warning: Adapting needs at least {FEWEST_TO_ADAPT} images, but got "
            f"{len(outputs)}. So nothing is adapted, and each image is judged alone."
        )
    return len(outputs) >= FEWEST_TO_ADAPT


def resizing_of(model: "CalibratedModel") -> str:
    return f"Its resizing is {model.resize} ({RESIZINGS[model.resize]})."
