"""The calibrators that may change the class, and weighted fits. Each is judged on new rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from probmetrics.calibrators import get_calibrator
from probmetrics.distributions import CategoricalLogits
from scipy.special import expit
from sklearn.calibration import _SigmoidCalibration, _TemperatureScaling

from est_cert.calibration import CALIBRATORS, PerLabel, PlattScaling, TemperatureScaling
from est_cert.metrics import negative_log_likelihood
from scripts.benchmarks.timing import agreement, overconfident_logits, race, report


def linear_map(key: str, peer: str, n_rows: int, n_classes: int, rounds: int) -> None:
    logits, labels = overconfident_logits(2 * n_rows, n_classes)
    logits += np.random.default_rng(1).normal(0, 1, n_classes).astype(np.float32)
    (held_out, new), (y, new_y) = np.split(logits, 2), np.split(labels, 2)

    def probmetrics() -> Any:
        calibrator = get_calibrator(peer, **{f"{peer}_print_init_info": False})
        calibrator.fit_torch(CategoricalLogits(torch.from_numpy(held_out)), torch.from_numpy(y))
        return calibrator

    fit: Callable[..., Any] = CALIBRATORS[key]().set_params(from_logits=True).fit
    times, (ours, theirs) = race(partial(fit, held_out, y), probmetrics, rounds=rounds)
    proba = theirs.predict_proba_torch(CategoricalLogits(torch.from_numpy(new))).get_probs()
    nll, their_nll = ours.evaluate(new, new_y)["nll"], negative_log_likelihood(new_y, proba)
    # The penalties differ, so the fits do too. Ours must not be the worse by more than chance.
    agreement("NLL", max(nll, their_nll), their_nll, 0.01 * their_nll)
    work = f"{ours.titles[key]} fit, {n_rows:,} x {n_classes:,}"
    report(
        work, f"probmetrics ({peer})", times[0], times[1], f"NLL {nll:.4f} against {their_nll:.4f}"
    )


def sigmoids(n_rows: int, n_labels: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    odds = rng.normal(-1, 2, (n_rows, n_labels))
    return 2 * odds + 1, (rng.random(odds.shape) < expit(odds)).astype(int)


def platt(n_rows: int, n_labels: int) -> None:
    logits, y = sigmoids(n_rows, n_labels)

    def ours() -> list[Any]:
        if n_labels == 1:
            return [PlattScaling(from_logits=True).fit(logits, y)]
        return PerLabel(from_logits=True).fit(logits, y).calibrators_

    def scikit_learn() -> list[Any]:
        return [_SigmoidCalibration().fit(*pair) for pair in zip(logits.T, y.T)]

    (seconds, theirs), found = race(ours, scikit_learn)
    slopes = [one.slope_ for one in found[0]], [-one.a_ for one in found[1]]
    work = f"Platt fit, {n_rows:,} rows" + f" x {n_labels} labels" * (n_labels > 1)
    report(work, "scikit-learn", seconds, theirs, agreement("slope", slopes[0], slopes[1], 1e-4))


def weighted_temperature(n_rows: int, n_classes: int) -> None:
    logits, y = overconfident_logits(n_rows, n_classes)
    weights = np.random.default_rng(1).uniform(1, 3, n_rows)
    (seconds, theirs), found = race(
        lambda: TemperatureScaling(from_logits=True).fit(logits, y, sample_weight=weights),
        lambda: _TemperatureScaling().fit(logits, y, weights),
    )
    check = agreement("T", found[0].temperature_, 1 / float(found[1].beta_), 1e-3)
    work = f"Weighted temperature fit, {n_rows:,} x {n_classes:,}"
    report(work, "scikit-learn", seconds, theirs, check)


if __name__ == "__main__":
    platt(100_000, 1)
    platt(5000, 80)
    weighted_temperature(10_000, 10)
    linear_map("vector", "svs", 5000, 10, rounds=5)
    linear_map("dirichlet", "sms", 5000, 10, rounds=5)
    linear_map("vector", "svs", 5000, 100, rounds=2)
    linear_map("dirichlet", "sms", 5000, 100, rounds=2)
