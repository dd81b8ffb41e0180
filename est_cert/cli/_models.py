"""The commands that write or use a calibrated model's file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.csv_files import write_csv
from est_cert._base.files import writable_file
from est_cert._base.outputs import Outputs
from est_cert._base.progress import one_line, say
from est_cert.calibration import CALIBRATORS
from est_cert.data import ImageSet, open_images
from est_cert.model import CalibratedModel, UserJob, load, observe_files


def calibrate(
    model: str,
    data: str,
    out: str,
    calibration: str = "temperature",
    corruption: Sequence[str] | None = None,
    class_mix: str | None = None,
    from_logits: bool = False,
    seed: int = 0,
    **reading: Any,
) -> None:
    _check_output(out, model, data)
    method = CALIBRATORS[calibration]()
    if class_mix is not None:
        if "class_mix" not in method.get_params():
            raise ValueError("--class-mix applies only to --calibration shift_aware.")
        method.set_params(class_mix=class_mix)
    job = UserJob.open(model, data, from_logits=from_logits, **reading)
    rows = np.random.default_rng(seed).permutation(len(job.images))
    job.check_pixels(rows)
    _say_notes(job.images)
    calibrated = CalibratedModel(
        job.model,
        method=method,
        from_logits=from_logits,
        value_range=(0, 255),
        preprocess=job.scorer.preprocess,
        corruption=corruption,
        class_names=job.class_names,
        seed=seed,
    )
    calibrated.fit(job.stream(rows), progress=True).save(out)
    temperature = getattr(calibrated.calibrator_, "temperature_", None)
    print(
        f"Fitted {calibration} on {len(rows):,} images"
        + (f" (temperature {temperature:.3f})" if temperature else "")
        + f", and wrote {out}. It takes raw pixels, from 0 to 255."
    )


def predict(
    file: str,
    images: str,
    out: str,
    adapt: bool = False,
    abstain_below: float | None = None,
    pixel_scale: str | None = None,
) -> None:
    _check_output(out, file, images)
    model = _load_calibrated(file, adapt)
    found, outputs = _observe(model, images, pixel_scale)
    model = model.adapted_to(outputs) if adapt else model
    _say_if_unadapted(model, "--adapt")
    confidence, classes = model.predict_confidence(outputs), outputs.top.tolist()
    columns: dict[str, list[Any]] = {
        "file": found.names,
        "class": [model.class_names[k] for k in classes] if model.class_names else classes,
        "confidence": confidence.tolist(),
    }
    if abstain_below is not None:
        columns["abstain"] = (confidence < abstain_below).astype(int).tolist()
    write_csv(out, list(columns), zip(*columns.values()))
    print(f"Wrote {len(found):,} predictions to {out}.")
    if abstain_below is not None:
        print(f"Abstained on {sum(columns['abstain']):,} of them.")
    if adapt:
        print(f"Estimated accuracy: {model.estimate_accuracy(outputs)}")


def export(
    file: str,
    format: str,
    out: str,
    with_confidence: bool = False,
    adapt_to: str | None = None,
    pixel_scale: str | None = None,
) -> None:
    _check_output(out, file, is_folder=format == "saved_model")
    model = _load_calibrated(file, adapt_to is not None)
    if adapt_to is not None:
        model = model.adapted_to(_observe(model, adapt_to, pixel_scale)[1])
    elif pixel_scale is not None:
        raise ValueError("--pixel-scale applies only to the images of --adapt-to.")
    _say_if_unadapted(model, "--adapt-to IMAGES")
    model.export(out, format, with_confidence)
    outputs = "probabilities, and then the confidence" if with_confidence else "probabilities"
    low, high = model.value_range or model.pixel_range_
    print(
        f"Wrote {out}. It takes float32 images of shape {model.image_shape_}, on the scale of "
        f"those it was fitted on ({low:g} to {high:g}), and gives {outputs}."
    )


def _check_output(out: str, *inputs: str, is_folder: bool = False) -> None:
    if Path(out).resolve() in [Path(name).resolve() for name in inputs]:
        raise ValueError(f"{out} is also an input, and would be overwritten. Choose another --out.")
    if not is_folder:
        writable_file(out)


def _load_calibrated(file: str, to_adapt: bool) -> CalibratedModel:
    if not isinstance(model := load(file), CalibratedModel):
        raise ValueError(f"{file} is not calibrated yet. Run est-cert calibrate on it first.")
    if to_adapt and not model.calibrator_.adapts:  # refused before the long work
        raise ValueError(
            f"{file} holds {type(model.calibrator_).__name__}, which can't adapt to a batch. "
            "Calibrate with --calibration shift_aware."
        )
    return model


def _observe(
    model: CalibratedModel, path: str, pixel_scale: str | None
) -> tuple[ImageSet, Outputs]:
    images = open_images(path, labelled=False)
    outputs = observe_files(model, images, pixel_scale=pixel_scale, progress=True)
    _say_notes(images)
    return images, outputs


def _say_if_unadapted(model: CalibratedModel, flag: str) -> None:
    if (calibrator := model.calibrator_).adapts and calibrator.needs.pixel_statistics:
        say(f"Without {flag}, {calibrator.key} judges each image alone, which gains less.")


def _say_notes(images: ImageSet) -> None:
    for note in images.notes:
        say(one_line(note))
