"""A job's results, and how they are written."""

import base64
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from est_cert._base.files import PathLike, atomic_path, to_json, writable_folder, write_text
from est_cert._base.version import VERSION
from est_cert.report._parts import Picture, Section, Table, format_cell

RESULTS_VERSION = 1
_LIBRARIES = ("keras", "tensorflow", "jax", "numpy", "scipy", "scikit-learn")


@dataclass(frozen=True, repr=False)
class Report:
    """A job's outcome. ``print`` shows its summary, and a notebook shows the whole page.

    Attributes
    ----------
    title : str
        The page's heading.
    summary : sequence of str or Table
        The paragraphs and tables that open the page.
    sections : sequence of Section
        The rest of the page.
    results : dict
        As written to results.json.

    Examples
    --------
    >>> report = Report("Trial", ["All is well."], [Section("More", ["Details."])], {"ece": 0.01})
    >>> report.write("trial")
    >>> print(report)
    All is well.
    """

    title: str
    summary: Sequence[str | Table]
    sections: Sequence[Section]
    results: dict[str, Any]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.summary))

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
        pages.filters.update(cell=format_cell, base64=lambda png: base64.b64encode(png).decode())
        pages.tests.update(
            table=lambda part: isinstance(part, Table),
            picture=lambda part: isinstance(part, Picture),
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
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    if keras := sys.modules.get("keras"):
        versions["backend"] = keras.backend.backend()
    return versions
