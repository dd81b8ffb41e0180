"""Signs, in a fit's outputs, that its result would mislead."""

import warnings

import keras
import numpy as np

from est_cert._base.options import option
from est_cert._base.pixels import BYTE_RANGE, ValueRange, is_another_scale, is_far_smaller
from est_cert._base.scored import Scored
from est_cert._keras.graph import leading_layers
from est_cert._keras.scorer import Scorer, is_runtime_file, is_sampler, networks_of

_MIN_USEFUL_DROP = 0.1  # of the way from the clean accuracy to chance
_NEAR_CHANCE = 0.1  # of the way from chance to 100%
_RAW_PIXEL_GAIN = 0.02  # a Rescaling that shrinks more than this was made for raw pixels


def check_fit(scored: Scored, scorer: Scorer, class_names: list[str] | None) -> None:
    n_classes = scored.clean.n_classes
    if class_names is not None and len(class_names) != n_classes:
        raise ValueError(
            f"There are {len(class_names)} class names, but the model has {n_classes} classes."
        )
    scorer.check_logits(scored.clean)
    chance = not scorer.multi_label and near_chance(
        np.mean(scored.clean.top == scored.labels), n_classes
    )
    causes = "The likely causes are the pixel scale, the resizing and the class order."
    for problem in (
        scaled_twice(scorer, scored.pixel_range),
        chance and f"{chance} {causes}",
        _saturation(scored, scorer),
        _harmlessness(scored),
    ):
        if problem:
            warnings.warn(problem, stacklevel=3)


def check_scale(found: ValueRange, fitted: ValueRange, value_range: ValueRange | None) -> None:
    """Warn if new images are on another scale than those of the fit."""
    if is_another_scale(found, fitted) and is_another_scale(found, value_range or fitted):
        warnings.warn(
            f"These pixels run from {found[0]:.4g} to {found[1]:.4g}, but those of the fit ran "
            f"from {fitted[0]:.4g} to {fitted[1]:.4g}. On another pixel scale, the classes and "
            "confidences mean nothing.",
            stacklevel=5,
        )


def near_chance(accuracy: float, n_classes: int) -> str | None:
    chance = 1 / n_classes
    if accuracy > chance + _NEAR_CHANCE * (1 - chance):
        return None
    return f"Accuracy is {accuracy:.1%}, near chance ({chance:.1%})."


def scaled_twice(scorer: Scorer, pixel_range: ValueRange) -> str | None:
    """Follow the pixels' extremes to a layer that expects raw ones, and gets scaled ones."""
    darkest, brightest = pixel_range
    steps = [] if scorer.preprocess is None else [scorer.preprocess]
    for step in steps + networks_of(scorer.model)[:1]:
        for layer in leading_layers(step):
            if not isinstance(layer, keras.layers.Rescaling):
                continue
            scale, offset = np.asarray(layer.scale), np.asarray(layer.offset)
            is_for_raw = np.abs(scale).max() < _RAW_PIXEL_GAIN
            if is_for_raw and is_far_smaller((darkest, brightest), BYTE_RANGE):
                return (
                    "The model rescales raw pixels itself, but those that reach it already run "
                    f"from {darkest:.4g} to {brightest:.4g}. Check the pixel scale."
                )
            darkest, brightest = (
                np.min(darkest * scale + offset),
                np.max(brightest * scale + offset),
            )
        if step.weights:  # what those make of the extremes is unknown
            break
    return None


def _saturation(scored: Scored, scorer: Scorer) -> str | None:
    if scorer.gives_logits or (is_sampler(scorer.model) and not is_runtime_file(scorer.model)):
        return None
    if not (share := (scored.clean.values == 0).any(axis=1).mean()):
        return None
    return (
        f"The model's logits can't be read from a graph, and {share:.1%} of its output rows are "
        "saturated at exactly 0 or 1. Make it return logits, and set "
        f"{option('from_logits', True)}."
    )


def _harmlessness(scored: Scored) -> str | None:
    if not scored.shifted:
        return None
    sets = (scored.clean, *scored.shifted.values())
    clean, *shifted = (np.mean(outputs.top == scored.labels) for outputs in sets)
    if clean - min(shifted) >= _MIN_USEFUL_DROP * (clean - 1 / sets[0].n_classes):
        return None
    names = ", ".join(dict.fromkeys(name for name, _ in scored.shifted))
    return (
        f"The corruption ({names}) barely lowers accuracy, from {clean:.1%} to {min(shifted):.1%}, "
        "so it teaches little about shift. Choose another, such as rotation for digits."
    )
