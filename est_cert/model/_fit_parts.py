"""What a fit makes: a calibrator and the corrupted images that it learns from; and beside it,
prediction sets and a foreign detector.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from est_cert._base.arguments import check_choice, check_number, option
from est_cert._base.outputs import Outputs
from est_cert._base.scored import NameOrFunction, Needs, Scored, Shifts, name_of, shifts_of
from est_cert._keras._running.scorer import Scorer
from est_cert.calibration import (
    CALIBRATORS,
    Calibrator,
    ConformalSets,
    ForeignDetector,
    PerLabel,
)

_PROBE_SEVERITIES = tuple(np.arange(1, 11) / 2)
FEWEST_IMAGES = 5

Corruptions = NameOrFunction | Sequence[NameOrFunction]


def calibrator_for(method: str | Calibrator, scorer: Scorer) -> Calibrator:
    """A new calibrator that suits the model's outputs."""
    calibrator = CALIBRATORS[method]() if isinstance(method, str) else clone(method)
    if scorer.multi_label and not calibrator.multi_label:
        calibrator = PerLabel(calibrator)
    if calibrator.takes_features and not scorer.has_features:
        raise ValueError(
            f"The method {calibrator.key!r} needs features, but this model's can't be read: that "
            "takes a Sequential or functional Keras model whose head is one weighted layer. Give "
            f"it a {option('witness')}, or choose 'shift_aware'."
        )
    return calibrator.set_params(from_logits=scorer.gives_logits)


def as_list(corruption: Corruptions) -> list[NameOrFunction]:
    return [corruption] if isinstance(corruption, str) or callable(corruption) else list(corruption)


def plan_shifts(
    needs: Needs,
    corruption: Corruptions | None,
    severities: Sequence[float] | str | None,
    probe: Callable[[Shifts], Scored],
) -> Shifts:
    """The user's choices, or else the calibrator's. ``probe`` runs only for even severities."""
    if not needs.corruptions and corruption is None and severities is None:
        return {}
    if not needs.severities:
        others = [repr(key) for key, kind in CALIBRATORS.items() if kind().takes_shifted]
        raise ValueError(
            f"{option('corruption')} and severities apply only to the methods {', '.join(others)}."
        )
    corruptions = as_list(needs.corruptions if corruption is None else corruption)
    if not (names := [*map(name_of, corruptions)]) or len(set(names)) < len(names):
        raise ValueError(f"corruption needs at least one entry, and distinct names; got {names}.")
    if isinstance(severities, str):
        check_choice("severities", severities, ["even"])
        return _evenly_harmful(corruptions, probe(shifts_of(corruptions, _PROBE_SEVERITIES)))
    levels = needs.severities if severities is None else severities
    if np.ndim(levels) != 1 or not len(levels):
        raise ValueError(f"severities must be 'even' or a list of numbers; got {severities!r}.")
    for level in levels:
        check_number("Each severity", level, 0.01, 5)
    return shifts_of(corruptions, list(levels))


def _evenly_harmful(corruptions: Sequence[NameOrFunction], probe: Scored) -> Shifts:
    """Five severities of each corruption, between which accuracy falls in even steps."""
    shifts: dict[Any, NameOrFunction] = {}
    for entry in corruptions:
        sets = [probe.clean, *(probe.shifted[name_of(entry), level] for level in _PROBE_SEVERITIES)]
        accuracy = [np.mean(outputs.top == probe.labels) for outputs in sets]
        drop = accuracy[0] - np.minimum.accumulate(accuracy)
        levels: Any = (1, 2, 3, 4, 5)
        if drop[-1] > 0:
            targets = drop[-1] * np.arange(1, 6) / 5
            levels = np.interp(targets, drop, [0, *_PROBE_SEVERITIES]).round(2).clip(0.01).tolist()
        shifts |= shifts_of([entry], levels)
    return shifts


class FeatureSample:
    """Takes the features out of a pass, and holds those of a bounded random sample of its rows.

    The detector's threshold is cross-validated, so its summary can't be added up row by row.
    """

    def __init__(self, false_alarms: float, keeps_features: bool) -> None:
        self.detector = ForeignDetector(false_alarms=false_alarms)
        self.keeps_features = keeps_features
        self.outputs: Outputs | None = None
        self.rows, self._lots, self._n_seen = np.empty(0, int), np.empty(0), 0
        self._rng = np.random.default_rng(0)

    def __call__(self, outputs: Outputs) -> Outputs:
        if not outputs.features:
            return outputs
        rows = np.append(self.rows, self._n_seen + np.arange(len(outputs)))
        lots = np.append(self._lots, self._rng.random(len(outputs)))
        won = np.sort(np.argsort(lots)[: self.detector.sample_size(outputs.n_classes)])
        both = outputs if self.outputs is None else Outputs.joined([self.outputs, outputs])
        self.outputs, self.rows, self._lots = both[won], rows[won], lots[won]
        self._n_seen += len(outputs)
        return outputs if self.keeps_features else replace(outputs, features=())

    def fitted_detector(self, scored: Scored) -> ForeignDetector | None:
        if self.outputs is None or len(self.rows) < FEWEST_IMAGES or not _is_plain(scored):
            return None
        return self.detector.fit(self.outputs, scored.labels[self.rows])


def fit_sets(
    scored: Scored, settings: ConformalSets | None, groups: ArrayLike | None
) -> ConformalSets | None:
    if not _is_plain(scored):
        return None
    sets = ConformalSets() if settings is None else clone(settings)
    sets.set_params(from_logits=scored.clean.are_logits)
    return sets.fit(scored.clean, scored.labels, groups=groups)


def _is_plain(scored: Scored) -> bool:
    return not scored.clean.multi_label and (scored.weights is None or not np.ptp(scored.weights))
