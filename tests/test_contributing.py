"""CONTRIBUTING.md's two walks, followed to the letter in a copy of the project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import digits, trained_cnn

ROOT = Path(__file__).parents[1]
CALIBRATOR, HOME, FORMULA, ENTRY = re.findall(
    r"```py\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"), re.DOTALL
)
USE = """
import numpy as np, pytest, est_cert
from est_cert.cli import main

data = "model.keras --data data.npz"
assert main(f"calibrate {data} --calibration shrinkage --out m.estcert".split()) == 0
assert main(f"audit {data} --clean-only --out audit".split()) == 0
loaded, (x, y) = est_cert.load("m.estcert"), np.load("data.npz").values()
direct = est_cert.CalibratedModel(loaded.model, method="shrinkage").fit(x, y)
np.testing.assert_allclose(loaded.predict_confidence(x), direct.predict_confidence(x), atol=1e-5)
tests = ["tests/calibration/test_contract.py", "tests/corruptions/test_corrupt.py"]
raise SystemExit(pytest.main(["-v", "-k", "shrinkage or gamma", *tests]))
"""


@pytest.fixture
def project(tmp_path):
    for folder in ("est_cert", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("setup.cfg", "conftest.py"):
        shutil.copy(ROOT / file, tmp_path)
    return tmp_path


def insert(path, text, after):
    before = path.read_text(encoding="utf-8")
    assert after in before
    path.write_text(before.replace(after, after + text, 1), encoding="utf-8")


@pytest.mark.thorough
def test_one_file_and_one_line_add_a_calibrator_and_two_edits_a_corruption(project):
    package = project / "est_cert"
    (package / "calibration/_shrinkage.py").write_text(CALIBRATOR)
    insert(package / "calibration/_registry.py", HOME, after="_HOMES = (\n")
    with (package / "corruptions/_scene.py").open("a") as scene:
        scene.write(f"\n\n{FORMULA}")
    insert(package / "corruptions/_catalogue.py", ENTRY, after='"weather_and_light": (\n')
    trained_cnn().save(project / "model.keras")
    np.savez(project / "data.npz", x=digits().test.x, y=digits().test.y)

    done = subprocess.run(
        [sys.executable, "-c", USE],
        cwd=project,
        env=os.environ | {"PYTHONPATH": str(project)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_a_file_keeps_all_of_it[shrinkage] PASSED" in done.stdout
    assert "[gamma] PASSED" in done.stdout
    assert (
        "shrinkage" in json.loads((project / "audit/results.json").read_text())["figures"]["clean"]
    )
    assert ">shrinkage<" in (project / "audit/report.html").read_text(encoding="utf-8")
