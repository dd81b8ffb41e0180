"""``est-cert evaluate``, which imports Keras only to run a model."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from est_cert.cli import _flags as flags
from est_cert.cli._output import say_notes

if TYPE_CHECKING:
    from est_cert._base.events import Pair

_N_RESAMPLES = 200


def add_to(commands: Any) -> None:
    purpose = "score a file of predictions from any framework, or a calibrated model"
    parser = flags.add_command(commands, "evaluate", run, purpose)
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help=f"{flags.SCORES_HELP}, or with the predicted class and its confidence; or, with "
        f"--data, {flags.FILE_HELP}",
    )
    add("--data", help=f"new labelled images for a calibrated model: {flags.DATA_HELP}")
    add("--adapt", action="store_true", help="first adapt to DATA, without its labels")
    flags.add_reclassify(parser, "it implies --adapt")
    add("--bins", dest="n_bins", type=flags.count, metavar="N", help="for ECE (default 15)")
    add("--json", dest="as_json", action="store_true", help="print the metrics as JSON")
    flags.add_logits(parser)
    flags.add_class_flags(parser)
    flags.add_saved_model_flags(parser)
    flags.add_column_flags(parser)


def run(
    file: str, data: str | None = None, n_bins: int = 15, as_json: bool = False, **reading: Any
) -> None:
    from est_cert._base.files import to_json
    from est_cert.metrics import bootstrap_interval, ece_noise_floor, expected_calibration_error
    from est_cert.report import Table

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


def _of_predictions(file: str, **reading: Any) -> tuple[dict[str, float], "Pair"]:
    from est_cert._base.events import checked, events
    from est_cert.data import read_predictions

    if Path(file).suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{file} is not calibrated yet. Judge it with est-cert audit.")
    if Path(file).suffix.lower() == ".estcert":
        raise ValueError(f"Give {file} something new to be scored on, with --data.")
    for_models = {*flags.IMAGE_FLAGS, "adapt", "reclassify"}
    flags.refuse(reading.keys() & for_models, "applies only to a calibrated model, with --data")
    found = read_predictions(file, **reading)
    say_notes(found.notes)
    if found.y_true.ndim == 2:
        return found.summarize(), (found.y_true == 1, found.y_proba)
    return found.summarize(), events(*checked(found.y_true, found.y_proba))


def _of_calibrated(
    file: str, data: str, adapt: bool = False, reclassify: bool = False, **reading: Any
) -> tuple[dict[str, float], "Pair"]:
    import numpy as np

    from est_cert.cli._inputs import open_batch

    if Path(file).suffix.lower() in (".csv", ".tsv", ".txt", ".npy", ".npz"):
        raise ValueError("--data goes with a calibrated model. For predictions, use --labels.")
    batch = open_batch(file, data, adapt or reclassify, reclassify, labelled=True, **reading)
    calibrator, outputs, labels = batch.calibrator, batch.outputs, np.asarray(batch.labels)
    figures = calibrator.evaluate(outputs, labels)
    top, confidence = calibrator.predict(outputs), calibrator.predict_confidence(outputs)
    if outputs.is_sigmoid or outputs.multi_label:  # as `figures` is, on the probability of a 1
        return figures, (labels == 1, np.where(top, confidence, 1 - confidence))
    return figures, (top == labels, confidence)
