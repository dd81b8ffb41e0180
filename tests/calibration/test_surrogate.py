import numpy as np
import pytest
from scipy.special import softmax

from est_cert.calibration import SurrogateCalibration
from tests.support import SimulatedNetwork


def test_both_formulas_on_a_case_worked_by_hand():
    # All labels are 1, so a sigmoid output is right when it is above one half.
    def rows(confidence, n_right, n_rows):
        return [confidence] * n_right + [1 - confidence] * (n_rows - n_right)

    clean = rows(0.875, 7, 10) + rows(0.9375, 9, 10)
    foggy = rows(0.625, 8, 20)
    paper = SurrogateCalibration(n_bins=2).fit(clean, [1] * 20, shifted={("fog", 1): foggy})

    # Each set has two bins of equal mass, which meet midway between the neighbouring values.
    # Clean:  [0, 0.90625] is 70% right, and the rest 90%.
    # Pooled: [0, 0.75] is 40% right, and the rest 80%.
    def weighted(*widths_and_accuracies):
        widths, accuracies = np.transpose(widths_and_accuracies)
        return np.average(accuracies, weights=0.5 / widths)

    queries = [0.6, 0.8, 0.95]
    expected = [
        weighted((0.90625, 0.7), (0.75, 0.4)),
        weighted((0.90625, 0.7), (0.25, 0.8)),
        weighted((0.09375, 0.9), (0.25, 0.8)),
    ]
    np.testing.assert_allclose(paper.predict_confidence(queries), expected)

    np.testing.assert_allclose(paper.mean_confidences_, [0.90625, 0.765625])
    sure, unsure = paper.adapted_to([0.84]), paper.adapted_to([0.83])
    assert (sure.chosen_set_, unsure.chosen_set_) == (("clean", 0), ("fog", 1))
    np.testing.assert_allclose(sure.predict_confidence(queries), [0.7, 0.7, 0.9])
    np.testing.assert_allclose(unsure.predict_confidence(queries), [0.4, 0.8, 0.8])


def test_saturated_and_tied_outputs():
    y = np.arange(200) % 4
    clean, shifted = np.eye(4)[np.where(np.arange(200) < 180, y, (y + 1) % 4)], np.eye(4)[0 * y]
    paper = SurrogateCalibration().fit(clean, y, shifted={("a", 1): shifted})
    assert paper.predict_confidence(clean[:1]) == pytest.approx((0.9 + 0.575) / 2)


def test_top_k_confidence_matches_top_k_accuracy():
    network = SimulatedNetwork(20, signal=1.5)
    y, new_y = network.labels(3000), network.labels(3000)
    paper = SurrogateCalibration(top_k=5, from_logits=True)
    paper.fit(network.logits(y), y, shifted=network.shifted(y))
    logits = network.logits(new_y)
    hits = (np.argsort(-logits)[:, :5] == new_y[:, None]).any(axis=1)
    confidence = paper.adapted_to(logits).predict_top_k_confidence(logits)
    assert confidence.mean() == pytest.approx(hits.mean(), abs=0.04)


def test_a_temperature_for_each_set():
    y, clean, foggy = [0] * 100, [[1, 0]] * 90 + [[0, 1]] * 10, [[1, 0]] * 60 + [[0, 1]] * 40
    paper = SurrogateCalibration(per_set="temperature")
    paper.fit(softmax(clean, axis=1), y, shifted={("fog", 1): softmax(foggy, axis=1)})
    np.testing.assert_allclose(paper.temperatures_, 1 / np.log([9, 3]), rtol=1e-6)


@pytest.mark.parametrize(
    ("shifted", "cause"),
    [({}, "at least one"), ({"fog": [0.5] * 4}, "Keys"), ({("fog", 1): [0.5] * 3}, "row for row")],
)
def test_bad_shifted_sets_are_explained(shifted, cause):
    with pytest.raises(ValueError, match=cause):
        SurrogateCalibration().fit([0.9] * 4, [1, 1, 1, 0], shifted=shifted)
