"""The field test's figures, from features alone, and the published methods that it compares."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import brentq, linear_sum_assignment
from scipy.special import expit, logit

from est_cert._base.outputs import Outputs
from est_cert._base.progress import say
from est_cert._base.scored import Scored
from est_cert.calibration import ConformalSets, TemperatureScaling
from est_cert.studies._research._natural._pairs import (
    KINDS,
    UNSHIFTED,
    WHOLE,
    Domain,
    Sizes,
    Source,
)
from est_cert.studies._study import (
    RECALIBRATION_NAMES,
    REGISTERED_WAYS,
    Recalibrations,
    Record,
    auroc,
)

N_LABELS, COVERAGE = 50, 0.9
HARM = 0.2  # how much further from the accuracy than temperature scaling a harmed batch is
MAIN = ("temperature", "feature_aware")
TITLES = {name: RECALIBRATION_NAMES[name] for name in REGISTERED_WAYS} | {
    "witness": "Feature-aware, with the witness",
    "thresholded": "ATC",
    "cott": "COTT",
    "pseudocal": "PseudoCal",
    "pseudocal_features": "PseudoCal, on features",
    "temperature_labels": f"Temperature, on {N_LABELS} labels",
    "feature_aware_labels": f"Feature-aware, with {N_LABELS} labels",
    "witness_labels": f"Feature-aware, with the witness and {N_LABELS} labels",
    "oracle": "Temperature, on all the labels (an oracle)",
}
_MOST_BINS, _FEWEST_IN_A_BIN = 10, 20
_USUAL_SIZES = Sizes()

BLEND = 0.65  # an image's own share of a blend, as in PseudoCal's code
_MOST_TRANSPORTED = 2000  # at once, since the time grows with the cube
_MARGIN = 1e-6


def field_test(
    family: str,
    domains: Mapping[str, Domain],
    sizes: Sizes = _USUAL_SIZES,
    *,
    main_only: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> Iterator[Record]:
    """A record for each method on each batch. ``main_only`` keeps to the methods in `MAIN`."""
    for name in sizes.sources({name: domain.labels for name, domain in domains.items()}):
        if progress:
            say(f"Calibrating on {name}")
        source = Source(domains[name], sizes)
        trial = _Trial(source, main_only, seed)
        for target, domain in domains.items():
            batches = source.batches(domain, f"{name} > {target}", seed)
            for kind, batch in [(UNSHIFTED, source.test)] if target == name else batches:
                about = {"family": family, "source": name, "target": target, "kind": kind}
                yield from (about | one for one in trial.records(kind, batch, domain.blends))


def means_by_kind(records: list[Record]) -> pd.DataFrame:
    """Indexed by method and kind. Each family counts alike, however many pairs it has."""
    by_family = pd.DataFrame(records).groupby(["method", "kind", "family"]).mean(numeric_only=True)
    return by_family.groupby(["method", "kind"]).mean().reindex(KINDS, level="kind")


class _Trial:
    """All the methods, fitted on one source."""

    def __init__(self, source: Source, main_only: bool, seed: int) -> None:
        self._source, self._main_only, self._seed = source, main_only, seed
        held_out = source.held_out
        self._own = Recalibrations(replace(held_out, clean=_own(held_out.clean)))
        self._fits = {"feature_aware": self._own}
        if len(held_out.clean.features) > 1:
            self._fits["witness"] = Recalibrations(replace(held_out, shifted={}))
        self._sets = ConformalSets(from_logits=True).fit(held_out.clean, held_out.labels)
        self._thresholds = Thresholds(held_out)

    def records(self, kind: str, batch: Scored, blends: np.ndarray | None) -> list[Record]:
        outputs, labels = batch.clean, batch.labels
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            plain = self._plain("temperature", outputs, labels)
            found = [plain | _of_sets(self._sets, outputs, labels)]
            found += [self._adapted("feature_aware", outputs, labels)]
            if not self._main_only:
                found += self._baselines(_own(outputs), labels)
            if not self._main_only and kind == WHOLE:
                found += self._on_whole_domain(outputs, labels, blends)
        limit = plain["accuracy_error"] + HARM
        return [one | {"harmed": float(one["accuracy_error"] > limit)} for one in found]

    def _plain(self, method: str, outputs: Outputs, labels: np.ndarray) -> Record:
        predicted, confidence = self._own.predictions(method, _own(outputs))
        return _figures(method, predicted == labels, confidence)

    def _adapted(
        self, method: str, outputs: Outputs, labels: np.ndarray, y: np.ndarray | None = None
    ) -> Record:
        """It is judged on the images whose labels it has not seen, but the interval on all."""
        outputs = outputs if method == "witness" else _own(outputs)
        fitted, correct = self._fits[method].calibrator("feature_aware"), outputs.top == labels
        adapted = fitted.adapted_to(outputs, y=y)
        classes = fitted.adapted_to(outputs, y=y, reclassify=True).predict(outputs)
        rest = np.arange(len(labels)) if y is None else np.flatnonzero(y < 0)
        estimate = fitted.estimate_accuracy(outputs, y=y)
        name = method if y is None else f"{method}_labels"
        return (
            _figures(name, correct[rest], adapted.predict_confidence(outputs[rest]))
            | {"covered": float(estimate.low <= correct.mean() <= estimate.high)}
            | {"width": estimate.high - estimate.low}
            | _of_sets(self._sets.adapted_to(outputs, adapted, y), outputs[rest], labels[rest])
            | {"shifted": float(bool(adapted.is_shifted_))}
            | {"reclassified": np.mean(classes[rest] == labels[rest])}
        )

    def _baselines(self, outputs: Outputs, labels: np.ndarray) -> Iterator[Record]:
        correct, thresholds = outputs.top == labels, self._thresholds
        for method, estimate in (("thresholded", thresholds.atc), ("cott", thresholds.cott)):
            yield _figures(method, correct, thresholds.confidence(outputs, estimate(outputs)))
        (features,) = outputs.features
        blends = self._source.outputs(blended(features, np.roll(features, 1, axis=0)))
        yield _figures("pseudocal_features", correct, pseudocal(outputs, blends))

    def _on_whole_domain(
        self, outputs: Outputs, labels: np.ndarray, blends: np.ndarray | None
    ) -> Iterator[Record]:
        correct = outputs.top == labels
        for method in filter(self._own.can_fit, REGISTERED_WAYS):
            if method not in MAIN:
                yield self._plain(method, outputs, labels)
        if blends is not None:
            yield _figures("pseudocal", correct, pseudocal(outputs, self._source.outputs(blends)))
        if "witness" in self._fits:
            yield self._adapted("witness", outputs, labels)
        oracle = TemperatureScaling(from_logits=True).fit(outputs, labels)
        yield _figures("oracle", correct, oracle.predict_confidence(outputs))
        if len(labels) < 2 * N_LABELS:
            return
        is_known = np.random.default_rng(self._seed).permutation(len(labels)) < N_LABELS
        refitted = TemperatureScaling(from_logits=True).fit(outputs[is_known], labels[is_known])
        confidence = refitted.predict_confidence(outputs[~is_known])
        yield _figures("temperature_labels", correct[~is_known], confidence)
        for method in self._fits:
            yield self._adapted(method, outputs, labels, np.where(is_known, labels, -1))


def _own(outputs: Outputs) -> Outputs:
    """Without a witness's features."""
    return replace(outputs, features=outputs.features[:1])


