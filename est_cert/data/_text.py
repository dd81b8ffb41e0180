"""A text file, in whichever encoding an editor or a spreadsheet saved it."""

from bs4 import UnicodeDammit

from est_cert._base.files import PathLike, existing_file

# The first that fits, unless a byte-order mark names another. A guesser mangles short UTF-8 files.
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]


def read_text(path: PathLike) -> str:
    if not (content := existing_file(path).read_bytes()):
        raise ValueError(f"{path} is empty.")
    return UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""
