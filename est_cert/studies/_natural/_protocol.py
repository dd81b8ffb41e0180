"""The figures of one source and one test set, from outputs alone."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import AccuracyEstimate, ConformalSets, TemperatureScaling
from est_cert.metrics import expected_calibration_error, foreign_auroc
from est_cert.studies._recalibrations import RECALIBRATION_NAMES, REGISTERED_WAYS, Recalibrations
from est_cert.studies._study import Record

N_LABELS, COVERAGE = 50, 0.9
_N_BINS = 10
_LOG_TEMPERATURES = (-7, 7)

TITLES = {name: RECALIBRATION_NAMES[name] for name in REGISTERED_WAYS} | {
    "witness": "Feature-aware, with the witness",
    "thresholded": "Average thresholded confidence",
    "temperature_labels": f"Temperature, on {N_LABELS} labels",
    "feature_aware_labels": f"Feature-aware, with {N_LABELS} labels",
    "witness_labels": f"Feature-aware, with the witness and {N_LABELS} labels",
    "oracle": "Temperature, on all the labels (an oracle)",
}


class Source:
    """All the methods, fitted on one domain. Features after the first are a witness's."""

    def __init__(self, held_out: Scored) -> None:
        self._held_out = held_out
        self._fits = {
            "feature_aware": Recalibrations(replace(held_out, clean=_own(held_out.clean)))
        }
        if len(held_out.clean.features) > 1:
            self._fits["witness"] = Recalibrations(held_out)
        self._sets = ConformalSets(from_logits=True).fit(held_out.clean, held_out.labels)

    def records(self, outputs: Outputs, labels: np.ndarray, seed: int) -> list[Record]:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            found = [*self._unlabelled(outputs, labels), *self._labelled(outputs, labels, seed)]
        return sorted(found, key=lambda row: list(TITLES).index(row["method"]))

    def _unlabelled(self, outputs: Outputs, labels: np.ndarray) -> Iterator[Record]:
        own = self._fits["feature_aware"]
        ways = [(name, name, own, _own(outputs)) for name in filter(own.can_fit, REGISTERED_WAYS)]
        if "witness" in self._fits:
            ways.append(("witness", "feature_aware", self._fits["witness"], outputs))
        for method, name, fits, seen in ways:
            predicted, confidence = fits.predictions(name, seen)
            record = _figures(method, predicted == labels, confidence)
            if name == "temperature":
                record |= _of_sets(self._sets, seen, labels)
            elif name in ("feature_aware", "shift_aware"):
                adapted = fits.calibrator(name).adapted_to(seen)
                record |= _of_sets(self._sets.adapted_to(seen, adapted), seen, labels)
                record |= _of_interval(adapted.estimate_accuracy(seen), predicted == labels)
                record["shifted"] = adapted.is_shifted_
            yield record
        yield _figures("thresholded", outputs.top == labels, self._thresholded(outputs))

    def _labelled(self, outputs: Outputs, labels: np.ndarray, seed: int) -> Iterator[Record]:
        """Each is judged on the images whose labels it has not seen, but for the oracle."""
        correct = outputs.top == labels
        oracle = TemperatureScaling(from_logits=True).fit(outputs, labels)
        yield _figures("oracle", correct, oracle.predict_confidence(outputs))
        if len(labels) < 2 * N_LABELS:
            return
        known, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [N_LABELS])
        refitted = TemperatureScaling(from_logits=True).fit(outputs[known], labels[known])
        confidence = refitted.predict_confidence(outputs[rest])
        yield _figures("temperature_labels", correct[rest], confidence)
        y = np.full(len(labels), -1)
        y[known] = labels[known]
        for name, fits in self._fits.items():
            seen = outputs if name == "witness" else _own(outputs)
            adapted = fits.calibrator("feature_aware").adapted_to(seen, y=y)
            yield (
                _figures(f"{name}_labels", correct[rest], adapted.predict_confidence(seen[rest]))
                | _of_interval(adapted.estimate_accuracy(seen, y=y), correct)
                | _of_sets(self._sets.adapted_to(seen, adapted, y), seen[rest], labels[rest])
            )

    def _thresholded(self, outputs: Outputs) -> np.ndarray:
        """Garg et al., "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance".

        That estimates only the accuracy, so the confidence is at the temperature that agrees.
        """
        clean, fits = self._held_out.clean, self._fits["feature_aware"]
        error_rate = np.mean(clean.top != self._held_out.labels)
        threshold = np.quantile(fits.confidence("temperature", clean), error_rate)
        accuracy = np.mean(fits.confidence("temperature", outputs) >= threshold)

        def excess(log_temperature: float) -> float:
            return 1 - outputs.doubt(np.exp(log_temperature)).mean() - accuracy

        ends = [excess(end) for end in _LOG_TEMPERATURES]
        nearest = _LOG_TEMPERATURES[np.abs(ends).argmin()]
        root = brentq(excess, *_LOG_TEMPERATURES) if ends[0] * ends[1] < 0 else nearest
        return 1 - outputs.doubt(np.exp(root))


def _own(outputs: Outputs) -> Outputs:
    return replace(outputs, features=outputs.features[:1])


def _figures(method: str, correct: np.ndarray, confidence: np.ndarray) -> Record:
    can_rank = 0 < correct.sum() < len(correct)
    return {
        "method": method,
        "accuracy": correct.mean(),
        "confidence": confidence.mean(),
        "ece": expected_calibration_error(correct, confidence, n_bins=_N_BINS, strategy="quantile"),
        "top_label_brier": np.mean((confidence - correct) ** 2),
        "accuracy_error": abs(confidence.mean() - correct.mean()),
        "auroc": foreign_auroc(confidence[correct], confidence[~correct]) if can_rank else None,
        **dict.fromkeys(("covered", "width", "set_coverage", "set_size", "shifted")),
    }


def _of_interval(estimate: AccuracyEstimate, correct: np.ndarray) -> Record:
    covered = bool(estimate.low <= correct.mean() <= estimate.high)
    return {"covered": covered, "width": estimate.high - estimate.low}


def _of_sets(sets: ConformalSets, outputs: Outputs, labels: np.ndarray) -> Record:
    members = sets.predict_set(outputs, COVERAGE)
    held = members[np.arange(len(labels)), labels]
    return {"set_coverage": held.mean(), "set_size": members.sum(axis=1).mean()}
