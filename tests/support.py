"""Small models and data that many tests use."""

import subprocess
import sys
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.special import softmax

from est_cert.data import load_splits


def overconfident(n_rows=2000, n_classes=5, temperature=2.0, seed=0):
    """Logits and labels whose best temperature is known, since the labels are drawn with it."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2 * temperature, (n_rows, n_classes))
    cumulative = softmax(logits / temperature, axis=1).cumsum(axis=1)
    return logits, (rng.random((n_rows, 1)) > cumulative[:, :-1]).sum(axis=1)


class SimulatedNetwork:
    """Calibrated when clean. Shift weakens the signal and raises a few classes' logits."""

    def __init__(self, n_classes, signal=2.5, seed=0):
        self.n_classes, self.signal = n_classes, signal
        self.rng = np.random.default_rng(seed)

    def labels(self, n_rows, classes=None):
        return self.rng.choice(self.n_classes if classes is None else classes, n_rows)

    def logits(self, y, strength=0.0):
        noise = self.rng.normal(size=(len(y), self.n_classes))
        bias = self.rng.normal(size=self.n_classes)
        bias = (bias - bias.mean()) / bias.std()
        truth = np.eye(self.n_classes)[y] * self.signal * (1 - 0.6 * strength)
        return self.signal * (truth + noise + strength * bias)

    def shifted(self, y):
        return {(name, s): self.logits(y, s / 5) for name in "abc" for s in (1, 3, 5)}


class Clusters:
    """Features in one normal cluster for each class, and the logits of the best linear head.

    A shift moves them all alike, partly towards some classes, and so only misleads the head.
    """

    def __init__(self, n_classes, width=32, gap=3.5, seed=0):
        self.rng = np.random.default_rng(seed)
        directions = self.rng.normal(size=(n_classes + 1, width))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        self.centres = gap * directions[1:]
        self.move = 4 * directions[0] + 0.7 * (self.centres[-1] - self.centres[0])

    def draw(self, n_rows, shift=0.0, mix=None):
        shares = None if mix is None else np.divide(mix, np.sum(mix))
        y = self.rng.choice(len(self.centres), n_rows, p=shares)
        features = self.centres[y] + shift * self.move
        features += self.rng.normal(size=features.shape)
        return features @ self.centres.T, features, y


@cache
def digits():
    return load_splits("digits")


def small_cnn(seed=0, activation="softmax", n_outputs=10, variational=False):
    """For 8x8 digits, with everything that behaves differently in training."""
    import keras
    from keras import layers

    from est_cert._keras.seeding import seeded
    from est_cert.networks import FlipoutConv2D, FlipoutDense

    with seeded(seed):
        conv, dense, options = layers.Conv2D, layers.Dense, {}
        if variational:
            conv, dense, options = FlipoutConv2D, FlipoutDense, {"train_size": 1000}
        return keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                layers.Rescaling(1 / 255),
                layers.GaussianNoise(0.05),
                conv(8, 3, activation="relu", **options),
                layers.BatchNormalization(momentum=0.8),
                layers.Dropout(0.1),
                layers.Flatten(),
                layers.Dropout(0.2),
                dense(n_outputs, activation=activation, **options),
            ]
        )


@cache
def trained_cnn(seed=0, variational=False):
    from est_cert.training import Recipe, train

    model = small_cnn(seed, variational=variational)
    return train(model, *digits().train, recipe=Recipe(epochs=2), seed=seed)


def labels_for(method, y):
    """Platt scaling takes only a sigmoid, so its question is whether a digit is above 4."""
    return (y > 4).astype(int) if method == "platt" else y


@cache
def calibrated_cnn(method):
    """Shared, since a fit on corrupted images takes seconds. Copy it before any change."""
    from est_cert import CalibratedModel
    from est_cert.calibration import CALIBRATORS
    from est_cert.training import Recipe, train

    network, (x, y) = trained_cnn(), digits().calibration
    if method == "platt":
        network, data = small_cnn(activation="sigmoid", n_outputs=1), digits().train
        train(network, data.x, labels_for(method, data.y), recipe=Recipe(epochs=2), seed=0)
    calibrator = CALIBRATORS[method]() if isinstance(method, str) else method
    corruption = "rotation" if calibrator.needs.corruptions else None
    model = CalibratedModel(
        network,
        method=method,
        corruption=corruption,
        class_names="abcdefghij"[: 2 if method == "platt" else 10],
    )
    return model.fit(x, labels_for(method, y))


def with_pixel_strength(model, strength):
    """A copy of a shift-aware model in which the pixels matter, whatever its fit found."""
    changed = copy(model)
    changed.calibrator_ = copy(model.calibrator_)
    softening = replace(model.calibrator_.image_temperature_, strength=strength)
    changed.calibrator_.image_temperature_ = softening
    return changed


def state_of(model):
    """Every variable's bytes, including moving statistics and seed states."""
    return [variable.numpy().tobytes() for variable in model.variables]


def modules_loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.splitlines()[-1].split())
