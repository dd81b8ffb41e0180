"""What the jobs share."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from est_cert.metrics import foreign_auroc

Record = dict[str, Any]
Settings = TypeVar("Settings")

MIN_OUTCOMES = 5  # right answers, and wrong ones, for an AUROC to mean anything
METHOD_NAMES = {
    "baseline": "Baseline",
    "vanilla": "Vanilla",
    "temperature": "Temperature",
    "ensemble": "Ensemble",
    "swag": "SWAG",
    "dropout": "Dropout",
    "ll_dropout": "LL dropout",
    "svi": "SVI",
    "ll_svi": "LL SVI",
}


def overridden(settings: Settings, **changes: Any) -> Settings:
    """A copy of a dataclass, with every change that is not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(settings, **given)  # type: ignore[type-var]


def select(records: Iterable[Record], **wanted: Any) -> list[Record]:
    return [row for row in records if all(row[key] == value for key, value in wanted.items())]


def mean_of(records: Iterable[Record], figure: str, **wanted: Any) -> float:
    """NaN, which a table shows as a dash, where no record matches."""
    values = [row[figure] for row in select(records, **wanted) if row[figure] is not None]
    return float(np.mean(values)) if values else np.nan


def distinct(records: Iterable[Record], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in records))


def auroc(correct: np.ndarray, confidence: np.ndarray) -> float:
    """The chance that a right answer gets more confidence than a wrong one."""
    if min(correct.sum(), (~correct).sum()) < MIN_OUTCOMES:
        return np.nan
    return foreign_auroc(confidence[correct], confidence[~correct])


def in_half_precision(features: np.ndarray) -> np.ndarray:
    """For keeping on disk. Features beyond its range stay as they are."""
    return features.astype(np.float16) if abs(features).max() < 6e4 else features


def failure_notes(failures: Mapping[str, str]) -> list[str]:
    if not failures:
        return []
    label, reason = next(iter(failures.items()))
    return [
        f"{len(failures)} task(s) failed, so some results are missing; results.json lists them. "
        f"The first was '{label}': {reason}"
    ]
