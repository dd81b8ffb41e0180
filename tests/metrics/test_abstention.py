import numpy as np
import pytest

from est_cert.metrics import abstention_threshold, risk_coverage_curve


def test_the_curve_and_its_area_match_a_loop():
    rng = np.random.default_rng(0)
    confidence = rng.random(200)
    correct = rng.random(200) < confidence
    risks = [1 - correct[confidence >= line].mean() for line in np.sort(confidence)[::-1]]
    curve = risk_coverage_curve(correct, confidence)
    np.testing.assert_allclose(curve.risk, risks, atol=1e-12)
    assert curve.area == pytest.approx(np.mean(risks))


def test_a_constant_confidence_gains_nothing():
    assert risk_coverage_curve([1, 1, 1, 0], [0.7] * 4).area == pytest.approx(0.25)


def test_the_bound_holds_as_often_as_promised():
    # With calibrated uniform confidences, the true error above a threshold t is (1 - t) / 2.
    rng, errors = np.random.default_rng(0), []
    for _ in range(300):
        confidence = rng.random(2000)
        line = abstention_threshold(rng.random(2000) < confidence, confidence, max_error=0.2)
        errors.append((1 - line.threshold) / 2)
    assert np.mean(np.array(errors) > 0.2) <= 0.05
    assert np.mean(errors) > 0.13  # and it isn't bought by refusing nearly everything


@pytest.mark.parametrize("levels", [[1.0], [0.5, 0.9, 1.0], np.linspace(0.999, 1, 999)])
@pytest.mark.parametrize(("n_rows", "max_error"), [(15, 0.4), (70, 0.1), (700, 0.01)])
def test_an_error_just_too_high_is_seldom_certified(levels, n_rows, max_error):
    rng = np.random.default_rng(0)
    draws = (
        (rng.random(n_rows) > 1.01 * max_error, rng.choice(levels, n_rows)) for _ in range(100)
    )
    lines = [abstention_threshold(*rows, max_error=max_error) for rows in draws]
    assert np.mean([line.coverage > 0 for line in lines]) <= 0.05


def test_too_few_rows_certify_nothing():
    line = abstention_threshold([1] * 20, np.linspace(0.5, 1, 20), max_error=0.01)
    assert (line.threshold, line.coverage) == (np.inf, 0)
