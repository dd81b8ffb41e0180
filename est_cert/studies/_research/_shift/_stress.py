"""The shift-aware calibrator on awkward batches; accuracy estimates; abstention under shift."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import entr

from est_cert._base.outputs import Outputs
from est_cert.metrics import abstention_threshold, risk_coverage_curve
from est_cert.studies._research._engine._tasks import Arrays, pack
from est_cert.studies._research._network_tasks import CLEAN
from est_cert.studies._research._shift._logits import CaseLogits, judge
from est_cert.studies._study import Record

N_BINS = 15
_CLEAN_DRAWS = 10  # there is one clean set, against dozens of shifted ones
_SKEW = 10
_WAYS = (
    *("none", "temperature", "single_image", "multi_image"),
    *("shift_aware", "shift_aware_stable", "shift_aware_single", "feature_aware"),
)

Batches = list[np.ndarray]


def stress_test(
    inputs: dict[str, Arrays], surrogate: str, tested: list[str], natural: list[str], seed: int
) -> Arrays:
    trial = _Trial(CaseLogits(inputs), surrogate, seed)
    logits = trial.logits
    results: dict[str, list[Record]] = {"batches": [], "accuracy": [], "abstention": []}
    sets = [("test", key, scores) for key, scores in logits.test_sets(tested)]
    sets += [(name, (CLEAN, 0), logits.clean(name)) for name in natural]
    for part, (corruption, severity), scores in sets:
        name = corruption if part == "test" else part
        where = {
            "images": "shifted" if severity else name,
            "corruption": name,
            "severity": severity,
        }
        correct = scores.top == logits.labels[part]
        for _ in range(_CLEAN_DRAWS if name == CLEAN else 1):
            for kind, batches in _batches(logits.labels[part], trial.rng, name == CLEAN):
                about = where | {"batch": kind}
                errors = trial.errors(corruption, scores, correct, batches)
                results["batches"] += [about | record for record in errors]
                results["accuracy"] += [
                    about | trial.estimates(corruption, scores, correct, batches)
                ]
        if part == "test":
            results["abstention"] += [where | row for row in trial.abstention(corruption, scores)]
    return pack(results | {"max_error": trial.max_error})


def _batches(
    labels: np.ndarray, rng: np.random.Generator, with_tiny: bool
) -> Iterator[tuple[str, Batches]]:
    """Each kind of batch, as lists of rows. The results of a list's batches are pooled."""
    rows, classes = rng.permutation(len(labels)), rng.permutation(np.unique(labels))
    keep_chance = np.zeros(labels.max() + 1)
    keep_chance[classes] = np.geomspace(1, 1 / _SKEW, len(classes))
    skewed = rows[rng.random(len(rows)) < keep_chance[labels[rows]]]
    two_classes = rows[np.isin(labels[rows], classes[:2])]

    def cut(chosen: np.ndarray, size: int) -> Batches:
        return np.array_split(chosen, max(1, len(chosen) // size))

    yield "large", [rows]
    yield "100 at a time", cut(rows, 100)
    yield "skewed 10:1", [skewed]
    yield "two classes", [two_classes]
    if with_tiny:
        yield "10 at a time", cut(rows[:1000], 10)
        yield "two classes, 100 at a time", cut(two_classes, 100)


class _Trial:
    def __init__(self, logits: CaseLogits, surrogate: str, seed: int) -> None:
        self.logits, self.rng = logits, np.random.default_rng(seed)
        self.fits = logits.recalibrations(surrogate)
        self.temperature, self.paper = map(self.fits.calibrator, ("temperature", "multi_image"))
        scores, labels = self.fits.held_out.clean, self.fits.held_out.labels
        self.clean_accuracy = float(np.mean(scores.top == labels))
        self.max_error = max(0.01, round((1 - self.clean_accuracy) / 2, 2))
        self.estimators = self._estimators(scores)

    def errors(
        self, corruption: str, scores: Outputs, correct: np.ndarray, batches: Batches
    ) -> Iterator[Record]:
        pooled = correct[np.concatenate(batches)]
        for name in _WAYS:
            parts = [self.fits.confidence(name, scores[rows], corruption) for rows in batches]
            yield {"recalibration": name} | judge(pooled, np.concatenate(parts), N_BINS)

    def estimates(
        self, corruption: str, scores: Outputs, correct: np.ndarray, batches: Batches
    ) -> Record:
        truth = np.array([correct[rows].mean() for rows in batches])
        calibrator = self.fits.calibrator("shift_aware", corruption)
        ours = [calibrator.estimate_accuracy(scores[rows]) for rows in batches]
        guesses = {
            name: [estimate(scores[rows]) for rows in batches]
            for name, estimate in self.estimators.items()
        } | {"shift_aware": [one.accuracy for one in ours]}
        return {name: np.abs(truth - guess).mean() for name, guess in guesses.items()} | {
            "coverage": np.mean([one.low <= true <= one.high for one, true in zip(ours, truth)]),
            "width": np.mean([one.high - one.low for one in ours]),
        }

    def abstention(self, corruption: str, scores: Outputs) -> Iterator[Record]:
        """The threshold comes from half of the clean test images, and is tried on the others."""
        labels, clean = self.logits.labels["test"], self.logits.clean("test")
        chosen, tried = np.array_split(np.arange(len(labels)), 2)
        correct = scores[tried].top == labels[tried]
        for name in ("temperature", "multi_image", "shift_aware"):
            line = abstention_threshold(
                clean[chosen].top == labels[chosen],
                self.fits.confidence(name, clean[chosen], corruption),
                max_error=self.max_error,
            )
            confidence = self.fits.confidence(name, scores[tried], corruption)
            answered = confidence >= line.threshold
            yield {
                "recalibration": name,
                "answered": answered.mean(),
                "answered_wrongly": np.mean(answered & ~correct),
                "area": risk_coverage_curve(correct, confidence).area,
            }

    def _estimators(self, held_out: Outputs) -> dict[str, Callable[[Outputs], float]]:
        """The usual label-free estimates, each after temperature scaling, as in Garg et al."""

        def mean_confidence(scores: Outputs) -> float:
            return float(self.temperature.predict_confidence(scores).mean())

        def certainty(scores: Outputs) -> np.ndarray:
            return -entr(self.temperature.predict_proba(scores)).sum(axis=1)

        offset = self.clean_accuracy - mean_confidence(held_out)
        threshold = np.quantile(certainty(held_out), 1 - self.clean_accuracy)
        return {
            "mean_confidence": mean_confidence,
            "difference_of_confidences": lambda scores: mean_confidence(scores) + offset,
            "thresholded_confidence": lambda scores: float(np.mean(certainty(scores) >= threshold)),
            "multi_image": lambda scores: self.paper.estimate_accuracy(scores).accuracy,
        }
