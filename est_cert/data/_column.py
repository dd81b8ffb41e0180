"""One column of a user's table, as numbers or as classes, and what its header says that it is."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from est_cert._base.csv_files import as_written
from est_cert.data._class_names import composed

_HEADERS = {
    "label": "label labels truelabel truelabels true y ytrue ytest target targets class trueclass "
    "actual actuallabel actualclass groundtruth truth gt",
    "predicted": "predlabel predlabels pred preds predicted prediction predictions predictedlabel "
    "predictedclass predclass ypred",
    "confidence": "confidence confidences conf maxprob pmax",
    "correct": "correct iscorrect",
    "file": "file files filename filenames filepath fname path image img imagepath imagename "
    "imageid sampleid id",
    "other": "unnamed0 index idx row no epoch step batch fold seed",
    "measure": "loss nll entropy weight time",
}
_ROLES = {name: role for role, names in _HEADERS.items() for name in names.split()}
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?\s*%?")
_BOOLEANS = {"true": "1", "false": "0"}
SAMPLE_ROWS = 200


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def role_of(name: str) -> str | None:
    return _ROLES.get(plain_name(name))


def stripped(cell: object) -> str:
    return str(cell).strip().strip("\ufeff\u200b")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) is not None


def is_true_or_false(cell: object) -> bool:
    return stripped(cell).casefold() in _BOOLEANS


def canonical_label(cell: object) -> str:
    """A form in which equal classes are equal: 3, 3.0 and 03 are one."""
    text = as_written(stripped(cell))
    if whole := re.fullmatch(r"\+?(\d{1,18})([.,]0*)?|(\d[.,]\d+[eE]\+\d\d)", text):
        return str(int(whole[1])) if whole[1] else f"{float(text.replace(',', '.')):.15g}"
    return _BOOLEANS.get(text.casefold()) or composed(text)


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # "#3" for the third, where there is no header
    cells: np.ndarray
    lines: pd.Index | None = None  # None for an array

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def error(self, row: int, problem: str) -> ValueError:
        return ValueError(f"column {self.name!r}, {self.place(row)}: {problem}")

    @cached_property
    def _sample(self) -> list[str]:
        return [stripped(cell) for cell in self.cells[:SAMPLE_ROWS] if not pd.isna(cell)]

    @cached_property
    def is_numeric(self) -> bool:
        """A few bad cells don't make it text: `numbers` reports them."""
        if self.cells.dtype.kind in "iuf":
            return True
        return 2 * sum(map(is_number, self._sample)) > len(self._sample)

    @cached_property
    def has_fractions(self) -> bool:
        if self.cells.dtype.kind == "f":  # the first rows nearly always tell
            return any((v > np.floor(v)).any() for v in (self.cells[:SAMPLE_ROWS], self.cells))
        whole = (canonical_label(cell).lstrip("-").isdecimal() for cell in self._sample)
        return self.is_numeric and any(is_number(c) and not w for c, w in zip(self._sample, whole))

    @property
    def names_rows(self) -> bool:
        """Whether it counts the rows, or holds a file name for each."""
        counts = [[str(first + row) for row in range(len(self._sample))] for first in (0, 1)]
        if len(self.cells) > 2 and list(map(canonical_label, self._sample)) in counts:
            return True
        return all(re.search(r"\.[A-Za-z]{3,4}$", cell) for cell in self._sample)

    def texts(self) -> list[str]:
        return ["" if pd.isna(cell) else as_written(stripped(cell)) for cell in self.cells]

    def numbers(self) -> np.ndarray:
        """With a decimal point or a decimal comma. 95% is 0.95, as is 95 under a header with %."""
        values, is_percent = self.cells, "%" in self.name
        if values.dtype.kind not in "iuf":
            text = pd.Series(self.texts()).str.replace("\N{MINUS SIGN}", "-")
            point, comma = (text.str.contains(mark, regex=False).to_numpy() for mark in ".,")
            if point.any() and comma.any():
                raise self.error(max(point.argmax(), comma.argmax()), "it mixes decimal marks.")
            is_percent |= text.str.endswith("%").to_numpy()
            bare = text.str.rstrip("% \xa0\u202f").str.replace(",", ".")
            values = pd.to_numeric(bare, errors="coerce").to_numpy(float)
        if not (is_finite := np.isfinite(values)).all():
            cell = self.cells[row := int(is_finite.argmin())]
            found = "an empty cell" if pd.isna(cell) else repr(str(cell))
            raise self.error(row, f"expected a number, but found {found}.")
        return values if is_percent is False else values / np.where(is_percent, 100, 1)

    @cached_property
    def first_numbers(self) -> np.ndarray:
        """NaN if a cell is bad, which is reported only if this column is to be read."""
        try:
            return replace(self, cells=self.cells[:SAMPLE_ROWS]).numbers()
        except ValueError:
            return np.array(np.nan)

    @cached_property
    def classes(self) -> tuple[np.ndarray, list[str]]:
        """For each row a place in the list of distinct labels, and that list."""
        codes, distinct = pd.factorize(self.cells, size_hint=SAMPLE_ROWS)  # not one for each row
        if codes.min() < 0:
            raise self.error(int(codes.argmin()), "the cell is empty.")
        return codes.astype(np.int32), [canonical_label(cell) for cell in distinct]

    def indices(self, index_of: dict[str, int], expected: str) -> np.ndarray:
        codes, labels = self.classes
        for code, label in enumerate(labels):
            if label not in index_of:
                raise self.error(int((codes == code).argmax()), f"{label!r} is not {expected}.")
        return np.array([index_of[label] for label in labels], np.int32)[codes]
