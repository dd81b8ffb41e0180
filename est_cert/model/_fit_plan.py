"""Which calibrator a fit makes, and which corrupted copies of the images that learns from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import clone

from est_cert._base.arguments import check_choice, check_number, option
from est_cert._base.scored import NameOrFunction, Needs, Scored, Shifts, name_of, shifts_of
from est_cert._keras._running.scorer import Scorer
from est_cert.calibration import CALIBRATORS, Calibrator, PerLabel

_PROBE_SEVERITIES = tuple(np.arange(1, 11) / 2)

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
