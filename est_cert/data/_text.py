"""A text file, in whichever encoding an editor or a spreadsheet saved it."""

from charset_normalizer import from_path

from est_cert._base.files import PathLike, existing_file

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: PathLike) -> str:
    if (found := from_path(existing_file(path), cp_isolation=_ENCODINGS).best()) is None:
        raise ValueError(f"{path} holds bytes that are not text. Save it as CSV, in UTF-8.")
    return str(found)
