"""The pixel scale and the class order of a user's model, as its graph and its answers show them."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from est_cert._base.arguments import option
from est_cert._base.choices import PIXEL_SCALES
from est_cert._base.class_names import in_natural_order, listed, outputs_of
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import ImageShape
from est_cert._keras._running.pixel_scales import rescalings_of, scaling_for
from est_cert._keras._running.scorer import Scorer, networks_of
from est_cert.data import ImageSet
from est_cert.model._fit_checks import RAW_PIXEL_GAIN, is_clearly_better, near_chance

N_TRIED = 128
_BYTE_GAIN = 1 / 300  # a Rescaling that shrinks more than this was made for more than 8 bits
_ABSURD_MARGIN = 50  # in logits. No trained network is wrong by so much on most of its mistakes.


def find_pixel_scale(scorer: Scorer, images: ImageSet, shape: ImageShape, given: str | None) -> str:
    """The scale that was given, or else the images' own, unless the model plainly takes another."""
    steps = scorer.first_steps or networks_of(scorer.model)[:1]
    gains = [np.abs(layer.scale).max() for layer in rescalings_of(steps)]
    note = images._notes.append
    if gains and _BYTE_GAIN < gains[0] < RAW_PIXEL_GAIN:
        if images.is_unit_scale and not given:
            note("The model rescales raw pixels itself, so it gets them from 0 to 255.")
        return given or "0-255"
    rows = np.random.default_rng(0).permutation(len(images))[:N_TRIED]
    pixels, truths = images.read(shape, rows, rounded=False), [y[rows] for y in _numberings(images)]

    def answers(scale: str) -> tuple[np.ndarray, bool]:
        outputs = scorer.score(
            scaling_for(scorer.image_shape, scale, shape)(pixels), labelled=False
        ).clean
        return max((_judged(outputs, y) for y in truths), key=lambda judged: judged[0].mean())

    first = given or ("0-1" if images.is_unit_scale else "0-255")
    tried = {first: answers(first)}
    n_classes = 2 if scorer.multi_label else max(2, truths[0].max() + 1)
    if given and not near_chance(tried[given][0].mean(), n_classes):
        return given
    for scale in PIXEL_SCALES:
        if scale != first and (images.is_deep or scale != "0-65535"):
            with suppress(ValueError):  # it is for RGB, or the network overflows on it
                tried[scale] = answers(scale)
    best = max((right for right, _ in tried.values()), key=np.mean)
    fitting = [scale for scale, (right, _) in tried.items() if not is_clearly_better(best, right)]
    fitting = [scale for scale in fitting if not tried[scale][1]] or fitting
    if first in fitting or near_chance(best.mean(), n_classes):
        if not given:
            note(f"Took the pixel scale {first}, since no other does clearly better.")
        return first
    figures = ", ".join(f"{right.mean():.0%} on {scale}" for scale, (right, _) in tried.items())
    if given or len(fitting) > 1:
        raise ValueError(
            f"The model doesn't take the pixel scale {first}, but {' or '.join(fitting)}: its "
            f"accuracy is {figures}. Give the one of its training with {option('pixel_scale')}."
        )
    note(f"Took the pixel scale {fitting[0]}: the accuracy is {figures}.")
    return fitting[0]


def _judged(outputs: Outputs, y: np.ndarray) -> tuple[np.ndarray, bool]:
    """How right each answer is, and whether the mistakes show inputs that are far too large."""
    if outputs.multi_label:
        return ((outputs.values > (0 if outputs.are_logits else 0.5)) == y).mean(axis=1), False
    margins = outputs.logits.max(axis=1) - outputs.logits[np.arange(len(y)), y]
    wrong = outputs.top != y
    return ~wrong, bool(wrong.sum() > 2 and np.median(margins[wrong]) > _ABSURD_MARGIN)


def _numberings(images: ImageSet) -> list[np.ndarray]:
    """The labels; and also with 2 before 10, where nobody has said that 10 comes first."""
    assert images.labels is not None
    names = images.class_names or []
    if not images.is_order_assumed or names == in_natural_order(names):
        return [images.labels]
    return [images.labels, outputs_of(names, in_natural_order(names), "the images")[images.labels]]


def settle_class_order(images: ImageSet, predict: Callable[[np.ndarray], np.ndarray]) -> None:
    """Renumber the images' classes, if the classes that it predicts for their rows ask for that."""
    if len(both := _numberings(images)) == 1:
        return
    rows = np.random.default_rng(0).permutation(np.flatnonzero(both[0] != both[1]))[:N_TRIED]
    if not len(rows):
        return
    top, names = predict(rows), images.class_names or []
    as_text, as_numbers = (top == y[rows] for y in both)
    if is_clearly_better(as_numbers, as_text, sigmas=2):
        images.renumber(names := in_natural_order(names))
        images._notes.append(f"The model's answers show the class order {listed(names)}.")
    elif not is_clearly_better(as_text, as_numbers, sigmas=2):
        raise ValueError(
            f"The model's classes could be in the order {listed(names)}, or "
            f"{listed(in_natural_order(names))}. List them with {option('class_names')}."
        )
