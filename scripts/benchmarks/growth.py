"""Ten times the usual size, beside the usual size."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from scipy.special import softmax

from est_cert import CalibratedModel
from est_cert.calibration import FeatureAwareCalibration, TemperatureScaling
from est_cert.metrics import expected_calibration_error, summarize
from scripts.benchmarks.timing import (
    Work,
    clustered_features,
    overconfident_logits,
    peak_megabytes,
    race,
    report,
)


def grow(work: str, size: int, make: Callable[[int], Work], input_megabytes: float) -> None:
    large, usual = make(size), make(size // 10)
    times, _ = race(large, usual, rounds=1)
    check = f"peak {peak_megabytes(large):.0f} MB; the input is {input_megabytes:.0f} MB"
    report(work, "a tenth of the size", times[0], times[1], check, cost=True)


def on_arrays() -> None:
    logits, labels = overconfident_logits(10_000_000, 10)
    proba, fit = softmax(logits, axis=1), TemperatureScaling(from_logits=True).fit
    works: dict[str, Callable[[int], Work]] = {
        "Temperature fit": lambda n: partial(fit, logits[:n], labels[:n]),
        "ECE": lambda n: partial(expected_calibration_error, labels[:n], proba[:n]),
        "`summarize`": lambda n: partial(summarize, labels[:n], proba[:n]),
    }
    for name, make in works.items():
        grow(f"{name}, 10,000,000 x 10", len(labels), make, logits.nbytes / 1e6)


def on_features() -> None:
    features, labels = clustered_features(101_000, 1280, 10)
    head = np.stack([features[labels == label].mean(axis=0) for label in range(10)], axis=1)
    (old, new), fit = np.split(features, [1000]), FeatureAwareCalibration(from_logits=True).fit
    fitted = fit(old @ head, labels[:1000], features=old)
    new += head[:, 0] + 0.5  # a shift

    def judge(n_rows: int) -> np.ndarray:
        logits, some = new[:n_rows] @ head, new[:n_rows]
        adapted = fitted.adapted_to(logits, features=some)
        assert adapted.is_shifted_
        return adapted.predict_confidence(logits, features=some)

    work = "Feature-aware adapting and judging, 100,000 x 1,280"
    grow(work, len(new), lambda n_rows: partial(judge, n_rows), new.nbytes / 1e6)


def on_streamed_images() -> None:
    rng = np.random.default_rng(0)
    batch = (rng.integers(256, size=(100, 64, 64, 3), dtype=np.uint8), rng.integers(10, size=100))
    layers = keras.layers
    head = [layers.AveragePooling2D(8), layers.Flatten(), layers.Dense(10, "softmax")]
    network = keras.Sequential([keras.Input((64, 64, 3)), layers.Rescaling(1 / 255), *head])
    model = CalibratedModel(network, method="surrogate", severities=[5])

    def make(n_images: int) -> Work:
        return partial(model.fit, tf.data.Dataset.from_tensors(batch).repeat(n_images // 100))

    grow("Surrogate fit, 100,000 streamed images", 100_000, make, 1000 * batch[0].nbytes / 1e6)


if __name__ == "__main__":
    on_arrays()
    on_features()
    on_streamed_images()
