"""Running a calibrated model's file on images."""

from typing import TYPE_CHECKING

from est_cert._base.choices import RESIZINGS
from est_cert._base.outputs import Outputs
from est_cert._base.progress import say
from est_cert._base.saving import load
from est_cert.cli._adapting import require_adapting
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import say_notes
from est_cert.data import ImageSet

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel


def load_calibrated(file: str, to_adapt: bool) -> "CalibratedModel":
    start_keras()
    from est_cert.calibration import Calibrator
    from est_cert.model import CalibratedModel

    if isinstance(model := load(file), Calibrator):
        raise ValueError(f"{file} holds a calibrator for scores, and no network.")
    if not isinstance(model, CalibratedModel):
        raise ValueError(f"{file} is not calibrated yet. Run est-cert calibrate on it first.")
    if to_adapt:  # refused before the long work
        require_adapting(model.calibrator_, file)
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


def say_if_unadapted(model: "CalibratedModel", flag: str) -> None:
    if (calibrator := model.calibrator_).adapts and calibrator.needs.pixel_statistics:
        say(f"Without {flag}, {calibrator.key} judges each image alone, which gains less.")
    elif calibrator.needs.features and calibrator.is_shifted_ is None:
        say(f"Without {flag}, {calibrator.key} is temperature scaling, and allows for no shift.")


def resizing_of(model: "CalibratedModel") -> str:
    return f"Its resizing is {model.resize} ({RESIZINGS[model.resize]})."
