"""Which corrupted copies of the calibration images a fit makes."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from est_cert._arguments import check_choice, check_number
from est_cert._inputs import check_labels
from est_cert._outputs import Outputs
from est_cert.calibration import Calibrator, ShiftAwareCalibration
from est_cert.corruptions import NAMES
from est_cert.corruptions._corrupt import NameOrFunction
from est_cert.model._scorer import Scored, Shifts

SURROGATE_CORRUPTION, SURROGATE_SEVERITIES = "contrast", (1, 2, 3, 4, 5)
# From every family, so that the fit sees many ways for a network to fail. Rotation is left out:
# it turns some classes into others, and so teaches a pessimism that other shifts don't earn.
SHIFT_AWARE_CORRUPTIONS = (
    "gaussian_noise",
    "impulse_noise",
    "gaussian_blur",
    "glass_blur",
    "contrast",
    "frost",
    "jpeg_compression",
    "pixelate",
    "elastic_transform",
)
SHIFT_AWARE_SEVERITIES = (1, 3, 5)
PROBE_SEVERITIES = tuple(np.arange(1, 11) / 2)
_MIN_USEFUL_DROP = 0.1  # of the way from the clean accuracy to chance

Corruptions = NameOrFunction | Sequence[NameOrFunction]


def name_of(corruption: NameOrFunction) -> str:
    if isinstance(corruption, str):
        return corruption
    return getattr(corruption, "__name__", type(corruption).__name__)


def as_list(corruption: Corruptions) -> list[NameOrFunction]:
    return [corruption] if isinstance(corruption, str) or callable(corruption) else list(corruption)


def resolve_corruptions(
    corruption: Corruptions | None, calibrator: Calibrator
) -> list[NameOrFunction]:
    if corruption is None:
        is_shift_aware = isinstance(calibrator, ShiftAwareCalibration)
        return list(SHIFT_AWARE_CORRUPTIONS) if is_shift_aware else [SURROGATE_CORRUPTION]
    chosen = as_list(corruption)
    for entry in chosen:
        if not callable(entry):
            check_choice("corruption", entry, NAMES)
    names = [name_of(entry) for entry in chosen]
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"corruption must have at least one entry, and distinct names; got {names}."
        )
    return chosen


def resolve_severities(severities: Sequence[float] | None, calibrator: Calibrator) -> list[float]:
    if severities is None:
        is_shift_aware = isinstance(calibrator, ShiftAwareCalibration)
        return list(SHIFT_AWARE_SEVERITIES if is_shift_aware else SURROGATE_SEVERITIES)
    if isinstance(severities, str) or np.ndim(severities) != 1 or not len(severities):
        raise ValueError(f"severities must be 'even' or a list of numbers; got {severities!r}.")
    for severity in severities:
        check_number("Each severity", severity, 0.01, 5)
    return list(severities)


def shifts_of(corruptions: Sequence[NameOrFunction], severities: Sequence[float]) -> Shifts:
    return {(name_of(entry), level): entry for entry in corruptions for level in severities}


def _accuracies(scored: Scored, from_logits: bool) -> tuple[float, dict[Any, float], int]:
    clean = Outputs.read(scored.clean, from_logits)
    labels = check_labels(scored.labels, clean.values.shape, "y")
    shifted = {
        key: float(np.mean(Outputs.read(scores, from_logits).top == labels))
        for key, scores in scored.shifted.items()
    }
    return float(np.mean(clean.top == labels)), shifted, clean.n_classes


def evenly_harmful(
    corruptions: Sequence[NameOrFunction], probe: Scored, from_logits: bool
) -> Shifts:
    """Five severities of each corruption, between which accuracy falls in even steps."""
    clean, shifted, _ = _accuracies(probe, from_logits)
    shifts: dict[Any, NameOrFunction] = {}
    for entry in corruptions:
        accuracy = [clean, *(shifted[name_of(entry), level] for level in PROBE_SEVERITIES)]
        drop = clean - np.minimum.accumulate(accuracy)
        levels: Any = SURROGATE_SEVERITIES
        if drop[-1] > 0:
            targets = drop[-1] * np.arange(1, 6) / 5
            levels = np.interp(targets, drop, [0, *PROBE_SEVERITIES]).round(2).clip(0.01).tolist()
        shifts |= shifts_of([entry], levels)
    return shifts


def warn_if_harmless(scored: Scored, from_logits: bool) -> None:
    clean, shifted, n_classes = _accuracies(scored, from_logits)
    worst = min(shifted.values())
    if clean - worst < _MIN_USEFUL_DROP * (clean - 1 / n_classes):
        names = ", ".join(dict.fromkeys(name for name, _ in shifted))
        warnings.warn(
            f"The corruption ({names}) barely lowers accuracy, from {clean:.1%} to {worst:.1%}, so "
            "it teaches little about shift. Choose another, such as rotation for digits.",
            stacklevel=3,
        )
