"""The pixel scale and the class order are found, or asked for, and never silently wrong."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

from est_cert import CalibratedModel
from est_cert.data import open_images
from est_cert.model import UserJob, observe_files

N_CLASSES = 12
NAMES = [f"grade {k + 1}" for k in range(N_CLASSES)]
Y = np.arange(96) % N_CLASSES
SHOWN = np.where(np.arange(96) < 8, (Y + 5) % N_CLASSES, Y)
X = (255 * np.eye(N_CLASSES)[SHOWN]).astype(np.uint8).reshape(-1, 3, 4, 1)
ACCURACY = 88 / 96


def network(*first, gain=5.0, bias=0.0):
    """The bright pixel is the class."""
    head = layers.Dense(N_CLASSES, "softmax")
    model = keras.Sequential([keras.Input((3, 4, 1)), *first, layers.Flatten(), head])
    head.set_weights([gain * np.eye(N_CLASSES), bias * np.arange(N_CLASSES)])
    return model


def accuracy_of(job):
    scored = job.scorer.score(job.stream(np.arange(len(Y))))
    return np.mean(scored.clean.top == scored.labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("grades")
    for row, (image, label) in enumerate(zip(X, Y)):
        (root / NAMES[label]).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(root / NAMES[label] / f"{row}.png")
    return root


@pytest.mark.parametrize(
    ("first", "gain", "x", "scale"),
    [
        ([layers.Rescaling(1 / 127.5, -1)], 3, X / 255, "0-255"),
        ([], 0.02, X / 255, "0-255"),
        ([], 5, X / 255, "0-1"),
        ([layers.Rescaling(1 / 4095)], 5, X.astype(np.uint16) * 16, "0-65535"),
    ],
)
def test_the_pixel_scale_is_found(first, gain, x, scale):
    job = UserJob.open(network(*first, gain=gain, bias=0.1), (x, Y))
    assert (job.pixel_scale, accuracy_of(job)) == (scale, ACCURACY)


def test_a_scale_that_cannot_be_right_is_refused():
    with pytest.raises(ValueError, match="scale 0-255, but 0-1 or signed.*pixel_scale"):
        UserJob.open(network(), (X, Y))  # as accurate on all, but sure of its mistakes on raw ones
    with pytest.raises(ValueError, match="scale 0-1, but 0-255"):
        UserJob.open(network(gain=0.02, bias=0.1), (X, Y), pixel_scale="0-1")


def test_numbered_folders_follow_the_models_answers(folder):
    raw = network(layers.Rescaling(1 / 255))
    job = UserJob.open(raw, folder)
    assert (job.class_names, accuracy_of(job)) == (NAMES, ACCURACY)
    images = open_images(folder)
    outputs = observe_files(CalibratedModel(raw).fit(X, Y), images)
    assert np.mean(outputs.top == images.labels) == ACCURACY
    with pytest.raises(ValueError, match="could be in the order.*class_names"):
        UserJob.open(network(layers.Rescaling(1 / 255), gain=0), folder)


def test_swapped_columns_of_a_multi_label_head_are_refused():
    head = layers.Dense(N_CLASSES, "sigmoid")
    model = keras.Sequential([keras.Input((3, 4, 1)), layers.Flatten(), head])
    head.set_weights([np.eye(N_CLASSES) / 40, np.full(N_CLASSES, -3)])
    marks = np.random.default_rng(0).integers(2, size=(96, N_CLASSES))
    with pytest.raises(ValueError, match="class order is '1', '0', '2'"):
        CalibratedModel(model).fit(255 * marks.reshape(X.shape), marks[:, [1, 0, *range(2, 12)]])


@pytest.mark.parametrize("label_mode", ["int", "categorical"])
def test_a_data_sets_own_classes_are_matched_by_name(folder, label_mode):
    options = {"image_size": (3, 4), "color_mode": "grayscale", "verbose": False}
    load = partial(keras.utils.image_dataset_from_directory, folder, **options)
    model = CalibratedModel(network(layers.Rescaling(1 / 255)), class_names=NAMES)
    model.fit(load(label_mode=label_mode))
    assert model.evaluate(X, Y)["accuracy"] == ACCURACY
    some = load(class_names=NAMES[:8:-1], label_mode=label_mode)
    assert model.evaluate(some.shuffle(9).take(1).cache().prefetch(1))["accuracy"] == 1
    numbers = [Y[int(path.stem)].item() for path in sorted(folder.glob("*/*"))]
    assert model.evaluate(load(labels=numbers))["accuracy"] == ACCURACY


def test_a_calibrated_model_brings_its_settings(folder):
    options = {"preprocess": layers.Rescaling(1 / 255), "class_names": NAMES, "resize": "crop"}
    job = UserJob.open(CalibratedModel(network(bias=0.1), **options).fit(X, Y), folder)
    assert (job.resize, job.class_names, accuracy_of(job)) == ("crop", NAMES, ACCURACY)
    expected = network(bias=0.1)(X / 255)
    np.testing.assert_allclose(job.scorer.score(X, Y).clean.proba(), expected, atol=1e-5)
