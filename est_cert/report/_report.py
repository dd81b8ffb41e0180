"""A job's results, and how they are written. Every string is plain text, escaped where written."""

import base64
import io
import math
import platform
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from est_cert._base.files import (
    PathLike,
    atomic_path,
    to_json,
    writable_folder,
    write_csv,
    write_text,
)
from est_cert._base.version import VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDE_PIXELS = 800
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
RESULTS_VERSION = 1
_LIBRARIES = ("keras", "tensorflow", "jax", "numpy", "scipy", "scikit-learn")


@dataclass(frozen=True)
class Number:
    """A cell that a page shows in a format of its own, and a CSV file holds in full.

    Parameters
    ----------
    value : float or None
        None and NaN are shown as a dash.
    style : str, default=".4f"
        As for Python's ``format``.
    interval : (low, high) or None, default=None
        Shown in brackets. A CSV file gets two more columns.
    spread : float or None, default=None
        Shown after "±". A CSV file gets one more column.

    Examples
    --------
    >>> print(Number(0.8471, ".1%"), Number(0.05, ".2f", interval=(0.04, 0.07)), sep="; ")
    84.7%; 0.05 (0.04 to 0.07)
    """

    value: float | None
    style: str = ".4f"
    interval: Sequence[float] | None = None
    spread: float | None = None

    def __str__(self) -> str:
        if _is_missing(self.value):
            return "-"
        shown = format(self.value, self.style)
        if self.spread is not None:
            shown += f" ± {self.spread:{self.style}}"
        if self.interval is not None:
            shown += f" ({self.interval[0]:{self.style}} to {self.interval[1]:{self.style}})"
        return shown


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, Real) and math.isnan(value))


def _format_cell(value: Any) -> str:
    if _is_missing(value):
        return "-"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    return f"{float(value):.4f}" if isinstance(value, Real) else str(value)


def _printable(value: Any) -> str:
    return _CONTROL_CHARACTERS.sub("?", _format_cell(value))


def _csv_fields(cell: Any) -> dict[str, Any]:
    """By what each adds to its column's title."""
    if not isinstance(cell, Number):
        return {"": cell}
    fields = {"": cell.value} | ({} if cell.spread is None else {" spread": cell.spread})
    return fields | dict(zip((" low", " high"), () if cell.interval is None else cell.interval))


