"""A simulated screening model, whose truth is known."""

import numpy as np
from scipy.special import expit, logit, ndtr

SEPARATION = 2.0
LAYOUTS = ("alone", "fives", "unequal")


def patients(rng, n_rows, layout):
    """Each row's patient."""
    if layout == "unequal":
        return np.repeat(np.arange(n_rows), rng.geometric(0.25, n_rows))[:n_rows]
    return np.arange(n_rows) // (5 if layout == "fives" else 1)


def screening(rng, n_rows, layout="alone", prevalence=0.5, alike=0.8):
    """Labels, calibrated probabilities and groups. A class's readings are normal, with spread 1."""
    who = patients(rng, n_rows, layout)
    y = rng.random(n_rows) < prevalence
    noise = alike**0.5 * rng.normal(size=n_rows)[who] + (1 - alike) ** 0.5 * rng.normal(size=n_rows)
    odds = SEPARATION * (noise + SEPARATION * (y[who] - 0.5)) + np.log(
        prevalence / (1 - prevalence)
    )
    return y[who].astype(int), expit(odds), None if layout == "alone" else who


def true_rates(threshold):
    """The sensitivity and specificity of a threshold, where the prevalence is 0.5."""
    reading = logit(np.clip(threshold, 0, 1)) / SEPARATION
    return ndtr(SEPARATION / 2 - reading), ndtr(SEPARATION / 2 + reading)
