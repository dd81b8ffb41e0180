"""The commands that a report suggests, spelt so that they run as pasted."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

# What the running command got with --import. Only the command line sets it.
IMPORTS: ContextVar[Sequence[str]] = ContextVar("imports", default=())


def command(name: str, *paths: object, **flags: Any) -> str:
    """A flag that is None or False is left out.

    >>> command("export", "m.estcert", with_confidence=True, adapt_to=None, out="-m.keras")
    'est-cert export m.estcert --with-confidence --out=-m.keras'
    """
    words = ["est-cert", name, *map(str, paths)]
    for key, value in [*flags.items(), *(("import", module) for module in IMPORTS.get())]:
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif isinstance(value, list | tuple):
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
