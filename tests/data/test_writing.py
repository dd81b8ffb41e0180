"""A failed write names its place and its cause, and leaves the old file."""

import errno
import os
import tempfile

import pytest

from est_cert._base.files import atomic_path, in_one_cell, scratch_folder

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("error", [FULL, RuntimeError(f"HDF5: {FULL}")])
def test_a_full_disk_is_named(tmp_path, error):
    (target := tmp_path / "m.estcert").write_text("old")
    with pytest.raises(OSError, match="m.estcert: the disk is full"), atomic_path(target) as draft:
        draft.write_text("new")
        raise error
    with pytest.raises(OSError, match="TMPDIR") as caught, atomic_path(target), scratch_folder():
        raise error
    assert tempfile.gettempdir() in str(caught.value)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_bar_in_a_name_is_told_from_one_between_names():
    assert [in_one_cell(names) for names in (["a|b"], ["a", "b"], [])] == ['"a|b"', "a|b", ""]
