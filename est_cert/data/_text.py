"""A text file, in whichever encoding an editor or a spreadsheet saved it."""

import charset_normalizer

from est_cert._base.files import PathLike, existing_file

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_utf8(path: PathLike) -> bytes:
    content = existing_file(path).read_bytes()
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best()
    if found is not None and (found.encoding != "utf_8" or found.bom):
        content = str(found).encode()
    if found is None or b"\0" in content:
        raise ValueError(f"{path} holds bytes that are not text. Save it as CSV, in UTF-8.")
    return content.rstrip(b"\x1a")
