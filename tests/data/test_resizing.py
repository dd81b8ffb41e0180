"""The model gets the pixels that Keras's own loaders would give it."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from est_cert.data import open_images

pytestmark = pytest.mark.slow

LOADER_OPTIONS = {
    "bilinear": {},
    "bicubic": {"interpolation": "bicubic"},
    "crop": {"crop_to_aspect_ratio": True},
    "pad": {"pad_to_aspect_ratio": True},
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("photos") / "all").mkdir()
    china, flower = map(Image.fromarray, load_sample_images().images)
    china.save(folder / "0.jpg")
    flower.crop((200, 100, 301, 333)).save(folder / "1.jpg", quality=95, subsampling=0)
    china.crop((90, 200, 121, 217)).convert("L").save(folder / "2.jpg", progressive=True)
    china.crop((100, 150, 164, 246)).save(folder / "3.png")
    flower.crop((250, 150, 282, 198)).convert("RGBA").save(folder / "4.png")
    flower.crop((250, 150, 399, 219)).convert("P").save(folder / "5.png")
    return folder.parent


def stream_of(images, shape):
    from est_cert._keras._running.image_stream import ImageStream

    return ImageStream(images, shape, np.arange(len(images)))


def streamed(images, shape):
    return stream_of(images, shape)[0][0]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("resize", LOADER_OPTIONS)
def test_the_pixels_are_those_of_image_dataset_from_directory(photos, resize, channels):
    import keras

    expected, _ = next(
        keras.utils.image_dataset_from_directory(
            photos,
            image_size=(48, 32),
            color_mode="rgb" if channels == 3 else "grayscale",
            shuffle=False,
            verbose=False,
            **LOADER_OPTIONS[resize],
        ).as_numpy_iterator()
    )
    images, shape = open_images(photos, resize=resize), (48, 32, channels)
    np.testing.assert_allclose(streamed(images, shape), expected, atol=0.02)
    assert np.abs(stream_of(images, shape).as_bytes() - expected.clip(0, 255)).max() < 0.52
    rounded = images.read(shape)  # by Pillow's decoder
    assert rounded.dtype == np.uint8
    assert np.abs(rounded - expected.clip(0, 255)).mean() < 1
    assert f"({resize}: " in images.notes[-1]


@pytest.mark.parametrize(("resize", "way"), [("nearest", "nearest"), ("antialiased", "bilinear")])
def test_the_pixels_are_those_of_load_img(photos, resize, way):
    import keras

    expected = [
        keras.utils.load_img(file, target_size=(48, 32), interpolation=way)
        for file in sorted(photos.glob("*/*"))
    ]
    np.testing.assert_array_equal(
        streamed(open_images(photos, resize=resize), (48, 32, 3)), expected
    )


def test_a_cut_jpeg_is_named(tmp_path):
    Image.fromarray(load_sample_images().images[0]).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[:5000])
    with pytest.raises(ValueError, match="cut.jpg.*truncated"):
        streamed(open_images(tmp_path, labelled=False), (8, 8, 3))
