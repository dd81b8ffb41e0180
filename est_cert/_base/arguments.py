"""How a message spells an option, and checks of scalar ones, so that errors are worded alike."""

import difflib
import math
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from numbers import Integral, Real
from types import MappingProxyType

# (argument, the value that the flag sets, or None) -> flag. Only the command line sets it.
FLAGS: ContextVar[Mapping[tuple[str, object], str]] = ContextVar(
    "flags", default=MappingProxyType({})
)


def check_count(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)


def check_number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Require a finite ``value`` with low <= value <= high."""
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a number {span}; got {value!r}.")
    return float(value)


def check_fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1; got {value!r}.")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if isinstance(value, str | None) and value in choices:
        return
    close = difflib.get_close_matches(str(value), [str(choice) for choice in choices], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.{hint}")


def refuse_unused(where: str, **options: object) -> None:
    """An option that would be silently ignored is an error."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"The option {name} does not apply {where}.")


def option(name: str, value: object = None) -> str:
    """As Python's argument, or as the running command's flag.

    >>> option("pixel_scale"), option("from_logits", True)
    ('pixel_scale', 'from_logits=True')
    """
    return FLAGS.get().get((name, value), name if value is None else f"{name}={value!r}")
