"""The shift study's figures, from the cached predictions alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
from scipy.special import entr

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored, ShiftKey
from est_cert.calibration import ShiftAwareCalibration, TemperatureScaling
from est_cert.metrics import (
    abstention_threshold,
    brier_score,
    expected_calibration_error,
    foreign_auroc,
    foreign_false_positive_rate,
    risk_coverage_curve,
)
from est_cert.studies._research._engine import CLEAN, Arrays, pack, pooled_logits
from est_cert.studies._study import Recalibrations, Record, select

SEVERITIES = (1, 2, 3, 4, 5)
SHIFT_AWARE = ShiftAwareCalibration().needs
PIXELS = "pixels"  # in an input's name, in place of a network's number
N_BINS = 30
HISTOGRAM_EDGES = np.linspace(0, 1, 21)
_PAPERS_WAYS = ("none", "single_image", "multi_image")
_WAYS = (
    *("none", "histogram", "single_image", "multi_image", "multi_image_100"),
    *("shift_aware", "feature_aware"),
)
STRESS_BINS = 15
_CLEAN_DRAWS = 10  # there is one clean set, against dozens of shifted ones
_SKEW = 10
_STRESS_WAYS = (
    *("none", "temperature", "single_image", "multi_image"),
    *("shift_aware", "shift_aware_stable", "shift_aware_single", "feature_aware"),
)

Estimators = dict[str, Callable[[Outputs], float]]


class CaseLogits:
    """One method's logits on every set of a case, and the calibrators fitted to them."""

    def __init__(self, inputs: dict[str, Arrays], scale_first: bool = False) -> None:
        self.labels = inputs["labels"]
        members, self._statistics, self._features = defaultdict(list), {}, {}
        for name, arrays in inputs.items():
            if name != "labels":
                part, corruption, source = name.split("/")
                if source == PIXELS:
                    self._statistics[part, corruption] = arrays["statistics"]
                else:
                    members[part, corruption].append(arrays["logits"])
                if source == "0":  # an ensemble's features are its first member's
                    self._features[part, corruption] = arrays["features"]
        self._sets = {key: pooled_logits(logits) for key, logits in members.items()}
        if scale_first:
            scaling = TemperatureScaling(from_logits=True)
            scaling.fit(self.clean("calibration"), self.labels["calibration"])
            self._sets = {key: logits / scaling.temperature_ for key, logits in self._sets.items()}

    def clean(self, part: str) -> Outputs:
        return self.shifted(part, CLEAN)[CLEAN, 0]

    def shifted(self, part: str, corruption: str) -> dict[ShiftKey, Outputs]:
        stacked = self._sets[part, corruption]
        statistics = self._statistics.get((part, corruption), [None] * len(stacked))
        views = [(view,) if view.size else () for view in self._features[part, corruption]]
        levels = next(
            one for one in ([0], SHIFT_AWARE.severities, SEVERITIES) if len(one) == len(stacked)
        )
        return {
            (corruption, level): Outputs(logits, True, logits.shape, described, features=own)
            for level, logits, described, own in zip(levels, stacked, statistics, views)
        }

    def test_sets(self, tested: Sequence[str]) -> Iterator[tuple[ShiftKey, Outputs]]:
        for corruption in (CLEAN, *tested):
            yield from self.shifted("test", corruption).items()

    def recalibrations(self, surrogate: str) -> Recalibrations:
        """Shift-aware can be fitted only if all its corruptions were predicted."""
        is_whole = all(("calibration", name) in self._sets for name in SHIFT_AWARE.corruptions)
        learnt = {"shift_aware": SHIFT_AWARE.corruptions * is_whole, "surrogate": (surrogate,)}
        shifted = {
            key: outputs
            for name in chain(*learnt.values())
            for key, outputs in self.shifted("calibration", name).items()
        }
        held_out = Scored(self.clean("calibration"), self.labels["calibration"], shifted)
        return Recalibrations(held_out, learnt)


def _judge(correct: np.ndarray, confidence: np.ndarray, n_bins: int) -> dict[str, float]:
    return {
        "accuracy": float(correct.mean()),
        "confidence": float(confidence.mean()),
        "ece": expected_calibration_error(correct, confidence, n_bins=n_bins, strategy="quantile"),
        "brier": brier_score(correct, confidence),
    }


