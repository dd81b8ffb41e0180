"""What a calibrator asks of a pass over images, and what that pass gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from est_cert._base.outputs import Outputs

NameOrFunction = str | Callable[..., ArrayLike]
ShiftKey = tuple[str, float]  # a corruption's name, and its severity
Shifts = Mapping[ShiftKey, NameOrFunction]
CLEAN: ShiftKey = ("clean", 0)


@dataclass(frozen=True)
class Needs:
    """What a calibrator needs beside the scores."""

    corruptions: tuple[str, ...] = ()  # the fit gets a copy of its images under each of these,
    severities: tuple[int, ...] = ()  # at each of these, unless the user chooses others
    pixel_statistics: bool = False
    features: bool = False


@dataclass(frozen=True)
class Scored:
    """One pass over images. Everything lines up row for row."""

    clean: Outputs
    labels: Any  # class indices, or None if the pass read no labels
    shifted: dict[ShiftKey, Outputs] = field(default_factory=dict)
    image_shape: tuple[int, ...] = ()
    pixel_range: tuple[float, float] = (0, 255)
    weights: Any = None  # one for each image, or None if they count alike


def name_of(corruption: NameOrFunction) -> str:
    if isinstance(corruption, str):
        return corruption
    return getattr(corruption, "__name__", type(corruption).__name__)


def shifts_of(corruptions: Sequence[NameOrFunction], severities: Sequence[float]) -> Shifts:
    return {(name_of(entry), level): entry for entry in corruptions for level in severities}
