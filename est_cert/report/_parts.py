"""The pieces of a report. All their strings are plain text, and are escaped where written."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDE_PIXELS = 800
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def format_cell(value: Any) -> str:
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "-"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    return f"{float(value):.4f}" if isinstance(value, Real) else str(value)


@dataclass(frozen=True)
class Table:
    name: str  # its file's name, without the ending
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    n_label_columns: int = 1

    def __str__(self) -> str:
        lines = [
            [_CONTROL_CHARACTERS.sub("?", format_cell(cell)) for cell in row]
            for row in (self.header, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*lines)]
        body = [
            "  ".join(
                cell.ljust(width) if index < self.n_label_columns else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(line, widths))
            ).rstrip()
            for line in lines
        ]
        return "\n".join([self.caption, *body])


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes = field(repr=False)

    @property
    def is_wide(self) -> bool:
        """Whether it has too many panels to be shrunk to a phone's screen."""
        return int.from_bytes(self.png[16:20]) > _WIDE_PIXELS

    @classmethod
    def draw(
        cls, name: str, caption: str, size: tuple[float, float], paint: Callable[["Figure"], Any]
    ) -> "Picture":
        """Paint on a figure that pyplot never sees, so that no backend is involved."""
        from matplotlib.figure import Figure

        figure, png = Figure(figsize=size, layout="constrained"), io.BytesIO()
        paint(figure)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            figure.savefig(png, format="png", dpi=120)
        return cls(name, caption, png.getvalue())


@dataclass(frozen=True)
class Thumbnail:
    png: bytes = field(repr=False)
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Picture | Sequence[Thumbnail]]
