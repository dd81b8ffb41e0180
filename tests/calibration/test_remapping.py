"""Platt scaling, vector scaling and Dirichlet calibration."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.linear_model import LogisticRegression

from est_cert.calibration import (
    DirichletCalibration,
    PlattScaling,
    TemperatureScaling,
    VectorScaling,
)
from est_cert.calibration._dirichlet import LinearMap, Rows
from tests.support import overconfident

LINEAR = pytest.mark.parametrize("kind", [VectorScaling, DirichletCalibration])


def nll(kind, held_out, new):
    return kind(from_logits=True).fit(*held_out).evaluate(*new)["nll"]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_platt_follows_scikit_learn(scale):
    logits, y = overconfident(500, 2)
    odds, weights = logits[:, 1] - logits[:, 0] + 3, np.random.default_rng(0).uniform(1, 3, 500)
    platt = PlattScaling(from_logits=True).fit(scale * odds, y, sample_weight=weights)
    theirs = _sigmoid_calibration(odds, y, weights)
    np.testing.assert_allclose([-platt.slope_ * scale, -platt.intercept_], theirs, rtol=1e-4)


def test_platt_on_degenerate_rows():
    assert PlattScaling().fit([0.9] * 8, [1] * 4 + [0] * 4).predict_proba([0.9]) == pytest.approx(
        0.5
    )
    separable = PlattScaling().fit([0.0] * 8 + [1.0] * 8, [0] * 8 + [1] * 8)
    np.testing.assert_allclose(separable.predict_proba([0.0, 1.0]), [0.1, 0.9])
    with pytest.warns(UserWarning, match="Every row is of class 0"):
        assert PlattScaling().fit([0.1, 0.2], [0, 0]).predict_proba([0.7]) == pytest.approx(0.7)
    with pytest.raises(ValueError, match="two classes, but there are 5"):
        PlattScaling(from_logits=True).fit(*overconfident(50))


def test_with_many_rows_dirichlet_is_logistic_regression_on_log_probabilities():
    logits, y = overconfident(20_000, 3)
    logits = logits @ [[1, 0.6, 0], [0, 0.7, 0], [-0.5, 0, 1]] + [1, 0, -1]
    features = log_softmax(logits, axis=1)
    theirs = LogisticRegression(C=1e6, tol=1e-8).fit(features, y).predict_proba(features)
    ours = DirichletCalibration(from_logits=True).fit(logits, y).predict_proba(logits)
    assert np.abs(ours - theirs).mean() < 0.003


def test_vector_scaling_finds_the_map_that_drew_the_labels():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (20_000, 4))
    truth = log_softmax(logits, axis=1) * [0.3, 0.5, 0.7, 1] + [0, 1, 0, -1]
    y = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    vector = VectorScaling(from_logits=True).fit(logits, y)
    assert np.abs(vector.predict_proba(logits) - softmax(truth, axis=1)).mean() < 0.005


@pytest.mark.parametrize("n_columns", [2, 5])
def test_the_solver_leaves_no_slope_in_the_penalised_loss(n_columns):
    logits, y = overconfident(200, 3)
    x, penalties = log_softmax(logits, axis=1), np.array([2.0, 2, 7, 7, 7])[:n_columns]
    rows = Rows(x.T.copy(), y, np.ones(200))
    linear = LinearMap(rows)

    def loss(parameters):
        coef, intercept = linear.map_of(parameters)
        mapped = (x @ coef.T if coef.ndim == 2 else x * coef) + intercept
        fit = -log_softmax(mapped, axis=1)[np.arange(200), y].sum()
        return fit + np.sum(penalties * parameters**2) / 2

    found = linear.solve(rows, penalties, np.zeros((3, n_columns)), 1e-6)
    for step in 1e-5 * np.eye(found.size).reshape(-1, *found.shape):
        assert abs(loss(found + step) - loss(found - step)) / 2e-5 < 1e-3


@LINEAR
def test_few_rows_and_missing_classes_do_no_harm(kind):
    held_out, new = overconfident(600, 200), overconfident(3000, 200, seed=1)
    held_out = tuple(one[held_out[1] < 150] for one in held_out)
    with pytest.warns(UserWarning, match="of the 200 classes have no held-out row"):
        assert nll(kind, held_out, new) < nll(TemperatureScaling, held_out, new) + 0.01


@LINEAR
def test_a_masking_logit_does_no_harm(kind):
    logits, y = overconfident(1500)
    logits += np.arange(5)
    masked = np.where((logits == logits.min(1, keepdims=True)) & (np.eye(5)[y] == 0), -1e30, logits)
    assert nll(kind, (masked, y), (masked, y)) < nll(TemperatureScaling, (masked, y), (masked, y))


@LINEAR
def test_the_published_densenet(kind, data_folder):
    saved = np.load(data_folder / "predictions" / "cifar10_densenet40.npz")
    held_out, new = (saved["logits_val"], saved["labels_val"]), (saved["logits"], saved["labels"])
    assert nll(kind, held_out, new) <= 0.223
