"""``est-cert evaluate``, which imports Keras only to run a model."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from est_cert._base.events import Pair, checked, events
from est_cert._base.files import to_json
from est_cert.cli._commands._shared import IMAGE_FLAGS, refuse, say_notes
from est_cert.data import read_predictions
from est_cert.metrics import bootstrap_interval, ece_noise_floor, expected_calibration_error
from est_cert.report import Table

_N_RESAMPLES = 200


def run(
    file: str, data: str | None = None, n_bins: int = 15, as_json: bool = False, **reading: Any
) -> None:
    def ece(*rows: Any) -> float:
        return expected_calibration_error(*rows, n_bins=n_bins)

    if data is None:
        figures, (happened, confidence) = _of_predictions(file, **reading)
    else:
        figures, (happened, confidence) = _of_calibrated(file, data, **reading)
    is_multi_label = confidence.ndim == 2
    pairs = zip(happened.T, confidence.T) if is_multi_label else [(happened, confidence)]
    figures["ece"] = fmean(ece(*pair) for pair in pairs)
    if as_json:
        print(to_json(figures))
        return
    print(Table("", f"{len(happened):,} predictions", ["metric", "value"], list(figures.items())))
    if is_multi_label:
        print(f"\nEach is a mean over the {confidence.shape[1]} labels.")
        return
    low, high = bootstrap_interval(ece, happened, confidence, n_resamples=_N_RESAMPLES)
    print(
        f"\nECE uses {n_bins} uniform bins. Its 95% interval is {low:.4f} to {high:.4f}, and a "
        f"perfectly calibrated model would score {ece_noise_floor(confidence, n_bins=n_bins):.4f}."
    )


def _of_predictions(file: str, **reading: Any) -> tuple[dict[str, float], Pair]:
    if Path(file).suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{file} is not calibrated yet. Judge it with est-cert audit.")
    if Path(file).suffix.lower() == ".estcert":
        raise ValueError(f"Give {file} something new to be scored on, with --data.")
    for_models = {*IMAGE_FLAGS, "adapt", "reclassify"}
    refuse(reading.keys() & for_models, "applies only to a calibrated model, with --data")
    found = read_predictions(file, **reading)
    say_notes(found.notes)
    if found.y_true.ndim == 2:
        return found.summarize(), (found.y_true == 1, found.y_proba)
    return found.summarize(), events(*checked(found.y_true, found.y_proba))


def _of_calibrated(file: str, data: str, **reading: Any) -> tuple[dict[str, float], Pair]:
    from est_cert.cli._commands._saved import open_batch  # scikit-learn is slow to load

    if Path(file).suffix.lower() in (".csv", ".tsv", ".txt", ".npy", ".npz"):
        raise ValueError("--data goes with a calibrated model. For predictions, use --labels.")
    batch = open_batch(file, data, labelled=True, **reading)
    calibrator, outputs, labels = batch.calibrator, batch.outputs, np.asarray(batch.labels)
    figures = calibrator.evaluate(outputs, labels)
    top, confidence = calibrator.predict(outputs), calibrator.predict_confidence(outputs)
    if outputs.is_sigmoid or outputs.multi_label:  # as `figures` is, on the probability of a 1
        return figures, (labels == 1, np.where(top, confidence, 1 - confidence))
    return figures, (top == labels, confidence)
