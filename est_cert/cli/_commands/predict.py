"""``est-cert predict``, on images or on a file of scores."""

from typing import Any

from est_cert._base.progress import say
from est_cert.cli import _flags as flags
from est_cert.cli._output import say_notes

_SOME_UNREADABLE = 1


def add_to(commands: Any) -> None:
    purpose = "write each image's class and calibrated confidence"
    parser = flags.add_command(commands, "predict", run, purpose)
    add = parser.add_argument
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add(
        "source",
        metavar="IMAGES",
        help=f"a folder, one image, or an .npz file; for a calibrator alone, {flags.SCORES_HELP}",
    )
    add("--out", required=True, metavar="CSV", help="the table to write")
    add("--adapt", action="store_true", help="adapt to these images, and estimate their accuracy")
    add(
        "--abstain-below",
        type=flags.fraction,
        metavar="P",
        help="add a column that marks the images with less confidence",
    )
    flags.add_saved_model_flags(parser)
    flags.add_logits(parser)
    flags.add_column_flags(parser, labelled=False)


def run(
    file: str,
    source: str,
    out: str,
    adapt: bool = False,
    abstain_below: float | None = None,
    **reading: Any,
) -> int:
    from est_cert._base.csv_files import write_csv
    from est_cert.cli._adapting import FEWEST_TO_ADAPT
    from est_cert.cli._inputs import open_batch

    flags.check_output(out, file, source)
    batch = open_batch(file, source, adapt, labelled=False, **reading)
    confidence, top = batch.calibrator.predict_confidence(batch.outputs), batch.outputs.top.tolist()
    columns: dict[str, list[Any]] = {
        "file": batch.names,
        "class": [batch.class_names[k] for k in top] if batch.class_names else top,
        "confidence": confidence.tolist(),
    }
    if abstain_below is not None:
        columns["abstain"] = (confidence < abstain_below).astype(int).tolist()
    write_csv(out, list(columns), zip(*columns.values()))
    print(f"Wrote {len(top):,} predictions to {out}.")
    if abstain_below is not None:
        print(f"Abstained on {sum(columns['abstain']):,} of them.")
    if adapt and len(top) >= FEWEST_TO_ADAPT:
        print(f"Estimated accuracy: {batch.calibrator.estimate_accuracy(batch.outputs)}")
    if not batch.unreadable:
        return 0
    say_notes(batch.unreadable)
    say(f"est-cert: error: {len(batch.unreadable):,} image(s) can't be read, and have no row.")
    return _SOME_UNREADABLE
