"""``est-cert calibrate``, for a model with its images, or for a file of scores."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import est_cert
from est_cert.calibration import CALIBRATORS, Calibrator, ConformalSets
from est_cert.cli._commands._saved import resizing_of
from est_cert.cli._commands._shared import (
    COLUMN_FLAGS,
    IMAGE_FLAGS,
    check_output,
    refuse,
    say_notes,
)
from est_cert.cli._main import start_keras
from est_cert.data import read_scores

_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5", ".estcert", ".onnx", ".tflite")


def run(
    model: str, out: str, data: str | None = None, calibration: str = "temperature", **options: Any
) -> None:
    check_output(out, model, data, options.get("labels"))
    method = CALIBRATORS[calibration]()
    if "class_mix" in options:
        if "class_mix" not in method.get_params():
            raise ValueError("--class-mix applies only to --calibration shift_aware.")
        method.set_params(class_mix=options.pop("class_mix"))
    if data is not None:
        refuse(options.keys() & COLUMN_FLAGS, "applies only to a file of scores")
        _fit_to_model(method, model, data, out, **options)
    elif Path(model).suffix.lower() in _MODEL_SUFFIXES or Path(model).is_dir():
        raise ValueError("A model is calibrated on held-out images. Give them with --data.")
    else:
        for_models = {*IMAGE_FLAGS, "corruption", "seed", "witness", "multi_label"}
        refuse(options.keys() & for_models, "applies only to a model, with --data")
        _fit_to_scores(method, model, out, **options)


def _fit_to_model(
    method: Calibrator,
    model: str,
    data: str,
    out: str,
    corruption: Sequence[str] | None = None,
    seed: int = 0,
    **reading: Any,
) -> None:
    start_keras()
    job = est_cert.model.UserJob.open(model, data, **reading)
    rows = np.random.default_rng(seed).permutation(len(job.images))
    if job.check_pixels(rows):
        warnings.filterwarnings("ignore", "Accuracy is")  # or the fit would say it again
    say_notes(job.images.notes)
    calibrated = est_cert.CalibratedModel(
        job.model,
        method=method,
        witness=job.scorer.witnesses or None,
        multi_label=job.scorer.multi_label,
        from_logits=job.from_logits,
        value_range=(0, 255),
        preprocess=job.scorer.preprocess,
        corruption=corruption,
        class_names=job.class_names,
        resize=job.images.resize,
        seed=seed,
    )
    calibrated.fit(job.stream(rows), progress=True).save(out)
    done = _summary(calibrated.calibrator_, "images", out)
    print(f"{done} It takes raw pixels, from 0 to 255. {resizing_of(calibrated)}")


def _fit_to_scores(method: Calibrator, path: str, out: str, **reading: Any) -> None:
    if method.needs.corruptions or method.needs.features:
        lesson = "the network's features" if method.needs.features else "corrupted images"
        raise ValueError(f"{method.key} learns from {lesson}, so it needs a model and --data.")
    scores = read_scores(path, **reading)
    assert scores.labels is not None
    say_notes(scores.notes)
    method.set_params(from_logits=scores.from_logits).fit(scores.values, scores.labels)
    sets = ConformalSets(from_logits=scores.from_logits).fit(scores.values, scores.labels)
    method.class_names_, method.conformal_sets_ = scores.class_names, sets
    method.save(out)
    kind = "logits" if scores.from_logits else "probabilities"
    print(f"{_summary(method, 'rows', out)} It takes {kind}, for {method.n_classes_} classes.")


def _summary(calibrator: Calibrator, unit: str, out: str) -> str:
    found = calibrator.finding and f" ({calibrator.finding})"
    caveat = "" if calibrator.keeps_class else " It may change the predicted class."
    size = f"{calibrator.n_rows_:,} {unit}"
    return f"Fitted {calibrator.key} on {size}{found}, and wrote {out}.{caveat}"
