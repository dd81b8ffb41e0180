import csv
import json

import numpy as np
import pytest
from PIL import Image

import est_cert
from est_cert import CalibratedModel
from est_cert.calibration import PlattScaling
from est_cert.cli import main
from est_cert.data import open_images
from tests.support import digits, small_cnn

NAMES = ["even", "high", "round"]


def marks(y):
    return np.column_stack([y % 2 == 0, y > 4, np.isin(y, [0, 6, 8, 9])]).astype(int)


@pytest.fixture(scope="module")
def network():
    model = small_cnn(activation="sigmoid", n_outputs=3)
    model.compile("adam", "binary_crossentropy")
    model.fit(digits().train.x, marks(digits().train.y), epochs=3, verbose=0)
    return model


def test_each_label_is_calibrated_alone_and_exported(network, tmp_path):
    (x, y), new = digits().calibration, digits().test.x
    model = CalibratedModel(network, method="platt").fit(x, marks(y))
    own, own_new = (np.asarray(network(one)) for one in (x, new))
    for j in range(3):
        expected = PlattScaling().fit(own[:, j], marks(y)[:, j]).predict_proba(own_new[:, j])
        np.testing.assert_allclose(model.predict(new)[:, j], expected, atol=1e-4)
    model.save(tmp_path / "m.estcert")
    np.testing.assert_array_equal(
        est_cert.load(tmp_path / "m.estcert").predict(new), model.predict(new)
    )
    model.export(tmp_path / "m.tflite", "litert", with_confidence=True)
    proba, confidence = model.to_keras(with_confidence=True)(new)
    np.testing.assert_allclose(proba, model.predict(new), atol=1e-5)
    np.testing.assert_allclose(confidence, model.predict_confidence(new), atol=1e-5)
    for call in (model.predict_set, model.is_foreign):
        with pytest.raises(ValueError, match="multi-label"):
            call(new)
    with pytest.raises(ValueError, match="can't calibrate a multi-label head"):
        CalibratedModel(network, method="feature_aware").fit(x, marks(y))


def test_the_commands_take_one(network, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    network.save("m.keras")
    x, y = digits().calibration
    np.savez("d.npz", x=x, y=marks(y))
    assert main(["audit", "m.keras", "--data", "d.npz", "--corruptions", "fog", "--out", "a"]) == 0
    assert "This head has 3 labels" in capsys.readouterr().out
    names = ["--class-names", ",".join(NAMES)]
    assert main(["calibrate", "m.keras", "--data", "d.npz", *names, "--out", "m.estcert"]) == 0
    assert main(["predict", "m.estcert", "d.npz", "--out", "p.csv"]) == 0
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    said = np.array([[name in row["labels"].split("|") for name in NAMES] for row in rows])
    np.testing.assert_array_equal(said, np.asarray(network(x)) > 0.5)
    capsys.readouterr()
    assert main(["evaluate", "m.estcert", "--data", "d.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(
        np.mean(said == marks(y))
    )


@pytest.mark.parametrize(
    "table",
    [
        "file,labels\na.png,dog|cat\nb.png,\nc.png,dog\n",
        'File;Label\r\nc.png;dog\r\na.png;"cat, dog"\r\nb.png;\r\n',
        "file,dog,cat\na.png,1,1\nb.png,0,0\nc.png,TRUE,FALSE\n",
    ],
)
def test_tables_of_several_labels(table, tmp_path):
    for name in "abc":
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    (path := tmp_path / "labels.csv").write_text(table)
    images = open_images(tmp_path, labels=path, class_names=["cat", "dog"], multi_label=True)
    assert images.names == ["a.png", "b.png", "c.png"]
    assert images.labels.tolist() == [[1, 1], [0, 0], [0, 1]]


def test_a_lone_column_of_marks_is_one_label_and_not_two_named_0_and_1(tmp_path):
    for name in "ab":
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    (path := tmp_path / "labels.csv").write_text("file,dog,cat\na.png,1,\nb.png,0,\n")
    assert open_images(tmp_path, labels=path, multi_label=True).class_names == ["dog"]
