"""``est-cert study``."""

from typing import Any

from est_cert._base import choices
from est_cert.cli import _flags as flags
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import show_report


def add_to(commands: Any) -> None:
    purpose = (
        "rerun one of the two papers, or the test on natural shifts; a run that was stopped resumes"
    )
    studies = commands.add_parser("study", help=purpose).add_subparsers(
        dest="study", required=True, metavar="STUDY"
    )

    purpose = "temperature scaling, ensembles, SWAG and dropout, on three networks"
    parser = flags.add_command(studies, "certainty", run, purpose)
    flags.add_study_flags(parser, choices.CERTAINTY_METHODS)
    add = parser.add_argument
    add("--dataset", choices=choices.TRAINABLE_DATASETS, help="default mnist; digits for quick")
    add("--swag-epochs", type=flags.count, metavar="N", help="the last half is averaged")
    add("--seeds", dest="n_seeds", type=flags.count, metavar="N", help="how many repeats")

    parser = flags.add_command(studies, "shift", run, "recalibration on corrupted images")
    flags.add_study_flags(parser, choices.SHIFT_METHODS)
    add = parser.add_argument
    add("--surrogate", metavar="NAME", help="the corruption to calibrate on")
    add("--corruptions", nargs="+", metavar="NAME", help="the corruptions to test on")
    add("--published", metavar="DIR", help="CIFAR-10-C or ImageNet-C, in place of our corruptions")
    add("--model", help=f"study this model, and train nothing: {flags.MODEL_HELP}")
    add("--data", help=f"its held-out images: {flags.DATA_HELP}")
    flags.add_model_flags(parser)

    purpose = "the field test: from each source of images to seven kinds of batch from the others"
    parser = flags.add_command(studies, "natural", run, purpose)
    add = parser.add_argument
    add("--data", required=True, nargs="+", metavar="FOLDER", help="trees of <domain>/<class>/")
    flags.add_out_folder(parser)
    add("--backbone", help=f"{flags.BACKBONE_HELP} (default MobileNetV3, from KerasHub)")
    flags.add_witness(parser)
    add("--image-size", type=flags.count, nargs=2, metavar=("H", "W"), help="default 160 160")
    add("--max-images", type=flags.count, metavar="N", help="of each domain (default all)")
    for part, size in (("train", "half"), ("calibration", "a quarter"), ("test", "a quarter")):
        add(f"--{part}-size", type=flags.count, metavar="N", help=f"of a source (default {size})")
    add("--clean-only", action="store_true", help="skip the methods that need altered images")
    flags.add_seed(parser)


def run(study: str, out: str, **options: Any) -> int:
    start_keras()
    from est_cert.studies import certainty_study, natural_study, shift_study

    jobs: dict[str, Any] = {
        "certainty": certainty_study,
        "shift": shift_study,
        "natural": natural_study,
    }
    return show_report(jobs[study](out=out, **options), out)
