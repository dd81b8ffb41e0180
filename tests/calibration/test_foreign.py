import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

import est_cert
from est_cert.calibration import ForeignDetector
from est_cert.calibration._familiar import Familiar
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
        (normalize(one) - rows.mean(axis=0)) @ np.linalg.cholesky(metric) for one in (new, old)
    ]
    cosines = np.sort(1 - cdist(*white, "cosine"), axis=1)[:, -3:].mean(axis=1)
    np.testing.assert_allclose(Familiar.fit(old, y).signs(new).T, [distances, -cosines], atol=1e-3)


def test_too_few_images_for_the_share_is_an_error_that_says_how_many():
    _, features, y = Clusters(2).draw(30)
    with pytest.raises(ValueError, match="needs 99 of them, but had 30"):
        ForeignDetector(false_alarms=0.01).fit(features, y).is_foreign(features)