def compare_recalibrations(
    inputs: dict[str, Arrays],
    surrogate: str,
    tested: list[str],
    foreign: list[str],
    scale_first: bool,
    seed: int,
) -> Arrays:
    """The paper's measurements for one method: each recalibration on each test set."""
    logits = CaseLogits(inputs, scale_first)
    fits = logits.recalibrations(surrogate)
    ways, labels = list(filter(fits.can_fit, _WAYS)), logits.labels["test"]
    sets = [
        {"corruption": corruption, "severity": severity, "recalibration": name}
        | _judge(outputs.top == labels, fits.confidence(name, outputs, corruption), N_BINS)
        for (corruption, severity), outputs in logits.test_sets(tested)
        for name in ways
    ]
    on_foreign = [
        {"dataset": dataset, "recalibration": name}
        | _tell_apart(*(fits.confidence(name, logits.clean(part)) for part in ("test", dataset)))
        for dataset in foreign
        for name in ways
    ]
    usual = fits.confidence("none", logits.clean("calibration")).mean()
    points = [(abs(r["confidence"] - usual), r["ece"]) for r in select(sets, recalibration="none")]
    surrogates = _other_surrogates(logits, tested, seed) if len(tested) > 1 else []
    results = {"sets": sets, "foreign": on_foreign, "surrogates": surrogates}
    pearson_r = np.corrcoef(points, rowvar=False)[0, 1]
    return pack(results | {"calibration_confidence": usual, "pearson_r": pearson_r})


def _tell_apart(familiar: np.ndarray, foreign: np.ndarray) -> Record:
    return {
        "confidence": foreign.mean(),
        "auroc": foreign_auroc(familiar, foreign),
        "false_positive_rate": foreign_false_positive_rate(familiar, foreign),
        "histogram": np.histogram(foreign, HISTOGRAM_EDGES)[0] / len(foreign),
    }


def _other_surrogates(logits: CaseLogits, tested: list[str], seed: int) -> list[Record]:
    """Figure 9, with no more predictions: fit on half of the test images, and test on the rest."""
    labels = logits.labels["test"]
    fitted, judged = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)
    records = []
    for surrogate in tested:
        shifted = {key: part[fitted] for key, part in logits.shifted("test", surrogate).items()}
        held_out = Scored(logits.clean("test")[fitted], labels[fitted], shifted)
        fits = Recalibrations(held_out, {"surrogate": [surrogate]})
        errors: dict[tuple[str, float], list[float]] = {}
        for (_, severity), scores in logits.test_sets([n for n in tested if n != surrogate]):
            correct = scores[judged].top == labels[judged]
            for name in _PAPERS_WAYS:
                ece = _judge(correct, fits.confidence(name, scores[judged]), N_BINS)["ece"]
                errors.setdefault((name, severity), []).append(ece)
        records += [
            {"surrogate": surrogate, "recalibration": name, "severity": level, "ece": np.mean(ece)}
            for (name, level), ece in errors.items()
        ]
    return records


def stress_test(
    inputs: dict[str, Arrays], surrogate: str, tested: list[str], natural: list[str], seed: int
) -> Arrays:
    """The shift-aware calibrator on awkward batches; accuracy estimates; abstention under shift."""
    logits, rng = CaseLogits(inputs), np.random.default_rng(seed)
    fits = logits.recalibrations(surrogate)
    clean_accuracy = float(np.mean(fits.held_out.clean.top == fits.held_out.labels))
    estimators = _estimators(fits, clean_accuracy)
    max_error = max(0.01, round((1 - clean_accuracy) / 2, 2))
    results: Record = {"batches": [], "accuracy": [], "abstention": [], "max_error": max_error}
    sets = [("test", key, scores) for key, scores in logits.test_sets(tested)]
    sets += [(name, (CLEAN, 0), logits.clean(name)) for name in natural]
    for part, (corruption, severity), scores in sets:
        name, labels = corruption if part == "test" else part, logits.labels[part]
        images = "shifted" if severity else name
        where = {"images": images, "corruption": name, "severity": severity}
        for _ in range(_CLEAN_DRAWS if name == CLEAN else 1):
            for kind, drawn in _batches(labels, rng, name == CLEAN):
                about = where | {"batch": kind}
                batches = [Scored(scores[rows], labels[rows]) for rows in drawn]
                results["batches"] += [about | row for row in _errors(fits, corruption, batches)]
                results["accuracy"] += [about | _estimates(fits, corruption, batches, estimators)]
        if part == "test":
            found = _abstention(fits, corruption, logits, scores, max_error)
            results["abstention"] += [where | row for row in found]
    return pack(results)


