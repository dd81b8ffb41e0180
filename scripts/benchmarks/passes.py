"""Whole jobs beside the bare forward passes that they need."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from est_cert import CalibratedModel
from est_cert._keras._running.inference import Inference
from est_cert._keras.device import suited_batch_size
from est_cert.methods import SWAGModel, SWAGPosterior
from est_cert.networks import FACTORIES
from scripts.benchmarks.epochs import images
from scripts.benchmarks.timing import agreement, race, report, timed

N_SAMPLES = 10


def bare_seconds(network: Any, x: np.ndarray) -> float:
    """For each image, in Keras's own ``predict``, at our batch size."""
    size = suited_batch_size(x[0].size)
    some = np.resize(x, (size * max(1, min(len(x), 2**22 // x[0].size) // size), *x.shape[1:]))
    (seconds,), _ = race(lambda: network.predict(some, batch_size=size, verbose=0), rounds=2)
    return seconds / len(some)


def time_and_passes(job: Callable[[], Any]) -> tuple[float, int]:
    """Tracing, corrupting and fitting all count against the job."""
    run, counts = Inference.run, []

    def counted(self: Any, batch: np.ndarray, *arguments: Any) -> np.ndarray:
        counts.append(len(batch))
        return run(self, batch, *arguments)

    with patch.object(Inference, "run", counted):
        return timed(job), sum(counts)


def compare_shift_aware_fit(name: str, side: int, n_images: int) -> None:
    (x, y), network = images(n_images, side), FACTORIES[name]((side, side, 3), 10, seed=0)
    model = CalibratedModel(network, method="shift_aware")
    seconds, n_passes = time_and_passes(lambda: model.fit(x, y))
    work = f"Shift-aware fit, {name}, {n_images:,} images of {side} px"
    bare = n_passes * bare_seconds(network, x)
    report(work, "its bare passes", seconds, bare, f"{n_passes:,} passes", cost=True)


def compare_feature_fit(n_images: int) -> None:
    """From the bare network to a fitted model, so tracing counts on both sides."""
    (x, y), build = images(n_images, 224), keras.applications.ResNet50
    first, second = (build(weights=None, classes=10) for _ in range(2))
    plain = timed(lambda: first.predict(x, verbose=0))
    ours = timed(lambda: CalibratedModel(second, method="feature_aware").fit(x, y))
    work = f"Feature-aware fit, ResNet-50, {n_images:,} images of 224 px"
    report(work, "its own `predict`", ours, plain, "", cost=True)


def compare_swag(name: str, n_images: int) -> None:
    x, network = images(n_images)[0], FACTORIES[name]((32, 32, 3), 10, seed=0)
    mean = np.concatenate([np.ravel(weight.numpy()) for weight in network.trainable_weights])
    deviation = np.full_like(mean, 1e-4)
    posterior = SWAGPosterior(mean, deviation**2, [deviation] * 20, 20)
    swag = SWAGModel(network, posterior, n_samples=N_SAMPLES, batch_norm_data=x[:64], seed=0)
    (ours,), (proba,) = race(lambda: swag.predict(x), rounds=1)
    check = agreement("mean of its samples", proba[:8], swag.predict_samples(x[:8]).mean(0), 1e-2)
    bare = N_SAMPLES * n_images * bare_seconds(network, x)
    work = f"SWAG, {N_SAMPLES} samples, {name}, {n_images:,} images"
    report(work, "its bare passes", ours, bare, check, cost=True)


if __name__ == "__main__":
    compare_feature_fit(400)
    compare_swag("resnet20", 512)
    compare_shift_aware_fit("resnet20", 32, 1000)
    compare_shift_aware_fit("small_cnn", 224, 48)
