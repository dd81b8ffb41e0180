"""Checks of a model's outputs: what kind of scores they are, where its graph doesn't show it; and,
on a few images, that it is one fixed function and that we run it as it runs.
"""

from collections.abc import Callable

import keras
import numpy as np
from scipy.special import expit

from est_cert._base.arguments import option
from est_cert._base.inputs import check_probabilities, sums_to_one
from est_cert._base.outputs import Outputs
from est_cert._keras._graph.views import Head
from est_cert._keras._running.inference import Inference

_NAME = "the model's output"
_ENOUGH_VALUES = 24  # fewer logits could all lie from 0 to 1 by chance
N_PROBED = 8
_REPEAT_TOLERANCE = 1e-3
_TOLERANCE = 0.05  # leaves room for half precision, and for a GPU's rounding


def head_of_scores(scores: np.ndarray) -> Head:
    """What scores of shape (N, K) look like."""
    if not (scores.min() >= -1e-4 and scores.max() <= 1 + 1e-4):
        return "open"
    if scores.shape[1] == 1:
        return "sigmoid"
    return "softmax" if sums_to_one(scores).all() else "sigmoids"


def checked_probabilities(scores: np.ndarray) -> np.ndarray:
    """A model's outputs as probabilities, or an error that says what they are instead."""
    if head_of_scores(scores) == "sigmoids":
        raise ValueError(
            "The model's outputs lie from 0 to 1 but don't sum to 1, so they look like "
            f"{scores.shape[1]} separate sigmoids, as in a multi-label model. If it is one, set "
            f"{option('multi_label', True)}, and give each image a 0 or 1 for each label. The "
            "sampling methods can't take one."
        )
    advice = f"If it gives logits, set {option('from_logits', True)}."
    return check_probabilities(scores, _NAME, logits_advice=advice)


def check_claimed_logits(scores: np.ndarray) -> None:
    """Catch an activation that no graph shows. A second one would distort every confidence."""
    head = head_of_scores(scores)
    if head == "open" or scores.size < _ENOUGH_VALUES:
        return
    found = f"{option('from_logits', True)} is set, but the model's outputs all lie from 0 to 1"
    if head == "softmax":
        raise ValueError(f"{found} and sum to 1, so they are probabilities. Leave it out.")
    # The logits of a few like images may lie in that range, but not all over it.
    if np.ptp(scores) > 0.5 and len(np.unique(scores)) >= _ENOUGH_VALUES:
        raise ValueError(f"{found}, so they are a sigmoid's probabilities. Leave it out.")


def check_repeatable(proba_of: Callable[[np.ndarray], np.ndarray], images: np.ndarray) -> None:
    first = proba_of(images)
    if np.abs(proba_of(images) - first).max() > _REPEAT_TOLERANCE:
        raise ValueError(
            "The model gives other outputs each time that it sees the same images. Dropout or a "
            "random layer is probably called with training=True. Build it without that argument; "
            "est_cert.methods.MCDropout then samples the dropout repeatably."
        )
    if np.abs(proba_of(images[[0] * len(images)])[0] - first[0]).max() > _TOLERANCE:
        raise ValueError(
            "The model's output for an image depends on the other images of its batch. Batch norm "
            "is probably called with training=True. Build it without that argument."
        )


def check_own_predict(
    model: keras.Model, inputs: np.ndarray, proba: np.ndarray, from_logits: bool, multi_label: bool
) -> None:
    """``proba`` is what we made of ``inputs``, with two columns for a sigmoid."""
    own = np.asarray(_own_outputs(model, inputs), np.float32).reshape(len(inputs), -1)
    if multi_label:
        own = expit(own) if from_logits else own
    elif from_logits:
        own = Outputs.read(own, True).proba()
    elif own.shape[1] == 1:
        own = np.concatenate([1 - own, own], axis=1)
    if own.shape != proba.shape or np.abs(own - proba).max() > _TOLERANCE:
        raise ValueError(
            "The model's own predict() gives other outputs than its layers do, so it runs a "
            "preprocessor or another step outside them. Make that step a layer of the model, or "
            "take it out of predict() and pass it as `preprocess`."
        )


def _own_outputs(model: keras.Model, inputs: np.ndarray) -> np.ndarray:
    steps = ("predict", "predict_step", "make_predict_function")
    predict = getattr(model, "own_predict", model.predict)
    is_stock = all(getattr(model, step).__module__.startswith("keras.") for step in steps)
    if is_stock and predict == model.predict:
        return Inference([model], as_they_are=True).run(inputs)
    # On JAX, Keras's predict() loses the weights if it fails.
    variables = model.variables if keras.backend.backend() == "jax" else []
    kept = [np.array(variable) for variable in variables]
    try:
        return keras.tree.flatten(predict(inputs, verbose=0))[0]
    except BaseException:
        for variable, value in zip(variables, kept):
            variable.assign(value)
        raise
