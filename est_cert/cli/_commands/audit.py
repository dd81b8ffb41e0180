"""``est-cert audit``."""

from typing import Any

from est_cert.cli import _flags as flags
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import show_report


def add_to(commands: Any) -> None:
    purpose = "find out whether a model's confidence can be trusted"
    parser = flags.add_command(commands, "audit", run, purpose)
    add = parser.add_argument
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("--data", required=True, help=f"held-out images: {flags.DATA_HELP}")
    add("--new-data", metavar="DATA", help="images from a new source; their labels are optional")
    flags.add_out_folder(parser)
    flags.add_model_flags(parser)
    flags.add_witness_and_multi_label(parser)
    add("--max-images", type=flags.count, metavar="N", help="use at most this many (default 4000)")
    add(
        "--max-minutes",
        type=float,
        metavar="M",
        help="use as many images as fit in about this time",
    )
    tested = parser.add_mutually_exclusive_group().add_argument
    tested("--corruptions", nargs="+", metavar="NAME", help="test on these (default: five)")
    tested(
        "--clean-only",
        dest="corruptions",
        action="store_const",
        const=(),
        help="skip the corruptions, which is about 20 times faster",
    )
    add("--severities", nargs="+", type=int, metavar="S", help="from 1 to 5 (default 1 3 5)")
    add(
        "--max-errors",
        nargs="+",
        type=flags.fraction,
        metavar="RATE",
        help="seek abstention thresholds for these error rates (default 0.01 0.05 0.1 0.2)",
    )
    flags.add_seed(parser)


def run(out: str, **options: Any) -> int:
    start_keras()
    from est_cert import studies

    return show_report(studies.audit(out=out, **options), out)
