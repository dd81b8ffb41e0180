"""Whole epochs with augmentation beside a well-tuned stock ``fit``, and what members share."""

from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from est_cert.networks import FACTORIES, lenet5
from est_cert.training import Recipe, train, train_ensemble
from est_cert.training._trainer import Trainer
from scripts.benchmarks.timing import clock, report, timed

BATCH_SIZE, SHIFT = 64, 4
STEPS = {"lenet5": 64, "resnet20": 16, "resnet50": 4}  # in an epoch
N_MEMBERS = 5


def images(n_rows: int, side: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """Noise whose brightness gives its class away."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=n_rows)
    noise = rng.integers(100, size=(n_rows, side, side, 3), dtype=np.uint8)
    return noise + (16 * y).astype(np.uint8)[:, None, None, None], y


def stock_epochs(model: Any, x: np.ndarray, y: np.ndarray, n_epochs: int) -> list[float]:
    """The time of each epoch after the first, which compiles."""

    def augmented(image: Any, label: Any) -> tuple[Any, Any]:
        padded = tf.pad(tf.image.random_flip_left_right(image), [[SHIFT] * 2] * 2 + [[0, 0]])
        return tf.cast(tf.image.random_crop(padded, x.shape[1:]), "float32"), label

    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x))
    batches = rows.map(augmented, tf.data.AUTOTUNE).batch(BATCH_SIZE, drop_remainder=True)
    optimizer, ends = keras.optimizers.SGD(0.001, momentum=0.9), []
    model.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=32)
    stamp = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(clock()))
    data = batches.prefetch(tf.data.AUTOTUNE)
    model.fit(data, epochs=n_epochs, shuffle=False, verbose=0, callbacks=[stamp])
    return np.diff(ends).tolist()


def our_epochs(model: Any, x: np.ndarray, y: np.ndarray, n_epochs: int) -> list[float]:
    run_epoch, ends = Trainer.run_epoch, []

    def stamped(*arguments: Any) -> float:
        loss = run_epoch(*arguments)
        ends.append(clock())
        return loss

    recipe = Recipe(epochs=n_epochs, learning_rate=0.001, flip=True, shift=SHIFT)
    with patch.object(Trainer, "run_epoch", stamped):
        train(model, x, y, recipe=recipe, seed=0)
    return np.diff(ends).tolist()


def compare_epochs(steps: dict[str, int]) -> None:
    for name, n_steps in steps.items():
        x, y = images(n_steps * BATCH_SIZE)
        ours, stock = (FACTORIES[name](x.shape[1:], 10, seed=0) for _ in range(2))
        times = min(our_epochs(ours, x, y, 4)), min(stock_epochs(stock, x, y, 4))
        losses = [model.history.history["loss"][-1] for model in (ours, stock)]
        check = "last losses {:.2f} and {:.2f}".format(*losses)
        report(f"Epoch of {len(x):,} images, {name}", "tuned stock `fit`", *times, check)


def compare_members() -> None:
    """Compiling counts here. It is the certainty study's size: 900 images, and 10 epochs."""
    (x, y), factory = images(900), partial(lenet5, (32, 32, 3), 10)
    train(factory(), x[:64], y[:64], recipe=Recipe(epochs=1))  # TensorFlow's own warm-up
    ours = timed(lambda: train_ensemble(factory, x, y, n_members=N_MEMBERS, min_accuracy=0))
    apart = timed(lambda: [train(factory(), x, y) for _ in range(N_MEMBERS)])
    report("Five LeNet-5 members", "five calls of `train`", ours, apart, "", cost=True)


if __name__ == "__main__":
    compare_epochs(STEPS)
    compare_members()
