from dataclasses import replace
from functools import cache

import keras
import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis
from scipy.special import expit, softmax

from est_cert import CalibratedModel
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import pixel_statistics
from est_cert.calibration import TemperatureScaling
from est_cert.calibration._shift_aware._calibrator import ImageTemperature, _fit_distance
from est_cert.corruptions import corrupt
from tests.support import SimulatedNetwork, calibrated_cnn, digits, trained_cnn, with_pixel_strength

TEST = digits().test


def outputs_of(scores, statistics, from_logits=True):
    return replace(Outputs.read(scores, from_logits), pixel_statistics=statistics)


@cache
def simulated(overconfidence, clean_spread=1.0):
    """Shifted images lie far out, and their logits are too large by this factor."""
    network, rng = SimulatedNetwork(5, signal=1.5), np.random.default_rng(0)
    y = network.labels(3000)
    clean = network.logits(y)
    usual = rng.normal(size=(3000, 6)) * clean_spread ** rng.normal(size=(3000, 1))
    far = outputs_of(overconfidence * network.logits(y), usual + 1000)
    temperature = TemperatureScaling(from_logits=True).fit(clean, y).temperature_
    return ImageTemperature.fit(temperature, outputs_of(clean, usual), y, [far]), clean, usual


@pytest.mark.parametrize(("overconfidence", "strength"), [(1.5, 0.5), (1, 0), (0.5, 0)])
def test_the_strength_undoes_a_known_overconfidence_and_never_sharpens(overconfidence, strength):
    assert simulated(overconfidence)[0].strength == pytest.approx(strength, abs=0.1)


def test_clean_images_lose_at_most_a_point_of_confidence():
    softening, clean, usual = simulated(8, clean_spread=2.0)
    before, after = (
        softmax(logits, axis=1).max(axis=1)
        for logits in (clean, softening.soften(outputs_of(clean, usual)).logits)
    )
    assert np.mean(before - after) == pytest.approx(0.01, abs=0.001)
    assert np.mean(before == after) == pytest.approx(0.8, abs=0.01)


def test_a_rows_own_distance_is_that_from_the_other_rows():
    rows = 100 * np.random.default_rng(0).normal(size=(30, 8))
    naive = []
    for index, row in enumerate(rows):
        others = np.delete(rows, index, axis=0)
        naive.append(mahalanobis(row, others.mean(axis=0), np.linalg.inv(np.cov(others.T))) ** 2)
    np.testing.assert_allclose(_fit_distance(rows)[2], naive / np.quantile(naive, 0.8), rtol=1e-4)


@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 4)])
def test_probabilities_and_logits_soften_alike(shape):
    softening, logits = simulated(1.5)[0], np.random.default_rng(0).normal(size=shape)
    to_proba = expit if logits.size == 7 else lambda values: softmax(values, axis=1)
    far = np.full((7, 6), 1000.0)
    expected = logits / (1 + softening.strength)
    for given in (outputs_of(logits, far), outputs_of(to_proba(logits), far, False)):
        softened = softening.soften(given)
        np.testing.assert_allclose(softened.finish(softened.proba()), to_proba(expected))


def test_the_statistics_of_stripes_have_a_closed_form():
    stripes = np.tile(np.uint8([0, 255]), (1, 16, 8))
    mean, deviation, gradient = pixel_statistics(stripes)[0, :3]
    assert (mean, np.exp(deviation), np.exp(gradient)) == pytest.approx((0.5, 0.5, 1), abs=0.003)


@pytest.mark.parametrize("shape", [(8, 8), (9, 13, 1), (33, 8, 3)])
def test_the_statistics_are_finite_and_ignore_the_pixel_scale(shape):
    images = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    images[0] = 0
    statistics = pixel_statistics(images)
    assert np.isfinite(statistics).all()
    np.testing.assert_allclose(pixel_statistics(images / 127.5 - 1, (-1, 1)), statistics, atol=1e-3)


def test_too_small_an_image_is_refused():
    with pytest.raises(ValueError, match="at least 8 px"):
        pixel_statistics(np.zeros((2, 7, 20, 3)))


def test_a_lone_image_is_judged_by_its_pixels_until_the_model_is_adapted():
    model = with_pixel_strength(calibrated_cnn("shift_aware"), 1.0)
    noisy = corrupt(TEST.x, "impulse_noise", 5, seed=0)
    scaled, own = (
        model.calibrator_.predict_confidence(model.scores(noisy)),
        model.predict_confidence(noisy),
    )
    assert (own <= scaled + 1e-9).all()
    assert own.mean() < scaled.mean() - 0.01
    np.testing.assert_allclose(model.predict_confidence(noisy[3:4]), own[3:4], atol=1e-5)
    adapted = model.adapted_to(noisy)
    expected = adapted.calibrator_.predict_confidence(model.scores(noisy))
    assert (adapted.predict_confidence(noisy) == expected).all()
    with pytest.warns(UserWarning, match="at least 10 images, but got 9"):
        model.adapted_to(noisy[:9])


@pytest.mark.filterwarnings("ignore:The corruption")
@pytest.mark.usefixtures("few_simulated_batches")
def test_images_of_another_size_are_not_taken_for_degraded_ones():
    layers = [keras.Input((None, None, 1)), keras.layers.Resizing(8, 8), trained_cnn()]
    model = CalibratedModel(keras.Sequential(layers), method="shift_aware", corruption="rotation")
    model.fit(*digits().calibration)
    model = with_pixel_strength(model, 1.0)
    larger = TEST.x.repeat(2, axis=1).repeat(2, axis=2)
    with pytest.warns(UserWarning, match=r"shape \(16, 16, 1\).*plain temperature scaling"):
        confidence = model.predict_confidence(larger)
    assert (confidence == model.calibrator_.predict_confidence(model.scores(larger))).all()
    assert model.to_keras().input.shape == (None, 8, 8, 1)
