"""From a model and a folder of images to a deployed file."""

import csv
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import est_cert
from est_cert._keras._running.pixel_scales import preprocessing_for
from est_cert.cli import main
from tests.support import digits, trained_cnn

NAMES = ["0 <b>", "1 $x$", "2 é", *"3456", "=7", "a8", "b9"]  # in alphabetical order
X, Y = digits().test


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for row, (image, label) in enumerate(zip(X, Y)):
        (path := folder / "images" / NAMES[label] / f"{row}.PNG").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image[..., 0]).convert("RGB").save(path)
    np.savez(folder / "data.npz", x=X, y=Y)
    trained_cnn().save(folder / "model.keras")
    keras.Sequential([keras.Input((8, 8, 1)), *trained_cnn().layers[1:]]).save(folder / "unit.h5")
    return folder


@pytest.fixture
def run(files, monkeypatch, capsys):
    monkeypatch.chdir(files)

    def run_command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run_command


def columns_of(path):
    with Path(path).open(encoding="utf-8") as stream:
        return {name: cells for name, *cells in zip(*csv.reader(stream))}


@pytest.mark.usefixtures("few_simulated_batches")
def test_audit(run):
    output = run("audit model.keras --data images --corruptions rotation frost --out audit")
    assert "will take about" in output.err
    assert "Recommended" in output.out
    results = json.loads(Path("audit/results.json").read_text())
    fitted, tested = (
        {name for name, _ in results["settings"][k]} for k in ("fitted_on", "tested_on")
    )
    assert tested == {"rotation", "frost"}
    assert not fitted & tested
    assert results["sizes"] == {"calibration": 224, "test": 225}
    page = Path("audit/report.html").read_text()
    assert "0 &lt;b&gt;" in page
    assert "<b>" not in page
    assert "://" not in page


def test_audit_is_one_call_in_python():
    report = est_cert.audit(trained_cnn(), (X, Y), corruptions=[], max_minutes=0, progress=False)
    assert report.results["sizes"] == {"calibration": 20, "test": 20}


def test_calibrate_predict_and_export(run):
    run(
        "calibrate unit.h5 --pixel-scale 0-1 --data images --calibration surrogate --corruption "
        "rotation --out m.estcert"
    )
    output = run("predict m.estcert images --adapt --abstain-below 0.7 --out p.csv")
    assert "Estimated accuracy" in output.out
    assert "449 converted to grey" in output.err
    table = columns_of("p.csv")
    x = X[[int(Path(name).stem) for name in table["file"]]]
    classes = trained_cnn().predict(x, verbose=0).argmax(axis=1)
    assert table["class"] == [NAMES[k].replace("=", "'=") for k in classes]
    confidence = est_cert.load("m.estcert").adapted_to(x).predict_confidence(x)
    np.testing.assert_allclose(np.array(table["confidence"], float), confidence)
    assert table["abstain"] == [str(int(value < 0.7)) for value in confidence]

    np.savez("three.npz", x=x[:3])
    assert "at least 10 images" in run("predict m.estcert three.npz --adapt --out few.csv").err
    alone = est_cert.load("m.estcert").predict_confidence(x[:3])
    np.testing.assert_allclose(np.array(columns_of("few.csv")["confidence"], float), alone)

    assert "'feature_aware' can" in run("predict m.estcert images --reclassify --out x", 2).err
    assert "already holds" in run("predict m.estcert images --pixel-scale 0-1 --out x", 2).err
    run("export m.estcert --format keras --with-confidence --adapt-to images --out deployed.keras")
    deployed = keras.saving.load_model("deployed.keras")
    np.testing.assert_allclose(deployed.predict(x, verbose=0)[1], confidence, atol=1e-5)


def test_a_model_fitted_on_scaled_pixels_is_never_given_raw_ones(run):
    network = keras.saving.load_model("unit.h5", compile=False)
    model = est_cert.CalibratedModel(network).fit(X / 255, Y)
    model.save("scaled.estcert")
    assert "--pixel-scale" in run("predict scaled.estcert data.npz --out s.csv", 2).err
    run("predict scaled.estcert data.npz --pixel-scale 0-1 --out s.csv")
    found = np.array(columns_of("s.csv")["confidence"], float)
    np.testing.assert_allclose(found, model.predict_confidence(X / 255), atol=1e-5)


@pytest.mark.parametrize(
    ("scale", "module"), [("signed", "mobilenet"), ("imagenet", "densenet"), ("caffe", "resnet")]
)
def test_pixel_scales_are_those_of_keras_applications(scale, module):
    x = np.random.default_rng(0).uniform(0, 255, (2, 5, 5, 3)).astype(np.float32)
    expected = getattr(keras.applications, module).preprocess_input(x.copy())
    np.testing.assert_allclose(preprocessing_for(None, scale, x.shape[1:])(x), expected, atol=1e-4)


def test_a_wrong_class_order_is_refused_with_the_right_one(run, files):
    swapped = [*NAMES[:7], NAMES[8], NAMES[7], NAMES[9]]
    (files / "order.txt").write_text("\n".join(swapped), encoding="utf-8")
    line = "calibrate model.keras --data images --class-names order.txt --out wrong.estcert"
    assert "--class-names" in run(line, 2).err
    assert not Path("wrong.estcert").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("calibrate missing.keras --data images --out x", "missing.keras does not exist"),
        ("calibrate cut.keras --data images --out x", "cut.keras is damaged"),
        ("calibrate cut.h5 --data images --out x", "cut.h5 can't be loaded"),
        ("calibrate model.keras --data cut.npz --out x", "cut.npz is damaged"),
        ("calibrate model.keras --data two --out x", "two has 2 classes, but the model has 10"),
        ("calibrate model.keras --data images --out model.keras", "would be overwritten"),
        ("calibrate model.keras --data images --image-size 9 9 --out x", "takes 8x8 images"),
        ("audit model.keras --data images --out data.npz", "folder data.npz: it is a file"),
        ("predict model.keras images --out x", "model.keras was not saved by est_cert"),
    ],
)
def test_a_mistake_gives_one_line(run, files, line, words):
    for source in ("model.keras", "unit.h5", "data.npz"):
        (files / source).with_stem("cut").write_bytes((files / source).read_bytes()[:3000])
    for name in "ab":
        (files / "two" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(files / "two" / name / "1.png")
    output = run(line, 2)
    assert words in output.err
    assert (output.out, output.err.count("\n"), Path("x").exists()) == ("", 1, False)
