"""A text file, in whichever encoding an editor or a spreadsheet saved it."""

import charset_normalizer

from est_cert._base.files import PathLike, existing_file

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: PathLike) -> str:
    content = existing_file(path).read_bytes()
    text = str(charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best() or "\0")
    if "\0" in text:
        raise ValueError(f"{path} holds bytes that are not text. Save it as CSV, in UTF-8.")
    return text.rstrip("\x1a")