def _figures(method: str, correct: np.ndarray, confidence: np.ndarray) -> Record:
    gaps, n_bins = confidence - correct, np.clip(len(correct) // _FEWEST_IN_A_BIN, 1, _MOST_BINS)
    bins = np.array_split(gaps[np.argsort(confidence, kind="stable")], n_bins)
    return {
        "method": method,
        "accuracy": correct.mean(),
        "confidence": confidence.mean(),
        "ece": sum(abs(one.sum()) for one in bins) / len(gaps),
        "top_label_brier": np.mean(gaps**2),
        "accuracy_error": abs(gaps.mean()),
        "auroc": auroc(correct, confidence),
    }


def _of_sets(sets: ConformalSets, outputs: Outputs, labels: np.ndarray) -> Record:
    members = sets.predict_set(outputs, COVERAGE)
    held = members[np.arange(len(labels)), labels]
    return {"set_coverage": held.mean(), "set_size": members.sum(axis=1).mean()}


class Thresholds:
    """Estimates of accuracy: the share of a batch that passes a threshold on some score.

    The threshold lets through as many held-out images as the network gets right. Both start from
    temperature scaling, as their papers do.
    """

    def __init__(self, held_out: Scored) -> None:
        outputs, self._labels = held_out.clean, np.sort(held_out.labels)
        self._scaling = TemperatureScaling(from_logits=True).fit(outputs, held_out.labels)
        error_rate = np.mean(outputs.top != held_out.labels)
        self._least_confidence = np.quantile(self._scaling.predict_confidence(outputs), error_rate)
        self._least_transported = np.quantile(self._transported(outputs), error_rate)

    def atc(self, batch: Outputs) -> float:
        """Garg et al., "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance"."""
        return float(np.mean(self._scaling.predict_confidence(batch) >= self._least_confidence))

    def cott(self, batch: Outputs) -> float:
        """Lu et al., "Characterizing Out-of-Distribution Error via Optimal Transport"."""
        return float(np.mean(self._transported(batch) >= self._least_transported))

    def confidence(self, batch: Outputs, accuracy: float) -> np.ndarray:
        """Neither paper gives one. This is temperature scaling's, with its odds scaled to agree."""
        log_odds = logit(self._scaling.predict_confidence(batch))
        wanted = np.clip(accuracy, _MARGIN, 1 - _MARGIN)
        return expit(log_odds + brentq(lambda by: expit(log_odds + by).mean() - wanted, -60, 60))

    def _transported(self, batch: Outputs) -> np.ndarray:
        """Each image's probability for the class that it gets under the held-out class shares.

        One minus that is the paper's cost of moving the image's row to that class's one-hot row.
        """
        proba, found = self._scaling.predict_proba(batch), []
        n_parts = -(-len(proba) // _MOST_TRANSPORTED)
        for part in (proba[first::n_parts] for first in range(n_parts)):
            places = (np.arange(len(part)) + 0.5) * len(self._labels) / len(part)
            gains = part[:, self._labels[places.astype(int)]]
            found.append(gains[linear_sum_assignment(gains, maximize=True)])
        return np.concatenate(found)


def blended(rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
    return BLEND * rows + (1 - BLEND) * partners


def pseudocal(batch: Outputs, blends: Outputs) -> np.ndarray:
    """The confidence at a temperature that is fitted to blends of each image and the one before.

    Hu et al., "Pseudo-Calibration: Improving Predictive Uncertainty Estimation in Domain
    Adaptation". A blend is labelled with its main image's predicted class, and counts only if the
    other's differs.
    """
    differ = batch.top != np.roll(batch.top, 1)
    if differ.sum() < 2:
        return 1 - batch.doubt()
    scaling = TemperatureScaling(from_logits=True).fit(blends[differ], batch.top[differ])
    return scaling.predict_confidence(batch)
