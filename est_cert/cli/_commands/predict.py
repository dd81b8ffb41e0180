"""``est-cert predict``, on images or on a file of scores."""

from functools import partial
from pathlib import Path
from typing import Any

from est_cert._base.progress import say
from est_cert.cli import _flags as flags
from est_cert.cli._output import say_notes

_SOME_UNREADABLE = 1
_N_TO_LABEL = 50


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
    flags.add_reclassify(parser, "it implies --adapt")
    add(
        "--abstain-below",
        type=flags.fraction,
        metavar="P",
        help="add a column that marks the images with less confidence",
    )
    add(
        "--coverage",
        type=flags.fraction,
        metavar="P",
        help="add a column with a set of classes that holds the true one with this chance",
    )
    add("--foreign", action="store_true", help="add a column that marks images of no known class")
    add = parser.add_argument_group("with a few labels, for feature_aware").add_argument
    add("--to-label", metavar="CSV", help="pick images at random, for you to fill in their classes")
    add("--n-to-label", type=flags.count, metavar="N", help="how many to pick (default 50)")
    add("--labels", metavar="CSV", help="that file, filled in; it implies --adapt")
    add("--save-adapted", metavar="FILE", help="keep the adapted model, to export or to use again")
    flags.add_saved_model_flags(parser)
    flags.add_logits(parser)
    flags.add_column_flags(parser, labelled=False)


def run(
    file: str,
    source: str,
    out: str,
    adapt: bool = False,
    reclassify: bool = False,
    abstain_below: float | None = None,
    coverage: float | None = None,
    foreign: bool = False,
    to_label: str | None = None,
    n_to_label: int | None = None,
    save_adapted: str | None = None,
    **reading: Any,
) -> int:
    from est_cert._base.files import write_csv
    from est_cert.cli import _prediction_table as table
    from est_cert.cli._inputs import open_batch
    from est_cert.cli._saved_models import FEWEST_TO_ADAPT

    adapt = adapt or reclassify or "labels" in reading or save_adapted is not None
    written = [path for path in (out, to_label, save_adapted) if path]
    for index, path in enumerate(written):
        flags.check_output(path, file, source, reading.get("labels"), *written[:index])
    if to_label is None:
        flags.refuse(["n_to_label"] * (n_to_label is not None), "goes with --to-label")
    elif Path(to_label).exists():
        raise FileExistsError(f"{to_label} exists, and may hold your labels. Choose another name.")
    check = partial(table.check_columns, coverage=coverage, foreign=foreign)
    batch = open_batch(file, source, adapt, reclassify, labelled=False, check=check, **reading)
    columns, remarks = table.columns_of(batch, abstain_below, coverage, foreign)
    write_csv(out, [name for name, _ in columns], zip(*(cells for _, cells in columns)))
    print(f"Wrote {len(batch.names):,} predictions to {out}.", *remarks, sep="\n")
    judge = batch.model or batch.calibrator
    if adapt and len(batch.names) >= FEWEST_TO_ADAPT:
        print(f"Estimated accuracy: {judge.estimate_accuracy(batch.outputs, y=batch.labels)}")
    if save_adapted is not None:
        judge.save(save_adapted)
    elif batch.model and adapt and batch.calibrator.is_shifted_:
        say(f"{file} itself is not adapted. To deploy this confidence, export with --adapt-to.")
    if to_label is not None:
        picked = table.to_label(batch.names, n_to_label or _N_TO_LABEL)
        write_csv(to_label, ["file", "label"], [(name, None) for name in picked])
        print(
            f"Fill in the classes of the {len(picked):,} images in {to_label}, from the top and "
            f"without skipping hard ones. Then run this again with --labels {to_label}."
        )
    if not batch.unreadable:
        return 0
    say_notes(batch.unreadable)
    say(f"est-cert: error: {len(batch.unreadable):,} image(s) can't be read, and have no row.")
    return _SOME_UNREADABLE
