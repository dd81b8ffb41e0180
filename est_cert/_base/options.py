"""How a message spells an option: as Python's argument, or as the running command's flag."""

from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType

# (argument, the value that the flag sets, or None) -> flag. Only the command line sets it.
FLAGS: ContextVar[Mapping[tuple[str, object], str]] = ContextVar(
    "flags", default=MappingProxyType({})
)


def option(name: str, value: object = None) -> str:
    """
    >>> option("pixel_scale"), option("from_logits", True)
    ('pixel_scale', 'from_logits=True')
    """
    return FLAGS.get().get((name, value), name if value is None else f"{name}={value!r}")
