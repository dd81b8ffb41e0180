"""The commands that a report suggests, spelt so that they run as pasted."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

# What the running command got with --import. Only the command line sets it.
IMPORTS: ContextVar[Sequence[str]] = ContextVar("imports", default=())


def command(name: str, *paths: object, **flags: Any) -> str:
    """One line for this system's shell.

    >>> command("export", "m.estcert", with_confidence=True, adapt_to=None, out="-m.keras")
    'est-cert export m.estcert --with-confidence --out=-m.keras'
    """
    imports = [word for module in IMPORTS.get() for word in ("--import", module)]
    words = ["est-cert", name, *map(str, paths), *imports, *as_words(flags)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """A flag that is None or False is left out."""
    words = []
    for key, value in flags.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif isinstance(value, list | tuple):
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return words
