"""The packages' borders. import-linter checks their order; see setup.cfg."""

import ast
import pkgutil
from pathlib import Path

import pytest

import est_cert
from tests.support import modules_loaded_by

ROOT = Path(est_cert.__file__).parent
SHARED = ("_base", "_keras")
ARRAYS = ("metrics", "calibration", "corruptions", "data", "plots")


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from est_cert.cli import main; main(['--help'])", {"sklearn", "numpy"}),
        ("import est_cert.metrics", {"sklearn"}),
        (f"import {', '.join(f'est_cert.{name}' for name in ARRAYS)}", set()),
    ],
)
def test_light_parts_import_nothing_heavy(code, unwanted):
    assert not modules_loaded_by(code) & {"keras", "tensorflow", *unwanted}


def test_packages_import_only_each_others_public_names():
    crossings = [
        (path, node.module, alias.name)
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("est_cert.")
        if node.module.split(".")[1] not in (path.relative_to(ROOT).parts[0], *SHARED)
        for alias in node.names
    ]
    assert len(crossings) > 50
    for path, module, name in crossings:
        assert module.count(".") == 1 and name in pkgutil.resolve_name(module).__all__, (path, name)


def test_a_package_file_only_lists_names():
    for path in ROOT.glob("*/**/__init__.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body[1:]:
            assert isinstance(node, ast.ImportFrom) or node.targets[0].id == "__all__", path


def test_every_public_package_is_an_attribute():
    for path in ROOT.glob("[a-z]*/__init__.py"):
        assert est_cert.__getattr__(path.parent.name).__all__
