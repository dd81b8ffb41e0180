"""What a model's graph and answers show: its pixel scale, its class order, or a misleading fit."""

import warnings
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.optimize import linear_sum_assignment

from est_cert._base.arguments import option
from est_cert._base.choices import PIXEL_SCALES
from est_cert._base.class_names import check_class_count, in_natural_order, listed, outputs_of
from est_cert._base.events import near_chance
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import (
    BYTE_RANGE,
    ImageShape,
    ValueRange,
    is_another_scale,
    is_far_smaller,
)
from est_cert._base.scored import Scored
from est_cert._keras._running.chunks import Images
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.pixel_scales import rescalings_of, scaling_for
from est_cert._keras._running.scorer import Scorer, networks_of
from est_cert.data import ImageSet

RAW_PIXEL_GAIN = 0.02  # a Rescaling that shrinks more than this was made for raw pixels
_MIN_USEFUL_DROP = 0.1  # of the way from the clean accuracy to chance
_BLIND = 0.05  # how little probabilities vary between images that all look black
_ROWS_CHECKED = 2000
_IMAGES_THAT_SHOW_A_RANGE = 10
N_TRIED = 128
_BYTE_GAIN = 1 / 300  # a Rescaling that shrinks more than this was made for more than 8 bits
_ABSURD_MARGIN = 50  # in logits. No trained network is wrong by so much on most of its mistakes.


def check_fit(scored: Scored, scorer: Scorer, class_names: list[str] | None) -> None:
    check_class_count(class_names, scored.clean.n_classes, "The list of names, or the data,")
    check_answers(scored, scorer, class_names)
    if not scored.shifted:
        return
    sets = (scored.clean, *scored.shifted.values())
    clean, *shifted = (np.mean(outputs.top == scored.labels) for outputs in sets)
    if clean - min(shifted) < _MIN_USEFUL_DROP * (clean - 1 / scored.clean.n_classes):
        names = ", ".join(dict.fromkeys(name for name, _ in scored.shifted))
        warnings.warn(
            f"The corruption ({names}) barely lowers accuracy, from {clean:.1%} to "
            f"{min(shifted):.1%}, so it teaches little about shift. Choose another, such as "
            "rotation for digits.",
            stacklevel=4,
        )


def check_answers(scored: Scored, scorer: Scorer, class_names: list[str] | None) -> str | None:
    """Refuse a pixel scale or a class order that is plainly wrong. Return any warning's text."""
    outputs, labels = scored.clean, np.asarray(scored.labels)
    scorer.check_logits(outputs)
    rows = np.random.default_rng(0).permutation(len(labels))[:_ROWS_CHECKED]
    if outputs.multi_label:
        proba = np.stack([one.proba()[:, 1] for one in outputs[rows].labels()], axis=1)
        said, true, classes = proba > 0.5, labels[rows] == 1, np.arange(outputs.n_classes)
    else:
        proba, classes = outputs[rows].proba(), np.union1d(outputs.top[rows], labels[rows])
        said, true = (one[rows, None] == classes for one in (outputs.top, labels))
    # A network that was trained on pixels that were scaled twice still tells them apart.
    is_blind = proba.std(axis=0).max() < _BLIND or not _is_skilled(said, true)
    if is_blind and (reaching := _scaled_twice(scorer, scored.pixel_range)):
        raise ValueError(
            "The model rescales raw pixels itself, but those that reach it already run from "
            f"{reaching[0]:.4g} to {reaching[1]:.4g}. Give it the pixel scale 0-255: raw pixels, "
            f"with no {option('pixel_scale')} or other scaling before it."
        )
    _check_class_order(said, true, np.array(class_names)[classes] if class_names else classes)
    if outputs.multi_label:
        return None
    if not near_chance(accuracy := np.mean(outputs.top == labels), outputs.n_classes):
        return None
    message = (
        f"Accuracy is {accuracy:.1%}, near chance ({1 / outputs.n_classes:.1%}), and the "
        "confidence will say so. If the model should do better, check its training, the "
        "pixel scale, the resizing and the class order."
    )
    warnings.warn(message, stacklevel=5)
    return message


def check_new_scale(
    x: Images, scored: Scored, fitted: ValueRange, value_range: ValueRange | None
) -> None:
    """Refuse new images that are on another scale than those of the fit."""
    found, n_images = scored.pixel_range, len(scored.clean)
    are_bytes = getattr(x, "dtype", None) == np.uint8 and fitted[0] >= 0 and 16 < fitted[1] <= 255
    if isinstance(x, ImageStream) or are_bytes:  # however dark, their scale is known
        return
    if n_images < _IMAGES_THAT_SHOW_A_RANGE and not is_far_smaller(found, fitted):
        found = min(found[0], fitted[0]), max(found[1], fitted[1])  # only an excess counts
    if is_another_scale(found, fitted) and is_another_scale(found, value_range or fitted):
        raise ValueError(
            "These pixels run from {:.4g} to {:.4g}, but those of the fit ran from {:.4g} to "
            "{:.4g}. Bring them to the pixel scale of the fit. If they are on it, set the model's "
            "value_range to theirs.".format(*scored.pixel_range, *fitted)
        )


def is_clearly_better(right: np.ndarray, other: np.ndarray, sigmas: float = 3) -> bool:
    """McNemar's test of two sets of answers for the same images."""
    gains = np.subtract(right, other, dtype=float)
    return bool(gains.sum() > sigmas * np.linalg.norm(gains))


def _is_skilled(said: np.ndarray, true: np.ndarray) -> bool:
    """Whether marks for each image and class are well ahead of always giving the commoner mark."""
    return bool(np.sum(said != true) < 0.75 * np.minimum(true.sum(0), (~true).sum(0)).sum())


def _check_class_order(said: np.ndarray, true: np.ndarray, names: np.ndarray) -> None:
    """Half of the rows find the best match of outputs to labels, and the other half judge it."""
    together = said[::2].T.astype(np.float32) @ true[::2]
    ties = np.eye(len(names)) / 2  # which leave a class where it is
    meant = linear_sum_assignment(together + ties, maximize=True)[1]
    said, given, better = said[1::2], true[1::2], true[1::2, meant]
    n_right = ((said == y).sum(1) for y in (better, given))
    if is_clearly_better(*n_right) and _is_skilled(said, better):
        raise ValueError(
            f"The model does far better if its class order is {listed(names[meant])}. List its "
            f"classes in their order with {option('class_names')}, or renumber the labels."
        )


def _scaled_twice(scorer: Scorer, extremes: ValueRange) -> ValueRange | None:
    """Follow the pixels' extremes to a layer that expects raw ones, and gets scaled ones."""
    for layer in rescalings_of(scorer.first_steps + networks_of(scorer.model)[:1]):
        scale, offset = np.asarray(layer.scale), np.asarray(layer.offset)
        if np.abs(scale).max() < RAW_PIXEL_GAIN and is_far_smaller(extremes, BYTE_RANGE):
            return extremes
        extremes = np.min(extremes[0] * scale + offset), np.max(extremes[1] * scale + offset)
    return None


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
        scaled = scaling_for(scorer.image_shape, scale, shape)(pixels)
        outputs = scorer.score(scaled, labelled=False).clean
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
