"""Every name, argument and flag of a release is still there. A release adds its own to the list."""

import inspect
import pkgutil
from pathlib import Path

import pytest

from est_cert.cli import main

LINES = Path(__file__).with_name("released_api.txt").read_text().splitlines()


def test_names_and_arguments():
    for name, *released in (line.split() for line in LINES if line.startswith("est_cert")):
        found = pkgutil.resolve_name(name)
        if not released:
            continue
        now = [one for one in inspect.signature(found).parameters if one != "self"]
        positional = [one for one in released if not one.startswith("*")]
        assert now[: len(positional)] == positional, name
        assert {one.lstrip("*") for one in released} <= set(now), name


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("est-cert")])
def test_flags_and_their_choices(line, capsys):
    command, flags = line.split(":")
    with pytest.raises(SystemExit, match="0"):
        main([*command.split()[1:], "--help"])
    shown = capsys.readouterr().out.translate(str.maketrans("{}[],()", " " * 7)).split()
    assert set(flags.replace("=", " ").replace(",", " ").split()) <= set(shown)
