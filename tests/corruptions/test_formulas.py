"""Each corruption's defining property, at the published constants."""

import io

import numpy as np
import pytest
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image
from scipy import ndimage

from est_cert.corruptions import corrupt
from est_cert.corruptions._camera import scan_sources

RANDOM = np.random.default_rng(0).random((3, 32, 32, 3))
BYTES = np.rint(255 * RANDOM).astype(np.uint8)


def run(images, name, severity=5):
    return corrupt(images, name, severity, value_range=(0, 1), seed=0)


def flat(value, side=32, count=40):
    return np.full((count, side, side, 3), value)


def dot(side=224, at=None):
    image = np.zeros((1, side, side))
    image[0, side // 2, at or side // 2] = 1
    return image


@pytest.mark.parametrize("level", [0.2, 0.6])
def test_how_each_noise_grows_with_brightness(level):
    assert run(flat(level), "gaussian_noise", 2).std() == pytest.approx(0.06, rel=0.02)
    assert run(flat(level), "speckle_noise", 2).std() == pytest.approx(0.1 * level, rel=0.02)
    photons = np.rint(run(flat(level), "shot_noise") * 50)
    assert (photons.mean(), photons.var()) == pytest.approx((50 * level, 50 * level), rel=0.02)


def test_impulse_noise_is_half_salt_and_half_pepper():
    values, counts = np.unique(run(flat(0.5), "impulse_noise"), return_counts=True)
    assert values.tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(counts / counts.sum(), [0.035, 0.93, 0.035], atol=0.002)


def test_gaussian_blur_is_scipys():
    expected = ndimage.gaussian_filter(RANDOM, (0, 1, 1, 0), mode="nearest")
    np.testing.assert_allclose(run(RANDOM, "gaussian_blur"), expected, atol=1e-4)


def test_defocus_spreads_a_point_into_an_even_disc():
    row = run(dot(), "defocus_blur")[0, 112, 112:]
    np.testing.assert_allclose(row[:8], 1 / (np.pi * 10**2), rtol=0.02)
    assert row[13:].max() < 1e-6


def test_motion_blur_smears_a_point_along_one_side_of_a_line():
    smear = run(dot(), "motion_blur")[0]
    offsets = np.argwhere(smear > 1e-5) - 112
    along, across = np.linalg.svd(offsets)[1]
    assert along > 30 * across
    assert offsets[:, 1].min() == 0 or offsets[:, 1].max() == 0
    assert smear.sum() == pytest.approx(1, abs=1e-3)


def test_zoom_blur_smears_a_point_away_from_the_centre():
    rows, columns = np.nonzero(run(dot(at=162), "zoom_blur")[0] > 1e-3)
    assert np.abs(rows - 112).max() <= 2
    assert (columns.min(), columns.max()) == pytest.approx((162, 112 + 50 * 1.3), abs=2)


def test_glass_blur_moves_pixels_locally_as_the_published_loop_does():
    ramp = np.broadcast_to(np.arange(32) / 32, (4, 32, 32))
    moves = 32 * (run(ramp, "glass_blur", 1) - ramp)
    np.testing.assert_allclose(moves, moves.round(), atol=1e-3)
    assert 0.3 < np.abs(moves).mean() < 1

    reach, expected = 2, np.arange(12 * 14).reshape(12, 14)
    down, right = np.random.default_rng(0).integers(-reach, reach, (2, 1, 8, 10))
    for row in range(12 - reach, reach, -1):
        for column in range(14 - reach, reach, -1):
            at = (0, row - reach - 1, column - reach - 1)
            expected[row, column] = expected[row + down[at], column + right[at]]
    assert (scan_sources((1, 12, 14), reach, down, right) == expected.ravel()).all()


def test_snow_whitens_and_adds_steep_streaks():
    snowy = run(flat(0.0, 224, 4), "snow", 3)
    assert snowy.min() == pytest.approx(0.3 * 0.5, abs=1e-3)
    assert np.abs(np.diff(snowy, axis=2)).mean() > 1.2 * np.abs(np.diff(snowy, axis=1)).mean()


def test_frost_adds_a_texture_to_the_dimmed_image():
    texture = run(flat(0.0), "frost")
    np.testing.assert_allclose(
        run(RANDOM[:1] * flat(0.5), "frost") - texture, 0.75 * RANDOM[:1] * flat(0.5), atol=1e-5
    )
    assert texture[0].std() > 0.01
    assert not np.allclose(texture[0], texture[1])


def test_fog_is_a_smooth_cloud_within_the_images_range():
    foggy = run(flat(0.5, 32, 1), "fog")[0, :, :, 0]
    assert (foggy.min(), foggy.max()) == pytest.approx((0.5 * 0.5 / 2, 0.5), abs=1e-5)
    assert np.corrcoef(foggy[1:].ravel(), foggy[:-1].ravel())[0, 1] > 0.9


def test_spatter_is_pale_water_and_then_brown_mud():
    water, mud = (run(flat(0.5, 224, 2), "spatter", level) - 0.5 for level in (3, 5))
    assert water.min() > -1e-6
    assert water[..., 2].sum() > water[..., 0].sum() > 0
    assert mud[..., 2].sum() < mud[..., 0].sum() < 0
    assert all(0.02 < np.mean(np.abs(layer) > 1e-4) < 0.6 for layer in (water, mud))


@pytest.mark.parametrize(
    ("name", "channel", "gain", "offset"), [("brightness", 2, 1, 0.3), ("saturate", 1, 2.5, 0.2)]
)
def test_the_hsv_corruptions_equal_a_round_trip(name, channel, gain, offset):
    hsv = rgb_to_hsv(RANDOM)
    hsv[..., channel] = np.clip(gain * hsv[..., channel] + offset, 0, 1)
    np.testing.assert_allclose(run(RANDOM, name), hsv_to_rgb(hsv), atol=1e-4)


def test_contrast_shrinks_each_channel_to_its_mean():
    means = RANDOM.mean(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(run(RANDOM, "contrast"), means + 0.15 * (RANDOM - means), atol=1e-5)


def test_jpeg_and_pixelate_are_pillows():
    image, stored = Image.fromarray(BYTES[1]), io.BytesIO()
    image.save(stored, "JPEG", quality=40)
    compressed = corrupt(BYTES, "jpeg_compression", 5)[1].astype(int)
    assert np.abs(compressed - np.asarray(Image.open(stored))).mean() < 1
    blocks = image.resize((20, 20), Image.Resampling.BOX).resize((32, 32), Image.Resampling.BOX)
    assert np.abs(corrupt(BYTES, "pixelate", 5)[1] - np.asarray(blocks, int)).max() <= 1


def test_elastic_transform_is_affine_at_first_and_then_bends():
    ramp = np.broadcast_to(np.arange(32) / 32, (8, 32, 32))
    affine, bent = (32 * run(ramp, "elastic_transform", s)[:, 8:24, 8:24] for s in (1, 5))
    assert np.abs(affine - 32 * ramp[:, 8:24, 8:24]).mean() > 0.3
    assert np.abs(np.diff(affine, 2)).max() < 0.1 < np.abs(np.diff(bent, 2)).mean()


def test_rotation_and_translation():
    np.testing.assert_allclose(run(RANDOM, "rotation"), np.rot90(RANDOM, axes=(1, 2)), atol=1e-5)
    smooth = ndimage.gaussian_filter(RANDOM, (0, 1, 1, 0))
    expected = ndimage.rotate(smooth, 30, axes=(1, 2), reshape=False, order=1)
    np.testing.assert_allclose(
        run(smooth, "rotation", 2)[:, 8:24, 8:24], expected[:, 8:24, 8:24], atol=0.01
    )
    digits = BYTES[:, :28, :28]
    assert (corrupt(digits, "translation", 3) == np.roll(digits, 6, axis=2)).all()
