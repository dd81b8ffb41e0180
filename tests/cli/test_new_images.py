"""From a new source of images to an answer: audit, predict with a few labels, monitor, study."""

import csv
import json
import shlex

import keras
import numpy as np
import pytest
from PIL import Image

import est_cert
from est_cert.cli import main
from est_cert.corruptions import corrupt
from tests.support import digits, trained_cnn

NAMES = "abcdefghij"


def write_folder(root, x, y):
    for row, (image, label) in enumerate(zip(x, y)):
        (root / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(root / NAMES[label] / f"{row}.png")


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root, (x, y) = tmp_path_factory.mktemp("new"), digits().test
    trained_cnn().save(root / "m.keras")
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten()]).save(root / "pixels.keras")
    write_folder(root / "family" / "old", *digits().calibration)
    write_folder(root / "family" / "foggy", foggy := corrupt(x, "fog", 4, seed=0), y)
    np.savez(root / "same.npz", x=x)
    np.savez(root / "foggy.npz", x=foggy)
    return root


@pytest.fixture
def run(home, monkeypatch, capsys):
    monkeypatch.chdir(home)

    def command(line, status=0):
        found, said = main(shlex.split(line)), capsys.readouterr()
        assert found == status, said.err
        return said.err if status == 2 else said.out

    if not (home / "m.estcert").exists():
        method = "--calibration feature_aware --witness pixels.keras"
        command(f"calibrate m.keras --data family/old {method} --out m.estcert")
    return command


def test_the_audit_answers_with_and_without_labels(run, home):
    said = run("audit m.keras --data family/old --new-data foggy.npz --clean-only --out a")
    assert "have shifted" in said and "--calibration feature_aware" in said
    estimate = json.loads((home / "a/results.json").read_text())["figures"]["new"]["estimate"]
    said = run("audit m.keras --data family/old --new-data family/foggy --clean-only --out a")
    methods = json.loads((home / "a/results.json").read_text())["figures"]["new"]["methods"]
    assert f"is right {methods['none']['accuracy']:.1%}" in said
    assert estimate["low"] < methods["none"]["accuracy"] < estimate["high"]
    assert methods["feature_aware"]["top_label_brier"] < methods["temperature"]["top_label_brier"]


def test_images_are_picked_labelled_and_read_back(run, home):
    run("predict m.estcert family/foggy --adapt --to-label todo.csv --out p.csv")
    assert list(rows_of(home / "p.csv")[0]) == ["file", "class", "confidence"]
    assert "may hold your labels" in run(
        "predict m.estcert family/foggy --to-label todo.csv --out p.csv", 2
    )
    assert "no label is filled in" in run(
        "predict m.estcert family/foggy --labels todo.csv --out p.csv", 2
    )
    picked = [row["file"] for row in rows_of(home / "todo.csv")]
    filled = [f"{file};{file[0].upper()}" for file in picked[:-1]]  # as a spreadsheet may save it
    (home / "todo.csv").write_text("\r\n".join(["file;label", *filled, f"{picked[-1]};"]))
    flags = "--labels todo.csv --coverage 0.9 --foreign --save-adapted a.estcert"
    said = run(f"predict m.estcert family/foggy {flags} --out p.csv")
    rows = rows_of(home / "p.csv")
    assert np.mean([row["file"][0] in row["set"].split("|") for row in rows]) > 0.8
    assert f"{np.mean([int(row['foreign']) for row in rows]):.1%} look foreign" in said
    assert np.mean([float(row["confidence"]) for row in rows]) == pytest.approx(
        np.mean([row["file"][0] == row["class"] for row in rows]), abs=0.08
    )
    assert len(est_cert.load(home / "a.estcert").conformal_sets_.batch_[0]) == 49


def test_the_monitor_finds_the_shifted_batch(run, home):
    same, foggy = json.loads(run("monitor m.estcert same.npz foggy.npz --json"))
    assert (same["shifted"], foggy["shifted"]) == (False, True)
    assert same["foreign"] < 0.1 < foggy["foreign"]
    limit = (same["accuracy"] + foggy["accuracy"]) / 2
    assert "0 fell below" in run(f"monitor m.estcert same.npz --min-accuracy {limit}")
    assert "1 fell below" in run(
        f"monitor m.estcert same.npz foggy.npz --min-accuracy {limit} --out w", 1
    )
    assert [row["Breach"] for row in rows_of(home / "w/tables/batches.csv")] == ["no", "yes"]
    assert "nowhere does not exist" in run("monitor m.estcert same.npz nowhere", 2)


def test_the_study_runs_on_a_tree_of_domains_and_resumes(run, home):
    sizes = "--image-size 8 8 --train-size 200 --calibration-size 150 --test-size 90"
    study = f"study natural --data family --backbone pixels.keras {sizes} --clean-only --out s"
    said = run(study)
    records = json.loads((home / "s/results.json").read_text())["figures"]
    brier = {
        r["method"]: r["top_label_brier"]
        for r in records
        if (r["source"], r["target"]) == ("old", "foggy")
    }
    assert brier["feature_aware_labels"] < brier["feature_aware"] < brier["temperature"]
    kept = {path: path.stat().st_mtime_ns for path in (home / "s/features").iterdir()}
    assert run(study) == said and len(kept) == 2
    assert {path: path.stat().st_mtime_ns for path in (home / "s/features").iterdir()} == kept
    assert "<domain>/<class>/" in run("study natural --data family/old --out s", 2)
