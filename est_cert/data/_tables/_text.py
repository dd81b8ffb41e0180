"""Delimited text as people and spreadsheets save it, and what a column of it holds."""

import csv
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from est_cert._base.class_names import composed, find
from est_cert._base.files import PathLike, as_written, existing_file

_HEADERS = {
    "label": "label labels truelabel truelabels true y ytrue ytest target targets class trueclass "
    "actual actuallabel actualclass groundtruth truth gt tags",
    "predicted": "predlabel predlabels pred preds predicted prediction predictions predictedlabel "
    "predictedclass predclass ypred",
    "confidence": "confidence confidences conf maxprob pmax",
    "correct": "correct iscorrect",
    "file": "file files filename filenames filepath fname path image img imagepath imagename "
    "imageid sampleid id",
    "other": "unnamed0 index idx row no epoch step batch fold seed loss nll entropy weight time "
    "patient site",
}
_ROLES = {name: role for role, names in _HEADERS.items() for name in names.split()}
_ID = re.compile(r"(?i:(?!class|label|categ|p[\W_]|prob|logit|score)).*([\W_](?i:id)|[a-z]I[dD])")
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?\s*%?")
_FILE_NAME = re.compile(r".*\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pg]m|heic|dcm|npy)", re.I)
# The first that fits, unless a byte-order mark names another. A guesser mangles short UTF-8 files.
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]
_SAMPLE_ROWS, _SAMPLE_BYTES, _TITLE_ROWS = 200, 2**16, 10


@lru_cache(maxsize=2**15)
def role_of(header: str) -> str | None:
    plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())
    return _ROLES.get(plain, "other" if _ID.fullmatch(header) else None)


def headers_of(names: Iterable[str], headers: Collection[str]) -> dict[str, str]:
    """The header that each name means, if any: itself, or the only one in another letter case."""
    found = {}
    for name in names:
        alike = [header for header in headers if header.casefold() == name.casefold()]
        if name in alike or len(alike) == 1:
            found[name] = name if name in alike else alike[0]
    return found


def set_apart(
    columns: list["Column"], names: Iterable[str]
) -> tuple[dict[str, "Column"], list["Column"]]:
    """The named columns, and those that may still get a role. The only labels can be both."""
    by_header = {column.name: column for column in columns}
    apart = {name: by_header[header] for name, header in headers_of(names, by_header).items()}
    labels = [column for column in columns if role_of(column.name) == "label"]
    return apart, [one for one in columns if one not in apart.values() or [one] == labels]


def _text(cell: object) -> str:
    is_empty = not isinstance(cell, str) and pd.isna(cell)
    return "" if is_empty else as_written(composed(cell).strip().strip("\ufeff\u200b"))


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # "#3" for the third, where there is no header
    cells: np.ndarray
    lines: pd.Index | None = None  # None for an array

    def __str__(self) -> str:
        return self.name

    @property
    def has_header(self) -> bool:
        return not re.fullmatch(r"#\d+", self.name)

    def take(self, rows: np.ndarray | slice) -> "Column":
        return Column(self.name, self.cells[rows], None if self.lines is None else self.lines[rows])

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def require(self, is_good: np.ndarray, expected: str) -> None:
        if not is_good.all():
            cell = _text(self.cells[row := int(is_good.argmin())])
            raise ValueError(
                f"column {self.name!r}, {self.place(row)}: expected {expected}, but found "
                f"{repr(cell) if cell else 'an empty cell'}."
            )

    @cached_property
    def classes(self) -> tuple[np.ndarray, list[str]]:
        """For each row a place in the list of distinct texts, and that list."""
        codes, distinct = pd.factorize(self.cells, use_na_sentinel=False, size_hint=_SAMPLE_ROWS)
        return codes.astype(np.int32), [_text(cell) for cell in distinct]

    def among(self, names: Sequence[str]) -> np.ndarray:
        """Each row's place among these classes, or -1."""
        return find(self.classes[1], names)[self.classes[0]]

    def texts(self) -> list[str]:
        return np.array(self.classes[1], object)[self.classes[0]].tolist()

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN for what is none. A comma is a decimal mark, and 95% or 95 under a % is 0.95."""
        values, is_percent = self.cells, np.array("%" in self.name)
        if values.dtype.kind not in "iuf":
            text = pd.Series(self.texts()).str.replace("\N{MINUS SIGN}", "-").str.replace(",", ".")
            is_percent = is_percent | text.str.endswith("%").to_numpy()
            values = pd.to_numeric(text.str.rstrip("% \xa0\u202f"), "coerce").to_numpy(float)
        if not is_percent.any():
            return values
        return np.where(is_percent, (values / 100).round(15), values)

    def checked_numbers(self) -> np.ndarray:
        self.require(np.isfinite(self.numbers), "a number")
        return self.numbers

    @cached_property
    def sample(self) -> "Column":
        return self.take(slice(_SAMPLE_ROWS))

    @cached_property
    def is_numeric(self) -> bool:
        """A few bad cells don't make it text: they are reported if it is read."""
        return self.cells.dtype.kind in "iuf" or np.isfinite(self.sample.numbers).mean() > 0.5

    @cached_property
    def has_fractions(self) -> bool:
        parts = (self.sample, self)  # the first rows nearly always tell
        return self.is_numeric and any((np.floor(c.numbers) < c.numbers).any() for c in parts)

    @property
    def counts_rows(self) -> bool:
        first = self.sample.numbers
        return len(first) > 2 and first[0] in (0, 1) and bool((np.diff(first) == 1).all())

    @property
    def names_files(self) -> bool:
        return not self.is_numeric and bool(_FILE_NAME.fullmatch(_text(self.cells[0])))


