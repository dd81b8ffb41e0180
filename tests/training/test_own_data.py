import csv
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import est_cert
from est_cert._keras.inference import Inference
from est_cert._keras.seeding import seeded
from est_cert.cli import main
from est_cert.training import Recipe, train, train_ensemble
from tests.support import digits, trained_cnn

X, Y = (part[:200] for part in digits().train)


def on_trunk(*first):
    with seeded(0):
        trunk = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(32, trainable=False)]
        return keras.Sequential(
            [keras.Input((8, 8, 1)), *first, *trunk, layers.Dense(10, "softmax")]
        )


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return X[index::20], np.eye(10)[Y[index::20]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for row, (image, label) in enumerate(zip(X, Y)):
        (root / f"class{label}").mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(root / f"class{label}" / f"{row}.png")
    return root


@pytest.mark.portable
@pytest.mark.parametrize("source", ["folder", "tf.data", "PyDataset"])
@pytest.mark.parametrize("frozen", [False, True])
def test_every_source_gives_the_gradient_of_all_its_images(source, frozen, folder):
    shuffled = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(200).batch(7)
    data = {"folder": folder, "tf.data": shuffled, "PyDataset": Batches()}[source]
    model = on_trunk()
    model.layers[2].trainable = not frozen
    features, kernel = model.layers[2](X.reshape(200, -1) / 255), model.get_weights()[2]
    gradient = np.transpose(features) @ (np.asarray(model(X)) - np.eye(10)[Y]) / 200
    train(model, data, recipe=Recipe(epochs=1, batch_size=200, learning_rate=1, momentum=0))
    np.testing.assert_allclose(model.get_weights()[2], kernel - gradient, atol=1e-5)


@pytest.fixture
def images_seen(monkeypatch):
    """How many images each inference call got, leaving out calls on features."""
    run, counts = Inference.run, []

    def counted(self, images, *options):
        counts.extend([len(images)] * (images.ndim == 4))
        return run(self, images, *options)

    monkeypatch.setattr(Inference, "run", counted)
    return counts


def test_a_frozen_backbone_runs_once_for_all_members_also_from_a_file(images_seen, tmp_path):
    recipe = Recipe(epochs=2, learning_rate=0.1)
    ensemble = train_ensemble(on_trunk(), X, Y, n_members=3, recipe=recipe, min_accuracy=0)
    ensemble.save(tmp_path / "e.estcert")
    samples = est_cert.load(tmp_path / "e.estcert").predict_samples(X[:5])
    assert images_seen == [200, 5]
    np.testing.assert_allclose(samples, [one(X[:5]) for one in ensemble.models], atol=1e-6)


def test_features_are_not_kept_where_that_would_undo_augmentation(images_seen):
    noisy = tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)
    noisy = noisy.map(lambda x, y: (tf.cast(x, "float32") + tf.random.normal(()), y))
    train(on_trunk(), noisy, recipe=Recipe(epochs=1))
    train(on_trunk(layers.RandomFlip()), X, Y, recipe=Recipe(epochs=1))
    assert not images_seen


def test_a_file_that_breaks_in_an_epoch_is_named(folder, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        for index in range(3):
            Image.fromarray(X[index, ..., 0]).save(path := tmp_path / name / f"{index}.png")
    path.write_bytes(path.read_bytes()[:60])
    model = keras.Sequential([keras.Input((8, 8, 1)), layers.Flatten(), layers.Dense(1, "sigmoid")])
    with pytest.raises(ValueError, match=r"2\.png can't be read"):
        train(model, tmp_path)
    with pytest.raises(ValueError, match="10 classes, but the model has 2"):
        train(model, folder)


@pytest.mark.parametrize(
    "flags",
    ["--method ensemble --members 2", "--method laplace --fine-tune all --learning-rate 0.01"],
)
def test_from_a_folder_and_a_saved_model_to_a_calibrated_one(flags, folder, tmp_path):
    trained_cnn().save(tmp_path / "old.keras")
    paths = ["--data", folder, "--network", tmp_path / "old.keras", "--out", tmp_path]
    assert main(["train", *map(str, paths), "--epochs", "4", *flags.split()]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["sizes"] == {"train": 126, "validation": 14, "calibration": 30, "test": 30}
    parts = dict(csv.reader((tmp_path / "split.csv").read_text().splitlines()[1:]))
    assert len(parts) == 200
    tested = [int(name[7:-4]) for name, part in parts.items() if part == "test"]
    model = est_cert.load(tmp_path / "model.estcert")
    assert model.class_names == [f"class{label}" for label in range(10)]
    figures = model.evaluate(X[tested], Y[tested])
    assert figures["nll"] == pytest.approx(results["figures"]["after"]["nll"], abs=1e-4)
    assert figures["accuracy"] > 0.6
