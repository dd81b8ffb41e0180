"""Images that come in groups, such as a patient's or a video's, are not independent evidence."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

import est_cert
from est_cert._base.groups import design_effect
from est_cert.calibration import CALIBRATORS, FeatureAwareCalibration, ShiftAwareCalibration

N_CLASSES = 5


def shots(rng, n_rows, size, alike, width=48):
    """Logits, features, labels and groups. The noise of a group's rows is correlated."""
    groups = np.arange(n_rows) // size
    y = rng.integers(N_CLASSES, size=n_rows)[groups]
    shared, own = rng.normal(size=(2, n_rows, width))
    noise = alike**0.5 * shared[groups] + (1 - alike) ** 0.5 * own
    features = 2.2 * np.eye(N_CLASSES, width)[y] + noise
    return 4 * features[:, :N_CLASSES], features, y, groups


@pytest.mark.parametrize("alike", [0, 0.3, 1])
def test_the_design_effect_is_kishs(alike):
    _, features, y, groups = shots(np.random.default_rng(0), 400, 8, alike, width=500)
    residuals = features - np.array([features[y == k].mean(axis=0) for k in range(N_CLASSES)])[y]
    assert design_effect(residuals, groups, N_CLASSES) == pytest.approx(1 + 7 * alike, rel=0.12)
    assert design_effect(residuals, np.arange(400), N_CLASSES) == pytest.approx(1)


@pytest.mark.parametrize("key", ["temperature", "feature_aware"])
def test_the_estimates_interval_holds_for_patients(key):
    held = []
    for rng in map(np.random.default_rng, range(40)):
        (old, features, y, groups), (new, new_features, new_y, _) = (
            shots(rng, 300, 5, 0.9) for _ in range(2)
        )
        if key == "temperature":
            features = new_features = None
        fitted = CALIBRATORS[key](from_logits=True).fit(old, y, groups=groups, features=features)
        estimate = fitted.estimate_accuracy(new, features=new_features)
        held.append(estimate.low <= np.mean(new.argmax(axis=1) == new_y) <= estimate.high)
    assert np.mean(held) >= 0.95


@pytest.mark.parametrize("key", ["vector", "dirichlet"])
def test_cross_validation_does_not_learn_the_patients_by_heart(key):
    losses = []
    for rng in map(np.random.default_rng, range(6)):
        (old, _, y, groups), (new, _, new_y, _) = shots(rng, 600, 10, 0.95), shots(rng, 3000, 1, 0)
        fits = [
            CALIBRATORS[one](from_logits=True).fit(old, y, groups=units)
            for one, units in [("temperature", None), (key, groups), (key, None)]
        ]
        losses.append([log_loss(new_y, fit.predict_proba(new)) for fit in fits])
    plain, with_groups, without = np.mean(losses, axis=0)
    assert with_groups < plain + 0.03 < without


@pytest.mark.parametrize(
    ("fit_size", "alike", "told"),
    [(5, 0.5, np.arange(600) // 5), (5, 0.95, None), (5, 0.95, np.arange(600)), (1, 0.95, None)],
)
def test_groups_or_near_copies_are_no_shift(fit_size, alike, told, tmp_path):
    for rng in map(np.random.default_rng, range(5)):
        old, features, y, _ = shots(rng, 600, fit_size, alike)
        FeatureAwareCalibration(from_logits=True).fit(old, y, groups=told, features=features).save(
            tmp_path / "saved"
        )
        fitted = est_cert.load(tmp_path / "saved")
        new, features, _, _ = shots(rng, 200, 5, alike)
        adapted = fitted.adapted_to(new, features=features)
        assert not adapted.is_shifted_
        assert adapted.predict_confidence(new, features=features) == pytest.approx(
            fitted.predict_confidence(new)
        )
        assert fitted.adapted_to(new, features=features + 0.6).is_shifted_


def test_strangers_that_lie_close_in_narrow_features_hide_no_shift():
    rng = np.random.default_rng(0)
    y, new_y = rng.integers(2, size=(2, 2000))
    old, new = (rng.normal(size=(2000, 3)) + np.outer(one, [3, 0, 0]) for one in (y, new_y))
    fitted = FeatureAwareCalibration(from_logits=True).fit(old[:, 0] - 1.5, y, features=old)
    assert fitted.adapted_to(new[:, 0] - 1.5, features=new + np.array([0, 0.3, 0])).is_shifted_


@pytest.mark.usefixtures("few_simulated_batches")
def test_shift_aware_counts_patients():
    old, _, y, groups = shots(rng := np.random.default_rng(0), 2000, 10, 0.9)
    shifted = {("noise", 3): old / 2 + 2 * rng.normal(size=old.shape)}
    batches = [shots(rng, 400, 10, 0.9)[0] for _ in range(20)]
    told, untold = (
        ShiftAwareCalibration(from_logits=True).fit(old, y, groups=units, shifted=shifted)
        for units in (groups, None)
    )
    assert sum(told.adapted_to(new).is_shifted_ for new in batches) <= 2
    assert sum(untold.adapted_to(new).is_shifted_ for new in batches) >= 15
    assert all(told.adapted_to(new / 2).is_shifted_ for new in batches)


def test_the_group_size_is_saved_and_a_new_fit_forgets_it(tmp_path):
    old, _, y, groups = shots(np.random.default_rng(0), 100, 5, 0.9)
    CALIBRATORS["temperature"](from_logits=True).fit(old, y, groups=groups).save(tmp_path / "saved")
    fitted = est_cert.load(tmp_path / "saved")
    assert fitted.group_size_ == 5 and fitted.fit(old, y).group_size_ == 1
    with pytest.raises(ValueError, match="groups must have one value for each of the 100 rows"):
        fitted.fit(old, y, groups=groups[1:])