def handed_over(columns: dict[str, Column], rows: np.ndarray) -> dict[str, np.ndarray]:
    """The text of the marked rows, in columns such as a patient's. No cell may be empty."""
    for name, column in columns.items():
        if len(column.cells) != len(rows):
            raise ValueError(f"{name!r} has {len(column.cells):,} values for {len(rows):,} rows.")
    taken = {name: column.take(rows) for name, column in columns.items()}
    for column in taken.values():
        column.require(np.array(column.texts()) != "", "a value")
    return {name: np.array(column.texts()) for name, column in taken.items()}


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from error


def read_text(path: PathLike) -> str:
    if not (content := existing_file(path).read_bytes()):
        raise ValueError(f"{path} is empty.")
    text = UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:  # pandas would cut a cell there, in silence
        raise ValueError(f"{path} holds bytes that are not text. Save it as text, in UTF-8.")
    return text.rstrip("\x1a")  # DOS ends a file so


def _is_plain(path: PathLike) -> bool:
    """Whether `read_text` would change nothing, and no line but the first has a space to skip."""
    with existing_file(path).open("rb") as stream:
        first = stream.readline()
        rest = iter(partial(stream.read, _SAMPLE_BYTES), b"")
        return bool(first) and all(
            block.isascii() and not any(byte in block for byte in b"\0\x1a ")
            for block in chain([first.replace(b" ", b"")], rest)
        )


def read_table(
    path: PathLike, notes: list[str], *, all_text: bool = False, as_text: Sequence[str] = ()
) -> list[Column]:
    """The columns that have content. The first rows give the layout, and pandas parses."""
    is_plain = _is_plain(path)
    with Path(path).open("rb") if is_plain else io.BytesIO(read_text(path).encode()) as stream:
        frame, header = _parsed(stream, Path(path) if is_plain else None, notes, all_text, as_text)
    lines, columns = frame.index, [cells.to_numpy() for _, cells in frame.items()]
    is_filled = np.array([pd.notna(cells) for cells in columns])
    if header and (beyond := is_filled[len(header) :].any(axis=0)).any():
        raise ValueError(
            f"line {lines[beyond.argmax()]} has more cells than the header's {len(header)}. "
            "If commas are decimal marks, separate with semicolons."
        )
    if not (has_content := is_filled.any(axis=0)).all():
        lines, columns = lines[has_content], [cells[has_content] for cells in columns]
    return [
        Column((header and header[i]) or f"#{i + 1}", columns[i], lines)
        for i in np.flatnonzero(is_filled.any(axis=1))
    ]


