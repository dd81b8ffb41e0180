"""Temperature scaling and the binned errors."""

import subprocess
import sys

import numpy as np
import torch
from netcal.metrics import ECE
from probmetrics.calibrators import get_calibrator
from probmetrics.distributions import CategoricalLogits
from scipy.special import log_softmax, softmax
from sklearn.calibration import (
    _TemperatureScaling,
)  # the fit, without CalibratedClassifierCV's cost
from torchmetrics.functional.classification import multiclass_calibration_error

from est_cert.calibration import TemperatureScaling
from est_cert.metrics import adaptive_expected_calibration_error, expected_calibration_error
from scripts.benchmarks.timing import agreement, overconfident_logits, peak_megabytes, race, report


def temperature(n_rows: int, n_classes: int) -> None:
    logits, labels = overconfident_logits(n_rows, n_classes)

    def ours() -> float:
        return TemperatureScaling(from_logits=True).fit(logits, labels).temperature_

    def scikit_learn() -> float:
        return 1 / float(_TemperatureScaling().fit(logits, labels).beta_)

    def probmetrics() -> float:
        calibrator = get_calibrator("temp-scaling")
        calibrator.fit_torch(CategoricalLogits(torch.from_numpy(logits)), torch.from_numpy(labels))
        return 1 / float(calibrator.invtemp_)

    def nll(value: float) -> float:
        return -log_softmax(logits / np.float64(value), axis=1)[np.arange(n_rows), labels].mean()

    peers = {"scikit-learn": scikit_learn} | (
        {"probmetrics": probmetrics} if n_classes < 100 else {}
    )
    times, found = race(ours, *peers.values(), rounds=3 if n_classes > 100 else 15)
    memory = f"; {peak_megabytes(ours):.1f} MB beside the input's {logits.nbytes / 1e6:.1f}"
    for name, seconds, theirs in zip(peers, times[1:], found[1:]):
        check = agreement("NLL", nll(found[0]), nll(theirs), 1e-6) + memory * (n_classes > 100)
        report(f"Temperature fit, {n_rows:,} x {n_classes:,}", name, times[0], seconds, check)


def binned_error(n_rows: int, n_classes: int) -> None:
    logits, labels = overconfident_logits(n_rows, n_classes)
    proba = softmax(logits, axis=1)
    tensors = torch.from_numpy(proba), torch.from_numpy(labels)

    def bare_numpy() -> float:
        top = proba.argmax(axis=1)
        confidence = proba[np.arange(n_rows), top]
        bins = np.minimum((confidence * 15).astype(int), 14)
        return np.abs(np.bincount(bins, (top == labels) - confidence)).sum() / n_rows

    peers = {
        "netcal": lambda: ECE(15).measure(proba, labels),
        "torchmetrics": lambda: float(multiclass_calibration_error(*tensors, n_classes, 15)),
    }
    if n_classes < 100:
        peers["NumPy, no checks"] = bare_numpy
    times, found = race(lambda: expected_calibration_error(labels, proba), *peers.values())
    for name, seconds, theirs in zip(peers, times[1:], found[1:]):
        # torchmetrics sums in float32, which over a million rows costs it some digits.
        check = agreement("ECE", found[0], theirs, 2e-3 if name == "torchmetrics" else 1e-6)
        work = f"ECE, {n_rows:,} x {n_classes:,}"
        report(work, name, times[0], seconds, check, cost=name.startswith("NumPy"))


def adaptive_error(n_rows: int) -> None:
    rng = np.random.default_rng(0)
    confidence = rng.beta(5, 1, n_rows)
    correct = rng.random(n_rows) < confidence - 0.05
    times, found = race(
        lambda: adaptive_expected_calibration_error(correct, confidence),
        lambda: np.argsort(confidence, kind="stable"),
    )
    check = agreement("the built-in gap", found[0], 0.05, 2e-3)
    report(f"AECE, {n_rows:,} rows", "one stable sort", times[0], times[1], check, cost=True)


def start_up() -> None:
    def python(code: str) -> bytes:
        return subprocess.check_output([sys.executable, "-c", code])

    loaded = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
    for work, code in (
        ("`est-cert --help`", "from est_cert.cli import main; main(['--help'])"),
        ("`import est_cert.metrics`", "import est_cert.metrics"),
    ):
        times, found = race(lambda code=code: python(loaded + code), lambda: python("import numpy"))  # type: ignore[misc]
        assert not {b"tensorflow", b"keras", b"sklearn"} & set(found[0].split())
        report(
            work, "`import numpy`", times[0], times[1], "no TensorFlow or scikit-learn", cost=True
        )


if __name__ == "__main__":
    temperature(25_000, 1000)
    temperature(10_000, 10)
    binned_error(1_000_000, 10)
    binned_error(50_000, 1000)
    adaptive_error(1_000_000)
    start_up()
