"""A model with a layer of its own, on a folder of photos that have to be resized."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import est_cert
from est_cert.cli import main
from est_cert.metrics import summarize

CODE = """
import keras

class Roughness(keras.Layer):
    def call(self, x):
        return keras.ops.mean(keras.ops.abs(x - 128), axis=(1, 2))

def halved(x):
    return x / 2

def softmax(x):
    raise AssertionError("a helper of the user's replaced Keras's activation")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, grain in (("fine", 20), ("rough", 22)):
        (root / "photos" / name).mkdir(parents=True)
        for row in range(20):
            pixels = rng.normal(128, grain, (40, 60, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / "photos" / name / f"{name}{row:02}.jpg")
    (root / "own_code.py").write_text(CODE)
    code = runpy.run_path(str(root / "own_code.py"), run_name="own_code")
    data = keras.utils.image_dataset_from_directory(
        root / "photos", image_size=(8, 8), batch_size=40, shuffle=False, verbose=False
    )
    x, y = next(data.as_numpy_iterator())
    steps = [
        keras.layers.Rescaling(1),
        code["Roughness"](),
        keras.layers.Activation(code["halved"]),
    ]
    network = keras.Sequential([keras.Input((8, 8, 3)), *steps, keras.layers.Dense(2, "softmax")])
    network.set_weights([np.tile([0, 2], (3, 1)), np.array([0, -3 * np.abs(x - 128).mean()])])
    network.save(root / "m.keras")
    yield root, est_cert.CalibratedModel(network).fit(x, y), x, y
    sys.modules.pop("own_code", None)


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run_command(line, status=0, module="own_code.py"):
        assert main([*line.split(), *(["--import", module] if module else [])]) == status
        return capsys.readouterr()

    monkeypatch.chdir(folder[0])
    if not Path("m.estcert").exists():
        assert "bilinear" in run_command("calibrate m.keras --data photos --out m.estcert").out
    return run_command


def column(name):
    with Path("p.csv").open(encoding="utf-8") as stream:
        return [row[name] for row in csv.DictReader(stream)]


def test_every_command_agrees_with_keras_own_loader(run, folder):
    _, model, x, y = folder
    figures = json.loads(run("evaluate m.estcert --data photos --json", module="own_code").out)
    assert figures.pop("positive") == 1 and "sensitivity" in figures.pop("binary")
    assert figures == pytest.approx(summarize(y, model.predict(x)), abs=1e-3)
    assert "40 resized to 8x8 (bilinear" in run("predict m.estcert photos --out p.csv").err
    confidence = np.array(column("confidence"), float)
    np.testing.assert_allclose(confidence, model.predict_confidence(x), atol=1e-3)
    again = json.loads(run("evaluate p.csv --labels photos --json", module=None).out)
    assert again["accuracy"] == figures["accuracy"]


def test_the_saved_resizing_is_used(run, folder):
    model = est_cert.CalibratedModel(folder[1].model, resize="antialiased").fit(*folder[2:])
    with keras.saving.custom_object_scope(
        {"Roughness": type(model.model.layers[1]), "halved": model.model.layers[2].activation}
    ):
        model.save("smooth.estcert")
    assert "(antialiased" in run("predict smooth.estcert photos --out p.csv").err
    assert set(column("class")) == {"0"}  # smoothing has taken the roughness away


def test_a_flat_folder_with_labels_and_a_broken_file(run, folder):
    Path("flat").mkdir()
    files = sorted(Path("photos").glob("*/*"))
    for file in files:
        shutil.copy(file, "flat")
    Path("l.csv").write_text("".join(f"{file.name},{file.parent.name}\n" for file in files))
    figures = json.loads(run("evaluate m.estcert --data flat --labels l.csv --json").out)
    assert figures["accuracy"] == folder[1].evaluate(*folder[2:])["accuracy"]
    Path("flat/a_text.png").write_text("no image")
    Path("flat/g_cut.jpg").write_bytes(files[0].read_bytes()[:800])
    errors = run("predict m.estcert flat --out p.csv", status=1).err
    assert all(words in errors for words in ("a_text.png", "g_cut.jpg", "2 image(s) can't be read"))
    assert column("file") == [file.name for file in files]
    confidence = np.array(column("confidence"), float)
    np.testing.assert_allclose(confidence, folder[1].predict_confidence(folder[2]), atol=1e-3)


def test_a_missing_or_failed_import_takes_one_line(run):
    assert "defines it with --import." in run("predict m.estcert photos --out x", 2, None).err
    Path("broken_code.py").write_text("1 / 0")
    for module, words in (("broken_code.py", "ZeroDivisionError"), ("absent.py", "not exist")):
        (line,) = run("predict m.estcert photos --out x", 2, module).err.splitlines()
        assert words in line