def _batches(
    labels: np.ndarray, rng: np.random.Generator, with_tiny: bool
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each kind of batch, as lists of rows. The results of a list's batches are pooled."""
    rows, classes = rng.permutation(len(labels)), rng.permutation(np.unique(labels))
    keep_chance = np.zeros(labels.max() + 1)
    keep_chance[classes] = np.geomspace(1, 1 / _SKEW, len(classes))
    skewed = rows[rng.random(len(rows)) < keep_chance[labels[rows]]]
    two_classes = rows[np.isin(labels[rows], classes[:2])]

    def cut(chosen: np.ndarray, size: int) -> list[np.ndarray]:
        return np.array_split(chosen, max(1, len(chosen) // size))

    yield "large", [rows]
    yield "100 at a time", cut(rows, 100)
    yield "skewed 10:1", [skewed]
    yield "two classes", [two_classes]
    if with_tiny:
        yield "10 at a time", cut(rows[:1000], 10)
        yield "two classes, 100 at a time", cut(two_classes, 100)


def _errors(fits: Recalibrations, corruption: str, batches: list[Scored]) -> Iterator[Record]:
    correct = np.concatenate([one.clean.top == one.labels for one in batches])
    for name in _STRESS_WAYS:
        parts = [fits.confidence(name, one.clean, corruption) for one in batches]
        yield {"recalibration": name} | _judge(correct, np.concatenate(parts), STRESS_BINS)


def _estimates(
    fits: Recalibrations, corruption: str, batches: list[Scored], others: Estimators
) -> Record:
    truth = np.array([np.mean(one.clean.top == one.labels) for one in batches])
    calibrator = fits.calibrator("shift_aware", corruption)
    ours = [calibrator.estimate_accuracy(one.clean) for one in batches]
    guesses = {name: [estimate(one.clean) for one in batches] for name, estimate in others.items()}
    guesses["shift_aware"] = [one.accuracy for one in ours]
    return {name: np.abs(truth - guess).mean() for name, guess in guesses.items()} | {
        "coverage": np.mean([one.low <= true <= one.high for one, true in zip(ours, truth)]),
        "width": np.mean([one.high - one.low for one in ours]),
    }


def _abstention(
    fits: Recalibrations, corruption: str, logits: CaseLogits, scores: Outputs, max_error: float
) -> Iterator[Record]:
    """The threshold comes from half of the clean test images, and is tried on the others."""
    labels, clean = logits.labels["test"], logits.clean("test")
    chosen, tried = np.array_split(np.arange(len(labels)), 2)
    was_right, correct = (clean.top == labels)[chosen], (scores.top == labels)[tried]
    for name in ("temperature", "multi_image", "shift_aware"):
        before = fits.confidence(name, clean[chosen], corruption)
        line = abstention_threshold(was_right, before, max_error=max_error)
        confidence = fits.confidence(name, scores[tried], corruption)
        answered = confidence >= line.threshold
        yield {
            "recalibration": name,
            "answered": answered.mean(),
            "answered_wrongly": np.mean(answered & ~correct),
            "area": risk_coverage_curve(correct, confidence).area,
        }


def _estimators(fits: Recalibrations, accuracy: float) -> Estimators:
    """The usual label-free estimates, each after temperature scaling, as in Garg et al."""
    temperature, paper = map(fits.calibrator, ("temperature", "multi_image"))

    def mean_confidence(scores: Outputs) -> float:
        return float(temperature.predict_confidence(scores).mean())

    def certainty(scores: Outputs) -> np.ndarray:
        return -entr(temperature.predict_proba(scores)).sum(axis=1)

    offset = accuracy - mean_confidence(fits.held_out.clean)
    threshold = np.quantile(certainty(fits.held_out.clean), 1 - accuracy)
    return {
        "mean_confidence": mean_confidence,
        "difference_of_confidences": lambda scores: mean_confidence(scores) + offset,
        "thresholded_confidence": lambda scores: float(np.mean(certainty(scores) >= threshold)),
        "multi_image": lambda scores: paper.estimate_accuracy(scores).accuracy,
    }