def _parsed(
    stream: IO[bytes], file: Path | None, notes: list[str], all_text: bool, as_text: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The cells by their lines, and the header. ``file`` is the stream's, if it `_is_plain`."""
    head = (stream.read(_SAMPLE_BYTES) + b"".join(islice(stream, 4))).splitlines(keepends=True)
    delimiter, width, rows = _split([line.decode() for line in head[:_SAMPLE_ROWS]])
    first_line, header = _find_header(rows, width)
    if first_line > min(rows):
        notes.append(f"Skipped the title above line {first_line}.")
    if (first_line := first_line + bool(header)) > max(rows):
        raise ValueError("it has a header, but no rows.")
    # pandas is much faster on a path than on a stream, and can be trusted to skip one plain line.
    n_skipped = int(file is not None and first_line == 2 and head[0].endswith(b"\n"))
    stream.seek(sum(map(len, head[: first_line - 1])))
    has_commas = delimiter != "," and any(re.fullmatch(r"-?\d*,\d+", c) for c in rows[max(rows)])
    # The file 007 is not the file 7. Given even an empty dict, pandas 2 takes much more memory.
    asked = headers_of(as_text, header).values()
    texts = [i for i, name in enumerate(header) if role_of(name) == "file" or name in asked]
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                file.absolute() if file and n_skipped else stream,
                skiprows=n_skipped,
                compression=None,
                sep=r"\s+" if delimiter == " " else delimiter,
                decimal="," if has_commas else ".",
                names=range(max(map(len, rows.values()))),
                dtype=object if all_text else dict.fromkeys(texts, object) or None,
                keep_default_na=False,  # "None" and "NA" can be classes
                na_values=[""],
                skip_blank_lines=False,  # so that the rows keep their line numbers
                skipinitialspace=not n_skipped,  # it costs a third
            )
    except pd.errors.ParserError as error:
        unseen = first_line - 1 - n_skipped
        cause = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + unseen), str(error))
        kind = MemoryError if "out of memory" in cause else ValueError
        raise kind(cause.split("error: ")[-1].strip() + ".") from error
    frame.index += first_line
    return frame, header


def _split(lines: list[str]) -> tuple[str, int, dict[int, list[str]]]:
    """The delimiter that gives the most rows one width, that width, and the rows by their lines."""
    tried, text = [], "\t" + "".join(lines)  # a single column has none, and takes the tab
    # Commas lose a tie to the delimiters that go with decimal commas.
    for delimiter in filter(text.__contains__, "\t;,| "):
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # a cell past the module's limit: this is not the delimiter
            rows = dict((reader.line_num, row) for row in reader if "".join(row).strip())  # noqa: C402
            widths = Counter(len(row) for row in reversed(rows.values())).most_common(1)
            tried += [(count * (width > 1), (delimiter, width, rows)) for width, count in widths]
    if not tried:
        raise ValueError("it holds no table.")
    delimiter, width, rows = max(tried, key=lambda entry: entry[0])[1]
    return delimiter, width, {line: [*map(str.strip, row)] for line, row in rows.items()}


def _find_header(rows: dict[int, list[str]], width: int) -> tuple[int, list[str]]:
    """The table's first line, and its cells if they are a header."""
    candidates: list[tuple[int, list[str]]] = []
    for line in islice(rows, _TITLE_ROWS):
        row = rows[line] = [*map(_text, rows[line])]
        cells = row[row[0] == "#" and len(row) > width :]  # np.savetxt starts a header so
        filled = [cell for cell in cells if cell]
        values = [c for c in filled if _NUMBER.fullmatch(c) or _FILE_NAME.fullmatch(c)]
        roles = {role_of(cell) for cell in filled if cell.casefold() != "true"}
        is_title = len(filled) < min(2, width) and bool(cells[0])
        if roles & {"label", "correct"} and not is_title and all(map(str.isdecimal, values)):
            return line, cells
        # pandas numbers the columns of a bare array. Two such cells could also be data.
        is_numbered = filled == [str(i) for i in range(len(filled))] and (
            len(filled) > 2 or not any(row[-1].isdecimal() for n, row in rows.items() if n > line)
        )
        if len(values) == len(filled) or not (is_title or len(cells) < width):
            header = cells if not values or is_numbered or not cells[0] else []
            candidates.insert(0 if header and "file" in roles else line, (line, header))
    return candidates[0] if candidates else next(iter(rows.items()))
