import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

import est_cert
from est_cert.calibration import ForeignDetector
from est_cert.calibration._foreign import Familiar
from tests.support import Clusters


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_it_flags_the_stated_share_of_ordinary_images_and_most_of_a_new_class(share, tmp_path):
    world, known = Clusters(6, gap=6), [1, 1, 1, 1, 1, 0]
    ForeignDetector(false_alarms=share).fit(*world.draw(2000, mix=known)[1:]).save(tmp_path / "f")
    detector = est_cert.load(tmp_path / "f")
    assert detector.is_foreign(world.draw(5000, mix=known)[1]).mean() == pytest.approx(
        share, rel=0.25
    )
    assert detector.is_foreign(world.draw(500, mix=np.eye(6)[5])[1]).mean() > 0.9


def test_its_signs_equal_the_dense_formulas():
    (_, old, y), (_, new, _) = (world := Clusters(3, width=12)).draw(200), world.draw(9, shift=1)
    rows, centres = (
        normalize(old),
        np.array([normalize(old)[y == k].mean(axis=0) for k in range(3)]),
    )
    scatter = (rows - centres[y]).T @ (rows - centres[y])
    metric = np.linalg.inv(scatter / (np.trace(scatter) / 12) + np.eye(12))
    distances = cdist(normalize(new), centres, "mahalanobis", VI=metric).min(axis=1) ** 2
    white = [
        (one - rows.mean(axis=0)) @ np.linalg.cholesky(metric) for one in (normalize(new), centres)
    ]
    cosines = (1 - cdist(*white, "cosine")).max(axis=1)
    np.testing.assert_allclose(Familiar.fit(old, y).signs(new).T, [distances, -cosines], atol=1e-3)


@pytest.mark.parametrize(("n_frames", "jitter"), [(4, 0.0), (15, 0.1), (6, 0.4)])
def test_frames_of_one_scene_count_once_in_any_order(n_frames, jitter):
    _, scenes, y = (world := Clusters(5, width=200, gap=8)).draw(120)
    rows = world.rng.permutation(120 * n_frames) % 120
    frames = scenes[rows] + jitter * world.rng.normal(size=(len(rows), 200))
    detector = ForeignDetector().fit(frames, y[rows])
    assert 0.005 < detector.is_foreign(world.draw(3000)[1]).mean() < 0.1


@pytest.mark.parametrize("width", [2, 3])
def test_close_images_in_few_features_still_get_a_threshold(width):
    world = Clusters(2, width=width, gap=8)
    detector = ForeignDetector().fit(*world.draw(1000)[1:])
    assert detector.is_foreign(world.draw(3000)[1]).mean() < 0.08


def test_a_class_of_one_image_does_not_give_that_image_away():
    _, features, y = Clusters(3, width=200).draw(300)
    y[0] = 3
    familiar = Familiar.fit(features, y)
    assert (normalize(familiar.centres) @ normalize([features[0] - features.mean(0)]).T).max() < 0.4


@pytest.mark.parametrize("n_foreign", [0, 100])
def test_adapting_learns_a_new_source_and_not_the_foreign_images_in_it(n_foreign):
    world, known = Clusters(6, gap=14), [1, 1, 1, 1, 1, 0]
    detector = ForeignDetector().fit(*world.draw(1000, mix=known)[1:])

    def new(n_rows, mix):
        return world.draw(n_rows, mix=mix)[1] + world.rng.normal(size=(n_rows, 32))

    adapted = detector.adapted_to(np.vstack([new(500, known), new(n_foreign + 1, np.eye(6)[5])]))
    ordinary = new(2000, known)
    assert detector.is_foreign(ordinary).mean() > 0.5 and adapted.is_foreign(ordinary).mean() < 0.08
    assert adapted.is_foreign(new(500, np.eye(6)[5])).mean() > 0.9
    again = adapted.adapted_to(world.draw(1000, mix=known)[1])
    assert again.threshold_ == pytest.approx(detector.threshold_, abs=0.3)


def test_adapting_moves_the_classes_so_that_it_still_sees_what_is_nearer_to_the_old_ones():
    world = Clusters(5, gap=6)
    detector, move = ForeignDetector().fit(*world.draw(1000)[1:]), 4 * world.rng.normal(size=32)
    adapted = detector.adapted_to(world.draw(400)[1] + move)
    assert adapted.is_foreign(world.draw(2000)[1] + move).mean() < 0.08
    assert adapted.is_foreign(world.rng.normal(size=(200, 32))).mean() > 0.8


def test_too_few_images_for_the_share_is_an_error_that_says_how_many():
    _, features, y = Clusters(2).draw(30)
    with pytest.raises(ValueError, match="needs 99 of them, but had 30"):
        ForeignDetector(false_alarms=0.01).fit(features, y).is_foreign(features)
