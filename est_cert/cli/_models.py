"""The commands that write or use a calibrated model's file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._files import writable_file
from est_cert._outputs import Outputs
from est_cert._progress import one_line, progress_bar, say
from est_cert.calibration import CALIBRATORS, Calibrator, ShiftAwareCalibration
from est_cert.calibration._base import ShiftCalibrator
from est_cert.data import ImageSet, open_images
from est_cert.methods._chunks import read_chunks
from est_cert.model import CalibratedModel, load
from est_cert.report._parts import write_csv
from est_cert.studies._image_stream import ImageStream
from est_cert.studies._user_model import UserJob, preprocessing_for, shape_to_read

_SCALES: dict[Any, str] = {(0, 255): "0-255", (0, 1): "0-1", (-1, 1): "signed"}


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
        if calibration != "shift_aware":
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
    model = _load_calibrated(file)
    adaptable = _adaptable(model, file) if adapt else None  # refused before the long work
    read = model.scores if adapt else model._softened_scores
    found, scores = _score_files(model, read, images, pixel_scale)
    calibrator = model.calibrator_ if adaptable is None else adaptable.adapted_to(scores)
    _say_if_unadapted(calibrator, "--adapt")
    confidence = calibrator.predict_confidence(scores)
    classes = Outputs.read(scores, calibrator.from_logits).top.tolist()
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
        print(f"Estimated accuracy: {model.calibrator_.estimate_accuracy(scores)}")


def export(
    file: str,
    format: str,
    out: str,
    with_confidence: bool = False,
    adapt_to: str | None = None,
    pixel_scale: str | None = None,
) -> None:
    _check_output(out, file, is_folder=format == "saved_model")
    model = _load_calibrated(file)
    if adapt_to is not None:
        calibrator = _adaptable(model, file)
        _, scores = _score_files(model, model.scores, adapt_to, pixel_scale)
        model.calibrator_ = calibrator.adapted_to(scores)
    elif pixel_scale is not None:
        raise ValueError("--pixel-scale applies only to the images of --adapt-to.")
    _say_if_unadapted(model.calibrator_, "--adapt-to IMAGES")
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


def _load_calibrated(file: str) -> CalibratedModel:
    if not isinstance(model := load(file), CalibratedModel):
        raise ValueError(f"{file} is not calibrated yet. Run est-cert calibrate on it first.")
    return model


def _adaptable(model: CalibratedModel, file: str) -> ShiftCalibrator:
    if not isinstance(model.calibrator_, ShiftCalibrator):
        raise ValueError(
            f"{file} holds {type(model.calibrator_).__name__}, which can't adapt to a batch. "
            "Calibrate with --calibration shift_aware."
        )
    return model.calibrator_


def _score_files(
    model: CalibratedModel,
    read: Callable[[np.ndarray], np.ndarray],
    path: str,
    pixel_scale: str | None,
) -> tuple[ImageSet, np.ndarray]:
    images = open_images(path, labelled=False)
    shape = shape_to_read(model.image_shape_, images)
    prepare = preprocessing_for(model.image_shape_, _scale_for(model, pixel_scale), shape)
    stream, scores = ImageStream(images, shape, np.arange(len(images))), []
    with progress_bar("Predicting", len(images)) as advance:
        for pixels, _ in read_chunks(stream):
            x = pixels if prepare is None else prepare.predict_on_batch(pixels)
            scores.append(read(x))
            advance(len(pixels))
    _say_notes(images)
    return images, np.concatenate(scores)


def _scale_for(model: CalibratedModel, given: str | None) -> str:
    stated = _SCALES.get(model.value_range)
    if stated and given not in (None, stated):
        raise ValueError(
            f"The file already holds its pixel scaling, and takes the scale {stated}. "
            "Leave --pixel-scale out."
        )
    if scale := stated or given:
        return scale
    darkest, brightest = model.pixel_range_
    if model.value_range is None and darkest >= 0 and 16 < brightest <= 255:
        return "0-255"
    raise ValueError(
        f"The model was fitted on pixels from {darkest:.4g} to {brightest:.4g}, so image files "
        "need scaling first. Say how, with --pixel-scale."
    )


def _say_if_unadapted(calibrator: Calibrator, flag: str) -> None:
    if isinstance(calibrator, ShiftAwareCalibration) and calibrator.shift_score_ is None:
        say(f"Without {flag}, shift_aware judges each image alone, which gains less.")


def _say_notes(images: ImageSet) -> None:
    for note in images.notes:
        say(one_line(note))
