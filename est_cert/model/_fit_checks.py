"""Signs, in a fit's outputs, that its result would mislead."""

import warnings

import numpy as np

from est_cert._base.options import option
from est_cert._base.scored import Scored
from est_cert._keras.scorer import Scorer, is_sampler

_MIN_USEFUL_DROP = 0.1  # of the way from the clean accuracy to chance


def check_fit(scored: Scored, scorer: Scorer, class_names: list[str] | None) -> None:
    n_classes = scored.clean.n_classes
    if class_names is not None and len(class_names) != n_classes:
        raise ValueError(
            f"There are {len(class_names)} class names, but the model has {n_classes} classes."
        )
    for problem in filter(None, (_saturation(scored, scorer), _harmlessness(scored))):
        warnings.warn(problem, stacklevel=3)


def _saturation(scored: Scored, scorer: Scorer) -> str | None:
    if scorer.gives_logits or is_sampler(scorer.model):
        return None
    if not (share := (scored.clean.values == 0).any(axis=1).mean()):
        return None
    return (
        f"The model's logits can't be read from a graph, and {share:.1%} of its output rows are "
        "saturated at exactly 0 or 1. Make it return logits, and set "
        f"{option('from_logits', True)}."
    )


def _harmlessness(scored: Scored) -> str | None:
    sets = (scored.clean, *scored.shifted.values())
    clean, *shifted = (np.mean(outputs.top == scored.labels) for outputs in sets)
    if not shifted or clean - min(shifted) >= _MIN_USEFUL_DROP * (clean - 1 / sets[0].n_classes):
        return None
    names = ", ".join(dict.fromkeys(name for name, _ in scored.shifted))
    return (
        f"The corruption ({names}) barely lowers accuracy, from {clean:.1%} to {min(shifted):.1%}, "
        "so it teaches little about shift. Choose another, such as rotation for digits."
    )
