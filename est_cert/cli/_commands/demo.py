"""``est-cert demo``."""

from typing import Any

from est_cert.cli import _flags as flags
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import show_report


def add_to(commands: Any) -> None:
    parser = flags.add_command(commands, "demo", run, "see the whole idea in under a minute")
    parser.add_argument("--out", default="runs/demo", metavar="DIR", help="default %(default)s")
    flags.add_seed(parser)


def run(out: str, **options: Any) -> int:
    start_keras()
    from est_cert import studies

    return show_report(studies.demo(out, **options), out)
