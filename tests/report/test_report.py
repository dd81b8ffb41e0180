import csv
import errno
import json
import os

import numpy as np
import pytest

from est_cert._base.files import atomic_path
from est_cert.report import Commands, Number, Report, Section, Table, Thumbnail

NAMES = ["<script>alert(1)</script>", "=1+1", "-2", "a;=b", "{{ 7 * 7 }}", 'naïve, "so"']


def test_users_text_stays_text(tmp_path):
    table = Table("names", NAMES[0], ["name", "value"], [[name, -0.5] for name in NAMES])
    section = Section(NAMES[0], [table, Commands(NAMES[0], NAMES), [Thumbnail(b"", NAMES)]])
    Report(NAMES[0], NAMES, [section], {"figure": np.float32("nan")}).write(tmp_path)

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "{{ 7 * 7 }}" in page
    with (tmp_path / "tables" / "names.csv").open(encoding="utf-8") as stream:
        names, values = zip(*list(csv.reader(stream))[1:])
    assert names == (NAMES[0], "'=1+1", "'-2", "a;'=b", *NAMES[4:])
    assert set(values) == {"-0.5"}
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["format_version"], results["figure"]) == (1, None)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "kept.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as draft:
        draft.write_text("half of the n")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.txt", "old")]


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
def test_a_full_disk_names_the_file(tmp_path, kind):
    with pytest.raises(OSError, match="write .*m.bin: .*No space"), atomic_path(tmp_path / "m.bin"):
        raise kind(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_page_formats_numbers_and_a_csv_does_not(tmp_path):
    rows = [
        ["50%", "1.10", 1234, Number(0.84712, ".1%", interval=(0.8, 0.9))],
        ["-", None, -0.5, Number(float("nan"))],
    ]
    table = Table("t", "", ["class", "share", "n", "accuracy"], rows)
    Report("", [table], [], {}).write(tmp_path)
    assert "84.7% (80.0% to 90.0%)" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "tables" / "t.csv").read_bytes().splitlines() == [
        b"class,share,n,accuracy,accuracy low,accuracy high",
        b"50%,1.10,1234,0.84712,0.8,0.9",
        b"'-,,-0.5,,,",
    ]


def test_the_terminal_gets_aligned_columns_and_no_control_characters():
    table = Table("t", "", ["class", "n"], [["肺炎", 1], ["cat", 22], ["hidden", 3]], max_rows=2)
    said = str(Report("", ["a\x1b[2Jb", table], [], {}))
    assert said.splitlines() == ["a?[2Jb", "", "", "class   n", "肺炎    1", "cat    22"]
