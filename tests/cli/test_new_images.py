"""From a new source of images to an answer: audit, predict with a few labels, export."""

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


def test_the_export_deploys_the_confidence_that_predict_wrote(run, home):
    run("predict m.estcert foggy.npz --adapt --out p.csv")
    export = "export m.estcert --format keras --with-confidence --out d.keras"
    run(f"{export} --adapt-to foggy.npz")
    deployed = keras.saving.load_model(home / "d.keras")(np.load(home / "foggy.npz")["x"])[1]
    written = [float(row["confidence"]) for row in rows_of(home / "p.csv")]
    np.testing.assert_allclose(deployed, written, atol=2e-3)
    assert "goes with --adapt-to" in run(f"{export} --reclassify", 2)
    with pytest.warns(UserWarning, match="only for images like those of the fit"):
        est_cert.load(home / "m.estcert").to_keras()


def test_reclassifying_agrees_in_three_commands_and_keeps_the_users_labels(run, home):
    own, mended = (
        json.loads(run(f"evaluate m.estcert --data family/foggy --json {flag}"))["accuracy"]
        for flag in ("--adapt", "--reclassify")
    )
    run("predict m.estcert family/foggy --reclassify --out p.csv")
    rows = rows_of(home / "p.csv")
    assert np.mean([row["file"][0] == row["class"] for row in rows]) == pytest.approx(mended)
    assert mended > own
    x = np.stack([Image.open(home / "family/foggy" / row["file"]) for row in rows])[..., None]
    run("export m.estcert --adapt-to family/foggy --reclassify --format keras --out d.keras")
    deployed = np.argmax(keras.saving.load_model(home / "d.keras")(x), axis=1)
    assert [NAMES[k] for k in deployed] == [row["class"] for row in rows]

    given = {row["file"]: row["file"][0] for row in rows[1::12]} | {rows[0]["file"]: "j"}
    (home / "l.csv").write_text("\n".join(map(",".join, [("file", "label"), *given.items()])))
    run("predict m.estcert family/foggy --reclassify --labels l.csv --coverage 0.8 --out p.csv")
    rows = rows_of(home / "p.csv")
    assert {row["file"]: row["class"] for row in rows}.items() >= given.items()
    assert all(row["class"] in row["set"] for row in rows)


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
    assert len(est_cert.load(home / "a.estcert").conformal_sets_.labelled_[0]) == 49
