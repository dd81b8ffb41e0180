"""Checks, on a few images, that a model is one fixed function and that we run it as it runs."""

from collections.abc import Callable

import keras
import numpy as np
from scipy.special import expit

from est_cert._base.outputs import Outputs
from est_cert._keras._running.inference import Inference

N_PROBED = 8
_REPEAT_TOLERANCE = 1e-3
_TOLERANCE = 0.05  # leaves room for half precision, and for a GPU's rounding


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
