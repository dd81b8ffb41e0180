"""``est-cert monitor``."""

from typing import Any

from est_cert.cli import _flags as flags
from est_cert.cli._output import show_report

_BREACHED = 1


def add_to(commands: Any) -> None:
    purpose = "estimate the accuracy on a stream of batches, and say when its source changed"
    parser = flags.add_command(commands, "monitor", run, purpose)
    add = parser.add_argument
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add("batches", nargs="+", metavar="BATCH", help="folders or .npz files, in order; no labels")
    add(
        "--min-accuracy",
        type=flags.fraction,
        metavar="A",
        help="exit with status 1 if a window's estimate, or a batch's whole interval, is lower",
    )
    add("--state", metavar="FILE", help="keeps the history from run to run; made if missing")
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
    return _BREACHED if report.results["alarm"] else 0
