import csv
import json
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import est_cert
from est_cert._keras._running.inference import Inference
from est_cert._keras.seeding import seeded
from est_cert.cli import main
from est_cert.data import open_images
from est_cert.studies import train_and_calibrate
from est_cert.studies._train._methods import MethodSettings, new_network
from est_cert.training import Recipe, train, train_ensemble
from est_cert.training._examples import open_examples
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


@pytest.mark.parametrize("order", ["sorted", "lightly shuffled", "shuffled"])
def test_the_classes_are_mixed_in_whatever_order_a_data_set_has_them(order, monkeypatch):
    monkeypatch.setattr("est_cert._keras._running.chunks.MAX_CHUNK_ROWS", 50)
    y = np.repeat([2, 0, 1], 200)
    data = tf.data.Dataset.from_tensor_slices((np.arange(600.0)[:, None], y))
    data = data.shuffle({"sorted": 1, "lightly shuffled": 100, "shuffled": 600}[order], seed=0)
    model = keras.Sequential([keras.Input((1,)), layers.Dense(3)])
    stream = open_examples(data.batch(32), None, model)
    assert stream._is_ordered == (order != "shuffled")  # only those need room on the disk
    rows, shares, _ = zip(*stream.shuffled([100] * 6, np.random.default_rng(0)))
    assert np.sum(shares, axis=1).min() > 15
    assert sorted(rows := np.ravel(rows).astype(int)) == list(range(600))
    assert (np.argmax(shares, axis=2).ravel() == y[rows]).all()


@pytest.mark.parametrize("later", [30, 50])
def test_a_data_set_whose_length_changes_is_refused(later):
    lengths = iter([40, later])
    signature = tf.TensorSpec((None, 8, 8, 1), "uint8"), tf.TensorSpec((None,), "int64")
    data = tf.data.Dataset.from_generator(
        lambda: [(X[: (n := next(lengths))], Y[:n])], output_signature=signature
    )
    stream = open_examples(data, None, on_trunk())
    with pytest.raises(ValueError, match=f"40 images at first, and then {later}"):
        list(stream.shuffled([20, 20], np.random.default_rng(0)))


def knows_the_bright_pixel(n_classes):
    steps = [layers.Flatten(), layers.Dense(n_classes, "softmax")]
    model = keras.Sequential([keras.Input((1, n_classes, 1)), *steps])
    model.set_weights([np.eye(n_classes) / 20, np.zeros(n_classes)])
    return model


def bright_pixels(root, names):
    """A class's place among the names is the pixel that is bright. None is left out."""
    for label, name in enumerate(names):
        for row in range(2 * bool(name)):
            (root / name).mkdir(parents=True, exist_ok=True)
            pixels = np.eye(len(names), dtype="uint8")[[label]] * 255
            Image.fromarray(pixels).save(root / name / f"{row}.png")
    return root


@pytest.mark.parametrize("spelling", [int, str])
def test_a_trained_model_keeps_its_order_of_numbered_folders(spelling, tmp_path):
    root = bright_pixels(tmp_path, sorted(map(str, range(1, 13)), key=spelling))
    recipe = Recipe(epochs=1, learning_rate=0, patience=1)
    losses = train(knows_the_bright_pixel(12), root, recipe=recipe, validation_data=root).history
    assert max(losses.history["loss"] + losses.history["val_loss"]) < 0.001


@pytest.mark.parametrize("kinds", ["folder data_set", "data_set folder", "data_set image_set"])
def test_validation_images_that_lack_a_class_are_matched_by_name(kinds, tmp_path):
    loader = partial(
        keras.utils.image_dataset_from_directory, image_size=(1, 3), color_mode="grayscale"
    )
    openers = {"folder": str, "image_set": open_images, "data_set": loader}
    whole, part = (
        bright_pixels(tmp_path / "a", "abc"),
        bright_pixels(tmp_path / "b", ["a", "", "c"]),
    )
    training, validation = (openers[k](root) for k, root in zip(kinds.split(), (whole, part)))
    recipe, model = Recipe(epochs=1, learning_rate=0, patience=1), knows_the_bright_pixel(3)
    train(model, training, recipe=recipe, validation_data=validation)
    assert model.history.history["val_loss"][0] < 0.001
    with pytest.raises(ValueError, match="2 classes, but the model has 3"):
        train(model, validation)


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
    recipe, template = Recipe(epochs=2, learning_rate=0.1), on_trunk()
    ensemble = train_ensemble(template, X, Y, n_members=3, recipe=recipe, min_accuracy=0)
    ensemble.save(tmp_path / "e.estcert")
    samples = est_cert.load(tmp_path / "e.estcert").predict_samples(X[:5])
    assert images_seen == [200, 5]
    for place, n_versions in ((2, 1), (3, 4)):  # the frozen layer, and the head
        kernels = (model.layers[place].kernel for model in (template, *ensemble.models))
        assert len({kernel.numpy().tobytes() for kernel in kernels}) == n_versions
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


def test_what_is_fine_tuned_does_not_depend_on_what_the_file_had_frozen(tmp_path):
    def n_trainable(whole):
        settings = MethodSettings(network=str(path), fine_tune="all" if whole else "head")
        model = new_network(settings, (8, 8, 1), 3, 200)
        return len(model.trainable_weights)

    on_trunk().save(path := tmp_path / "old.keras")
    assert (n_trainable(True), n_trainable(False)) == (4, 2)
    (quantised := on_trunk()).quantize("int8")
    quantised.save(path)
    with pytest.raises(ValueError, match="is quantised"):
        n_trainable(True)


def test_a_folder_holds_one_whole_run(folder, tmp_path, monkeypatch):
    def files():
        found = (file for file in tmp_path.rglob("*") if file.is_file())
        return {file.relative_to(tmp_path).as_posix(): file.read_bytes() for file in found}

    def full_disk(*_):
        raise OSError("No space left on device")

    for name in ("network.estcert", "model.estcert", "split.csv", "notes.txt"):
        (tmp_path / name).write_text("earlier")
    before = files()
    options = {"data": folder, "network": "mlp", "recipe": Recipe(epochs=1), "progress": False}
    with pytest.raises(ValueError, match="platt can't calibrate 10 classes"):
        train_and_calibrate(tmp_path, calibration="platt", **options)
    assert files() == before
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("est_cert.report.Report.write", full_disk)
        train_and_calibrate(tmp_path, calibration="none", **options)
    assert {name: old for name, old in files().items() if name[0] != "."} == before
    assert ".checkpoints/run/network.keras" in files()
    train_and_calibrate(tmp_path, calibration="none", **options)
    earlier = {name for name, content in files().items() if content == b"earlier"}
    assert earlier == {"notes.txt", "earlier/network.estcert", "earlier/model.estcert"}
