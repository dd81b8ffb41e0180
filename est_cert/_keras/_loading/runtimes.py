"""What the files that run in a runtime of their own have in common."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class Runtime(NamedTuple):
    input_shape: tuple[int | None, ...]  # with the batch axis, which is None if any size will do
    run: Callable[[np.ndarray], dict[str, np.ndarray]]
    byte_scale: tuple[float, int] = (0.0, 0)  # the step and the zero of a quantised uint8 input


def only(items: Iterable[Any], what: str) -> Any:
    if len(items := list(items)) != 1:
        raise ValueError(f"it has {len(items)} {what}, and one is needed")
    return items[0]


def cast(images: np.ndarray, dtype: Any) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        images = np.clip(np.rint(images), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(images, dtype)


def cause_of(error: BaseException) -> str:
    """A library's error, short enough to end a line of ours."""
    return " ".join(str(error).split())[:200].rstrip(".")
