"""A pretrained KerasHub classifier, from a folder to every export. See scripts/test_colab.sh."""

import csv

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

import est_cert
from est_cert.cli import main
from est_cert.methods import DeepEnsemble
from est_cert.networks import small_cnn
from est_cert.training import Recipe, train
from tests.runtimes import FILE_NAMES, run_export
from tests.support import digits

keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)

SIZE = (48, 48)


def as_photos(x):
    return np.repeat(x, 3, axis=-1).repeat(6, axis=1).repeat(6, axis=2)


@pytest.fixture(scope="module")
def task():
    """The tests' one download. Its scope puts it before the fixture that bars the network."""
    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=10
    )
    model.preprocessor.image_size = SIZE
    x, y = (part[:300] for part in digits().train)
    features = keras.Model(model.input, model.output_dense.input)(model.preprocessor(as_photos(x)))
    head = LogisticRegression(max_iter=500).fit(features, y)
    model.output_dense.set_weights([head.coef_.T, head.intercept_])
    return model


def test_the_command_line_gives_the_classes_of_the_users_own_pipeline(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row, (image, label) in enumerate(zip(as_photos(digits().test.x[:120]), digits().test.y)):
        (folder := tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row:03}.png")
    task.save("model.keras")
    assert not main(
        ["calibrate", "model.keras", "--data", "photos", "--logits", "--out", "m.estcert"]
    )
    assert not main(["predict", "m.estcert", "photos", "--out", "out.csv"])
    data = keras.utils.image_dataset_from_directory("photos", image_size=SIZE, shuffle=False)
    own = dict(zip((path[-7:] for path in data.file_paths), task.predict(data).argmax(axis=1)))
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert {row["file"][-7:]: int(row["class"]) for row in rows} == own
    assert len(set(own.values())) == 10


@pytest.mark.parametrize("format", FILE_NAMES)
def test_every_export_resizes_and_scales_as_the_preprocessor_does(task, format, tmp_path):
    x = as_photos(digits().test.x[:40])[:, 4:, :].astype("float32")  # so it crops and enlarges
    model = est_cert.CalibratedModel(task, from_logits=True).fit(x, digits().test.y[:40])
    model.export(path := tmp_path / FILE_NAMES[format], format)
    own = keras.ops.softmax(task.predict(x) / model.calibrator_.temperature_)
    np.testing.assert_allclose(run_export(path, format, x)[0]["probabilities"], own, atol=1e-3)


def test_an_ensemble_applies_its_members_preprocessors(task):
    x = as_photos(digits().test.x[:8]).astype("float32")
    own = keras.ops.softmax(task.predict(x))
    np.testing.assert_allclose(DeepEnsemble([task], from_logits=True).predict(x), own, atol=1e-4)


def test_a_batch_norm_network_trains():
    network = train(
        small_cnn((8, 8, 1), 10, seed=0), *digits().train, recipe=Recipe(epochs=8), seed=0
    )
    assert (
        est_cert.CalibratedModel(network)
        .fit(*digits().calibration)
        .evaluate(*digits().test)["accuracy"]
        > 0.5
    )
