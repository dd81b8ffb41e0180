"""Exports on photos of mixed sizes: resized as their metadata says, or by the export itself."""

import cv2
import keras
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_sample_images

from est_cert import CalibratedModel
from est_cert._base.choices import RESIZINGS
from est_cert._keras.seeding import seeded
from est_cert.data import open_images
from est_cert.model._export._formats import _WRITERS, export_model
from est_cert.model._export._preparation import preprocessing_of
from est_cert.model._export._resizing import resized_in_graph
from tests.runtimes import FILE_NAMES, metadata_of, started

SHAPE = (28, 48, 3)
# 640 and 480 pixels have ties in Pillow's nearest, and one photo has the right size already.
SIZES = [(640, 480), (480, 640), (48, 28), (101, 233), (31, 17), (8, 200)]
PHOTOS = [
    PIL.Image.fromarray(load_sample_images().images[index % 2]).resize(size)
    for index, size in enumerate(SIZES)
]
BATCHES = [np.asarray(photo, np.float32)[None] for photo in PHOTOS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index, photo in enumerate(PHOTOS):
        photo.save(folder / f"{index}.png")
    return folder


def as_read(folder, resize):
    return open_images(folder, labelled=False, resize=resize).read(SHAPE, rounded=False)


def calibrated(resize="bilinear", white=1, **options):
    with seeded(0):
        network = keras.Sequential(
            [keras.Input(SHAPE), layers.Flatten(), layers.Dense(3, activation="softmax")]
        )
    x = np.random.default_rng(0).uniform(0, white, (40, *SHAPE)).astype("float32")
    y = np.asarray(network(x)).argmax(axis=1)
    y[::8] = y[::8] == 0
    return CalibratedModel(network, resize=resize, **options).fit(x, y)


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_every_resizing_gives_the_pixels_of_the_files(format, folder, tmp_path):
    images = keras.Input((None, None, 3), name="images")
    each = [layers.Identity(name=n)(resized_in_graph(images, *SHAPE[:2], n)) for n in RESIZINGS]
    (model := keras.Model(images, each))(BATCHES[-1])
    run = _WRITERS[format](model, images.shape[1:], tmp_path / FILE_NAMES[format], {})
    found = [run(batch) for batch in BATCHES]
    for resize in RESIZINGS:
        gaps = np.abs(np.concatenate([one[resize] for one in found]) - as_read(folder, resize))
        # Pillow rounds to bytes, and a tie may fall either way.
        assert gaps.max() <= (1 if resize == "antialiased" else 0.05) and gaps.mean() < 0.1


@pytest.mark.parametrize(
    ("format", "resize"),
    [
        ("keras", "nearest"),
        pytest.param("saved_model", "antialiased", marks=pytest.mark.portable),
        ("litert", "crop"),
        ("onnx", "pad"),
    ],
)
def test_an_export_that_resizes_answers_as_predict_does(format, resize, folder, tmp_path):
    model, path = calibrated(resize, value_range=(0, 1)), tmp_path / FILE_NAMES[format]
    export_model(model, path, format, True, with_resizing=True)
    run, expected = started(path, format), model.predict(folder)
    found = np.concatenate([run(batch)["probabilities"] for batch in BATCHES])
    assert np.ptp(expected, axis=0).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=5e-3 if resize == "antialiased" else 1e-4)
    said = metadata_of(path, format, "preprocessing")
    assert said.items() >= {"shape": [None, None, None, 3], "pixel_range": [0, 255]}.items()
    assert (said["resize"], said["resizes_itself"], said["resize_with"]) == (resize, True, [])


def test_the_calls_in_the_metadata_give_the_pixels_of_the_files(folder):
    model = calibrated(value_range=(0, 1))
    exported = model.to_keras()
    for model.resize in RESIZINGS:
        said = preprocessing_of(model, exported, resizes=False)
        assert (said["pixel_range"], said["pixel_scale"]) == ((0, 1), "0-1")
        for photo, wanted in zip(PHOTOS, as_read(folder, model.resize)):
            names = {"cv2": cv2, "keras": keras, "PIL": PIL, "tf": tf}
            names |= {"image": photo, "pixels": np.asarray(photo)}
            for call in said["resize_with"]:
                np.testing.assert_allclose(eval(call, names), wanted, atol=0.02)


def test_an_unknown_pixel_scale_is_not_guessed(tmp_path):
    with pytest.raises(ValueError, match="takes raw pixels, but the model was fitted on pixels"):
        export_model(calibrated(white=3), tmp_path / "m.keras", "keras", False, with_resizing=True)