@dataclass(frozen=True)
class Table:
    """A table, written to the page and as a CSV file. ``str`` gives aligned text.

    Parameters
    ----------
    name : str
        Its file's name, without the ending.
    caption : str
        Plain text, shown with it.
    header : sequence of str
        The columns' titles.
    rows : sequence of sequences
        Floats are shown with four decimals, and None and NaN as a dash. For another format,
        give a `Number`.
    n_label_columns : int, default=1
        How many of the first columns are labels. These are aligned left.
    max_rows : int or None, default=None
        How many of the first rows are shown. The CSV file has all.

    Examples
    --------
    >>> print(Table("ece", "Errors", ["Method", "ECE"], [["none", 0.05]]))
    Errors
    Method     ECE
    none    0.0500
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    n_label_columns: int = 1
    max_rows: int | None = None

    def __str__(self) -> str:
        from rich.cells import cell_len  # a Chinese letter is two cells wide

        rows = (self.header, *self.rows[: self.max_rows])
        columns = []
        for index, cells in enumerate(zip(*([_printable(cell) for cell in row] for row in rows))):
            width, is_label = max(map(cell_len, cells)), index < self.n_label_columns
            gaps = [(cell, " " * (width - cell_len(cell))) for cell in cells]
            columns.append([cell + gap if is_label else gap + cell for cell, gap in gaps])
        return "\n".join([self.caption, *("  ".join(line).rstrip() for line in zip(*columns))])

    def _write(self, folder: Path) -> None:
        """With one plain number in each cell that shows any."""
        columns = []
        for index, title in enumerate(self.header):
            cells = [_csv_fields(row[index]) for row in self.rows]
            for part in dict.fromkeys(["", *(part for cell in cells for part in cell)]):
                values = [None if _is_missing(cell.get(part)) else cell[part] for cell in cells]
                columns.append([f"{title}{part}", *values])
        header, *rows = zip(*columns)
        write_csv(folder / "tables" / f"{self.name}.csv", header, rows)


@dataclass(frozen=True)
class Picture:
    """A picture, embedded in the page and written as a PNG file.

    Parameters
    ----------
    name : str
        Its file's name, without the ending.
    caption : str
        Plain text, shown with it.
    png : bytes
        The file's content.

    Examples
    --------
    >>> Picture.draw("line", "A line", (3, 2), lambda f: f.subplots().plot([0, 1])).is_wide
    False
    """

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
        """Paint on a figure that pyplot never sees, so that no backend is involved.

        Parameters
        ----------
        name, caption : str
            As in `Picture`.
        size : (width, height)
            In inches, at 120 dots each.
        paint : callable
            Gets an empty Matplotlib figure to draw on.

        Returns
        -------
        Picture
        """
        from matplotlib.figure import Figure

        figure, png = Figure(figsize=size, layout="constrained"), io.BytesIO()
        paint(figure)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            figure.savefig(png, format="png", dpi=120)
        return cls(name, caption, png.getvalue())


@dataclass(frozen=True)
class Thumbnail:
    """A small image in a gallery.

    Attributes
    ----------
    png : bytes
        A PNG file's content.
    lines : sequence of str
        The text shown with it.
    """

    png: bytes = field(repr=False)
    lines: Sequence[str]


@dataclass(frozen=True)
class Commands:
    """What to run next.

    Attributes
    ----------
    caption : str
        What they achieve.
    lines : sequence of str
    """

    caption: str
    lines: Sequence[str]

    def __str__(self) -> str:
        return "\n  ".join(map(_printable, [self.caption, *self.lines]))


Part = str | Table | Picture | Commands | Sequence[Thumbnail]


@dataclass(frozen=True)
class Section:
    """A titled part of the page.

    Attributes
    ----------
    title : str
        Its heading.
    parts : sequence
        In order: paragraphs (str), `Table`, `Picture`, `Commands` and lists of `Thumbnail`.
    """

    title: str
    parts: Sequence[Part]


@dataclass(frozen=True, repr=False)
class Report:
    """A job's outcome. ``print`` shows its summary, and a notebook shows the whole page.

    Attributes
    ----------
    title : str
        The page's heading.
    summary : sequence
        What opens the page; parts as in `Section`.
    sections : sequence of Section
        The rest of the page.
    results : dict
        As written to results.json.
    folded : bool, default=False
        Whether the summary is a first screen, with a picture beside its sentences, and each
        section stays closed until it is clicked.
    alarming : bool, default=False
        Whether the first sentence is bad news, which gives it a warning's colour.

    Examples
    --------
    >>> report = Report("Trial", ["All is well."], [Section("More", ["Details."])], {"ece": 0.01})
    >>> report.write("trial")
    >>> print(report)
    All is well.
    """

    title: str
    summary: Sequence[str | Table | Picture | Commands]
    sections: Sequence[Section]
    results: dict[str, Any]
    folded: bool = False
    alarming: bool = False

    def __str__(self) -> str:
        texts = [part for part in self.summary if not isinstance(part, Picture)]
        return "\n\n".join(_printable(one) if isinstance(one, str) else str(one) for one in texts)

    def __repr__(self) -> str:
        return f"<Report {self.title!r}>"

    def _repr_html_(self) -> str:
        from markupsafe import escape

        style = "width:100%;height:44rem;border:0"
        return f'<iframe srcdoc="{escape(self.to_html())}" style="{style}"></iframe>'

    def to_html(self) -> str:
        """One page that needs no other file.

        Returns
        -------
        str
        """
        import jinja2

        pages = jinja2.Environment(
            loader=jinja2.PackageLoader("est_cert.report"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        pages.filters.update(cell=_format_cell, base64=lambda png: base64.b64encode(png).decode())
        pages.tests.update(
            table=lambda part: isinstance(part, Table),
            picture=lambda part: isinstance(part, Picture),
            commands=lambda part: isinstance(part, Commands),
        )
        return pages.get_template("report.html").render(report=self, versions=_versions())

    def write(self, folder: PathLike) -> None:
        """Write report.html, results.json, and each table and picture as a file of its own.

        Parameters
        ----------
        folder : path
            Made if it doesn't exist. The CSV files go in its subfolder ``tables``.
        """
        out = writable_folder(folder)
        for part in [*self.summary, *(part for section in self.sections for part in section.parts)]:
            if isinstance(part, Table):
                part._write(out)
            elif isinstance(part, Picture):
                with atomic_path(out / f"{part.name}.png") as draft:
                    draft.write_bytes(part.png)
        write_text(out / "report.html", self.to_html())
        stamped = {"format_version": RESULTS_VERSION, **self.results, "versions": _versions()}
        write_text(out / "results.json", to_json(stamped) + "\n")


def _versions() -> dict[str, str]:
    versions = {"est_cert": VERSION, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if keras := sys.modules.get("keras"):
        versions["backend"] = keras.backend.backend()
    return versions
