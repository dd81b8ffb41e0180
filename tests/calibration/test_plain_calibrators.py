import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.isotonic import IsotonicRegression
from sklearn.model_selection import GridSearchCV

from est_cert.calibration import HistogramBinning, IsotonicCalibration, TemperatureScaling
from tests.support import overconfident


def nll(logits, y, temperature):
    return -log_softmax(logits.astype(float) / temperature, axis=1)[np.arange(len(y)), y].mean()


def test_temperatures_in_closed_form():
    scaling = TemperatureScaling(from_logits=True).fit([[1, 0]] * 100, [0] * 90 + [1] * 10)
    assert scaling.temperature_ == pytest.approx(1 / np.log(9), abs=1e-6)
    for shape in ((100,), (100, 1)):
        scores = np.full(shape, 0.99)
        scaling = TemperatureScaling().fit(scores, [1] * 80 + [0] * 20)
        assert scaling.temperature_ == pytest.approx(np.log(99) / np.log(4), abs=1e-6)
        np.testing.assert_allclose(scaling.predict_proba(scores), np.full(shape, 0.8), strict=True)


@pytest.mark.parametrize(
    ("n_rows", "n_classes", "temperature", "dtype"),
    [(50, 3, 1, "f8"), (800, 2, 0.02, "f4"), (900, 10, 150, "f8"), (30_000, 100, 3, "f4")],
)
def test_the_solver_reaches_scipys_minimum(n_rows, n_classes, temperature, dtype):
    logits, y = overconfident(n_rows, n_classes, temperature)
    logits = logits.astype(dtype)
    start = np.log(temperature)
    best = minimize_scalar(
        lambda t: nll(logits, y, np.exp(t)), (start - 0.1, start + 0.1), tol=1e-5
    )
    found = TemperatureScaling(from_logits=True).fit(logits, y).temperature_
    assert found == pytest.approx(np.exp(best.x), rel=1e-3)
    assert nll(logits, y, found) <= min(best.fun + 1e-8, nll(logits, y, 1))


@pytest.mark.parametrize(
    ("logits", "y"),
    [([[3, 0], [0, 3]], [0, 1]), ([[3, 0], [0, 3]], [1, 0]), ([[1, 1], [2, 2]], [0, 1])],
)
def test_data_that_cannot_determine_the_temperature(logits, y):
    with pytest.warns(UserWarning, match="cannot determine"):
        scaling = TemperatureScaling(from_logits=True).fit(logits, y)
    assert 0.001 <= scaling.temperature_ <= 1000


def test_histogram_bins_give_their_accuracy():
    scores = [[0.6, 0.4]] * 20 + [[0.05, 0.95]] * 20
    binning = HistogramBinning().fit(scores, [0] * 11 + [1] * 9 + [1] * 20)
    low, high = binning.predict_confidence([[0.4, 0.6], [0.95, 0.05]])
    assert low == pytest.approx(0.55)
    assert 0.95 < high < 1  # every row of this bin was right


def test_isotonic_follows_scikit_learn():
    logits, y = overconfident()
    proba = softmax(logits, axis=1)
    theirs = IsotonicRegression().fit_transform(proba.max(axis=1), proba.argmax(axis=1) == y)
    ours = IsotonicCalibration().fit(proba, y).predict_confidence(proba)
    inside = (theirs > 0.1) & (theirs < 0.9)  # at the ends, ours stays short of certainty
    np.testing.assert_allclose(ours[inside], theirs[inside], atol=1e-6)


def test_good_scores_at_the_bound_are_not_blamed_on_chance():
    logits, y = overconfident(500)
    with pytest.warns(UserWarning, match="accurate, but .* logits are huge"):
        TemperatureScaling(from_logits=True).fit(1e4 * logits, y)
    with pytest.warns(UserWarning, match="no better than chance"):
        TemperatureScaling(from_logits=True).fit(-logits, y)


@pytest.mark.parametrize("column", [slice(None), 1])
def test_probabilities_passed_as_logits_are_refused(column):
    logits, y = overconfident(500, 2)
    scaling = TemperatureScaling(from_logits=True)
    scaling.fit(log_softmax(logits, axis=1)[:, column], y).evaluate(logits[:, column], y)
    for call in (scaling.evaluate, scaling.fit):
        with pytest.raises(ValueError, match="look like probabilities"):
            call(softmax(logits, axis=1)[:, column], y)
    assert scaling.predict(logits[:, column]).shape == y.shape  # a refused fit leaves the old one


@pytest.mark.filterwarnings("ignore:These data cannot determine")
def test_weights_count_as_copies_where_no_row_is_wrong():
    logits, counts = overconfident(20)[0] / 20, np.arange(20) % 4
    copies, scaling = logits.repeat(counts, axis=0), TemperatureScaling(from_logits=True)
    expected = scaling.fit(copies, copies.argmax(axis=1)).temperature_
    scaling.fit(logits, logits.argmax(axis=1), sample_weight=counts)
    assert scaling.temperature_ == pytest.approx(expected) and expected < 1


def test_a_grid_search_takes_a_calibrator():
    search = GridSearchCV(
        HistogramBinning(from_logits=True), {"n_bins": [1, 10]}, scoring="neg_log_loss"
    )
    assert search.fit(*overconfident()).best_params_ == {"n_bins": 10}


def test_a_masked_class_changes_nothing():
    logits, y = overconfident(300)
    masked = np.c_[logits / 9, np.full(300, np.finfo("f4").min)].astype("f4")
    scaling = TemperatureScaling(from_logits=True)
    expected = scaling.fit(logits / 9, y).temperature_
    with np.errstate(over="ignore"):
        assert scaling.fit(masked, y).temperature_ == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", [HistogramBinning, IsotonicCalibration])
def test_rows_that_are_all_right_get_half_an_imagined_mistake(kind):
    fitted = kind().fit(np.linspace(0.6, 0.99, 49), np.ones(49))
    assert fitted.predict_confidence([0.7, 0.999]) == pytest.approx(1 - 0.5 / 50)
