"""The list of commands, and a parser whose errors take one line."""

import argparse
from typing import Any, NoReturn

from est_cert._base.progress import one_line
from est_cert._base.version import VERSION
from est_cert.cli._commands import (
    audit,
    calibrate,
    demo,
    evaluate,
    export,
    monitor,
    predict,
    study,
    train,
)

_COMMANDS = (demo, audit, calibrate, predict, monitor, export, evaluate, train, study)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Without abbreviations, a flag that is added later can't break a command.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def flags(self) -> dict[tuple[str, object], str]:
        """Each flag, by its Python argument and the value that it sets."""
        named = [action for action in self._actions if action.option_strings]
        return {(action.dest, action.const): action.option_strings[0] for action in named}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"est-cert: error: {one_line(message)}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="est-cert",
        description="Trustworthy confidence for Keras image classifiers, also under shift.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_to(commands)
    return parser
