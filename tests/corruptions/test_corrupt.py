"""What holds for every corruption."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from est_cert.corruptions import FAMILIES, NAMES, corrupt

PHOTO = Image.fromarray(load_sample_image("china.jpg"))


def photos(height, width, channels=3):
    image = PHOTO.convert("RGB" if channels == 3 else "L").resize((width, height))
    pixels = np.asarray(image).reshape(height, width, channels)
    return np.stack([pixels, pixels[::-1]])


def change(images, *arguments):
    return np.abs(corrupt(images, *arguments, seed=0).astype(float) - images).mean()


def test_each_family_does_what_its_name_says():
    def roughness(name):
        return np.abs(np.diff(corrupt(images, name, 5, seed=0).astype(float), axis=2)).mean()

    images = photos(32, 32)
    own = np.abs(np.diff(images.astype(float), axis=2)).mean()
    assert all(roughness(name) > 1.1 * own for name in FAMILIES["noise"])
    # Glass blur also shuffles pixels, which at 32 px outweighs its blur.
    assert all(roughness(name) < 0.9 * own for name in set(FAMILIES["blur"]) - {"glass_blur"})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "shape", [(8, 9, 3), (28, 28, 1), (32, 32, 3), (224, 224, 3), (120, 200, 3)]
)
def test_shape_and_dtype_are_kept_and_floats_follow_bytes(name, shape):
    images = photos(*shape)
    from_bytes = corrupt(images, name, 4, seed=1)
    from_floats = corrupt(images / np.float32(127.5) - 1, name, 4, value_range=(-1, 1), seed=1)
    assert (from_bytes.shape, from_bytes.dtype) == (images.shape, np.uint8)
    assert (from_floats.shape, from_floats.dtype) == (images.shape, np.float32)
    assert np.abs((from_floats + 1) * 127.5 - from_bytes).max() < 0.6


@pytest.mark.parametrize("name", NAMES)
def test_a_seed_repeats_and_nothing_else_changes(name):
    images, state = photos(32, 32), str(np.random.get_state())  # noqa: NPY002
    assert (corrupt(images, name, 3, seed=5) == corrupt(images, name, 3, seed=5)).all()
    assert (corrupt(images, name, 0) == images).all()
    assert (images == photos(32, 32)).all()
    assert str(np.random.get_state()) == state  # noqa: NPY002


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"saturate", "elastic_transform"}))
@pytest.mark.parametrize("side", [32, 224])
def test_the_last_severity_is_stronger_than_the_first(name, side):
    assert change(photos(side, side), name, 5) > change(photos(side, side), name, 1) > 0


@pytest.mark.parametrize(("side", "sd"), [(28, 1), (32, 1), (64, 2), (112, 3), (224, 6), (448, 12)])
def test_lengths_follow_the_shorter_side(side, sd):
    line = np.zeros((1, side, side + 20), np.float32)
    line[:, side // 2] = 1
    profile = corrupt(line, "gaussian_blur", 5, value_range=(0, 1))[0, :, 0]
    assert np.sqrt(profile @ (np.arange(side) - side // 2) ** 2) == pytest.approx(sd, rel=0.02)


def test_a_function_of_ones_own():
    def jitter(images, severity, rng):
        return images + 100.0 * severity + rng.integers(3)

    images = np.full((1, 8, 8), 200, np.uint8)
    assert (corrupt(images, jitter, 1, seed=0) == 255).all()  # clipped, and not wrapped around


@pytest.mark.parametrize(
    ("images", "name", "severity", "cause"),
    [
        (photos(16, 16) / 255, "fog", 1, r"value_range=\(0, 1\)"),
        (photos(16, 16), "fogg", 1, "Did you mean 'fog'"),
        (photos(16, 16), "fog", 6, "severity"),
        (photos(16, 16)[0], "fog", 1, r"image\[None\]"),
        (photos(16, 16), lambda x, severity: x[0], 1, "turned shape"),
    ],
)
def test_bad_input_is_explained(images, name, severity, cause):
    with pytest.raises(ValueError, match=cause):
        corrupt(images, name, severity)
