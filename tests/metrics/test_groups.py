"""With several images of a patient, the promises hold for new patients."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import binom

from est_cert.calibration import ConformalSets
from est_cert.metrics import abstention_threshold, bootstrap_interval, calibration_p_value
from tests.patients import screening, true_rates

SIZES = (30, 300, 3000)
pytestmark = pytest.mark.parametrize("layout", ["fives", "unequal"])


def runs(n_runs, n_rows, layout):
    rng = np.random.default_rng(0)
    return (screening(rng, n_rows, layout) for _ in range(n_runs))


def is_rare(failures, chance=0.05):
    return np.sum(failures) <= binom.isf(0.01, len(failures), chance)


@pytest.mark.parametrize("n_rows", SIZES)
def test_abstention(layout, n_rows):
    errors = []
    for y, proba, groups in runs(60, n_rows, layout):
        pair = (proba > 0.5) == y, np.maximum(proba, 1 - proba)
        right, kept = true_rates(
            abstention_threshold(*pair, max_error=0.1, groups=groups).threshold
        )
        errors.append((1 - kept) / (right + 1 - kept) if right else 0)
    assert is_rare(np.array(errors) > 0.1)
    assert n_rows < 3000 or np.mean(errors) > 0.05


@pytest.mark.parametrize("n_rows", SIZES)
def test_the_bootstrap(layout, n_rows):
    def accuracy(y, proba):
        return np.mean(y == (proba > 0.5))

    each = runs(25, n_rows, layout)
    low, high = np.transpose(
        [bootstrap_interval(accuracy, y, p, groups=g, n_resamples=100) for y, p, g in each]
    )
    assert is_rare((low > ndtr(1)) | (high < ndtr(1)))
    assert np.mean(high - low) < 4 / np.sqrt(n_rows)


@pytest.mark.parametrize("n_rows", SIZES)
def test_the_p_value(layout, n_rows):
    each = list(runs(80, n_rows, layout))
    assert is_rare([calibration_p_value(y, proba, groups=g) <= 0.05 for y, proba, g in each])
    if n_rows > 30:
        assert np.mean([calibration_p_value(y, p) <= 0.05 for y, p, _ in each[:20]]) > 0.15
        assert np.median([calibration_p_value(y, p**4, groups=g) for y, p, g in each[:9]]) < 0.05


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("n_rows", "coverage", "slack"), [(30, 0.3, 0.3), (300, 0.9, 0.06), (3000, 0.9, 0.01)]
)
def test_sets(layout, per_class, n_rows, coverage, slack):
    new_y, new, _ = screening(np.random.default_rng(1), 4000)
    covered = []
    for y, proba, groups in runs(60, n_rows, layout):
        if 0 < y.mean() < 1:
            sets = ConformalSets(score="lac", per_class=per_class).fit(proba, y, groups=groups)
            covered.append(sets.predict_set(new, coverage)[np.arange(4000), new_y].mean())
    noise = 2 * np.std(covered) / np.sqrt(60) + 0.008
    assert coverage - noise < np.mean(covered) < coverage + slack + noise


def test_sets_need_enough_groups(layout):
    y, proba, groups = next(runs(1, 30, layout))
    with pytest.raises(ValueError, match="at least 19 held-out groups, but the fit had the worth"):
        ConformalSets().fit(proba, y, groups=groups).predict_set(proba, 0.95)
