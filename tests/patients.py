"""A simulated screening model, whose truth is known."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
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


def write_clinic():
    """The files and names that docs/decide.md assumes. The brighter an image, the healthier."""
    import keras

    y, proba, who = screening(np.random.default_rng(0), 450, "fives", prevalence=0.4)
    x = np.tile((255 * proba).astype(np.uint8)[:, None, None, None], (1, 8, 8, 1))
    Path("scans").mkdir()
    for name, image in zip(files := [f"{row:03}.png" for row in range(len(x))], x):
        Image.fromarray(image[..., 0]).save(f"scans/{name}")
    labels = np.array(["glaucoma", "normal"])[y]
    table = pd.DataFrame({"file": files, "label": labels, "patient": who, "site": who % 2})
    for name in ("held_out.csv", "test.csv"):
        table.to_csv(name, index=False)
    table.assign(glaucoma=1 - proba, normal=proba).to_csv("scores.csv", index=False)
    steps = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1, "sigmoid")]
    network = keras.Sequential([keras.Input((8, 8, 1)), *steps])
    network.set_weights([np.full((1, 1), 1 / 32), np.full(1, -4)])
    network.save("screening.keras")
    return {"screening": network, "x": x, "y": y, "patients": who}
