"""``est-cert calibrate``, for a model with its images, or for a file of scores."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from est_cert.cli import _flags as flags
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import say_notes

if TYPE_CHECKING:
    from est_cert.calibration import Calibrator

_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5", ".estcert", ".onnx", ".tflite")


def add_to(commands: Any) -> None:
    purpose = "fit a calibrator to a model, or to a file of its scores, and save it"
    parser = flags.add_command(commands, "calibrate", run, purpose)
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{flags.MODEL_HELP}; or {flags.SCORES_HELP}")
    add("--data", help=f"a model's held-out images: {flags.DATA_HELP}")
    add("--out", required=True, metavar="FILE", help="such as model.estcert")
    flags.add_calibration(parser)
    add("--corruption", nargs="+", metavar="NAME", help="what a method for shift learns from")
    add(
        "--class-mix",
        choices=("unknown", "stable"),
        help="for shift_aware: stable promises that new batches have the class mix of DATA",
    )
    flags.add_model_flags(parser)
    flags.add_witness_and_multi_label(parser)
    flags.add_seed(parser)
    flags.add_column_flags(parser)


def run(
    model: str, out: str, data: str | None = None, calibration: str = "temperature", **options: Any
) -> None:
    from est_cert.calibration import CALIBRATORS

    flags.check_output(out, model, data, options.get("labels"))
    method = CALIBRATORS[calibration]()
    if "class_mix" in options:
        if calibration != "shift_aware":
            raise ValueError("--class-mix applies only to --calibration shift_aware.")
        method.set_params(class_mix=options.pop("class_mix"))
    if data is not None:
        flags.refuse(options.keys() & flags.COLUMN_FLAGS, "applies only to a file of scores")
        _fit_to_model(method, model, data, out, **options)
    elif Path(model).suffix.lower() in _MODEL_SUFFIXES or Path(model).is_dir():
        raise ValueError("A model is calibrated on held-out images. Give them with --data.")
    else:
        for_models = {*flags.IMAGE_FLAGS, "corruption", "seed", "witness", "multi_label"}
        flags.refuse(options.keys() & for_models, "applies only to a model, with --data")
        _fit_to_scores(method, model, out, **options)


def _fit_to_model(
    method: "Calibrator",
    model: str,
    data: str,
    out: str,
    corruption: Sequence[str] | None = None,
    seed: int = 0,
    **reading: Any,
) -> None:
    start_keras()
    import numpy as np

    from est_cert.cli._saved_models import resizing_of
    from est_cert.model import CalibratedModel, UserJob

    job = UserJob.open(model, data, **reading)
    rows = np.random.default_rng(seed).permutation(len(job.images))
    if job.check_pixels(rows):
        warnings.filterwarnings("ignore", "Accuracy is")  # or the fit would say it again
    say_notes(job.images.notes)
    calibrated = CalibratedModel(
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


def _fit_to_scores(method: "Calibrator", path: str, out: str, **reading: Any) -> None:
    from est_cert.calibration import ConformalSets
    from est_cert.data import read_scores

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


def _summary(calibrator: "Calibrator", unit: str, out: str) -> str:
    from est_cert.calibration import TemperatureScaling

    done = f"Fitted {calibrator.key} on {calibrator.n_rows_:,} {unit}"
    if isinstance(calibrator, TemperatureScaling):
        done += f" (temperature {calibrator.temperature_:.3f})"
    caveat = "" if calibrator.keeps_class else " It may change the predicted class."
    return f"{done}, and wrote {out}.{caveat}"
