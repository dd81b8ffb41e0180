"""``est-cert monitor``."""

from typing import Any

from est_cert.cli import _flags as flags
from est_cert.cli._output import show_report

_BREACHED = 1


def add_to(commands: Any) -> None:
    purpose = "say of each batch of images whether it has shifted, and estimate its accuracy"
    parser = flags.add_command(commands, "monitor", run, purpose)
    add = parser.add_argument
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add("batches", nargs="+", metavar="BATCH", help="folders or .npz files, in order; no labels")
    add(
        "--min-accuracy",
        type=flags.fraction,
        metavar="A",
        help="exit with status 1 if any batch's estimate is lower",
    )
    add("--out", metavar="DIR", help="a folder for results.json, and a page with a plot")
    add("--json", dest="as_json", action="store_true", help="print the figures as JSON")
    flags.add_pixel_scale(parser, "Needed only if FILE was fitted in Python on scaled pixels.")
    flags.add_import(parser)


def run(file: str, out: str | None = None, as_json: bool = False, **options: Any) -> int:
    from est_cert._base.files import to_json
    from est_cert.cli._saved_models import load_calibrated

    model = load_calibrated(file, to_adapt=True)
    from est_cert import studies

    report = studies.monitor(model, out=out, **options)
    if as_json:
        print(to_json(report.results["figures"]))
    elif out is None:
        print(report)
    else:
        show_report(report, out)
    return _BREACHED if any(row["breach"] for row in report.results["figures"]) else 0
