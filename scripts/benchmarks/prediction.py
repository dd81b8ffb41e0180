"""What calibration and last-layer sampling add to a forward pass."""

import numpy as np

from est_cert import CalibratedModel
from est_cert.methods import MCDropout, VariationalModel
from est_cert.networks import resnet20
from scripts.benchmarks.timing import agreement, race, report

N_IMAGES, BATCH_SIZE = 1024, 64


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(N_IMAGES, 32, 32, 3), dtype=np.uint8)
    plain = resnet20(x.shape[1:], 10, dropout_rate=0.1, dropout_layers="last", seed=0)
    variational = resnet20(x.shape[1:], 10, variational="last", train_size=1000, seed=0)
    held_out = (x[:256], rng.integers(10, size=256))
    calibrated = {
        f"Calibrated predict, {method}": CalibratedModel(plain, method=method).fit(*held_out)
        for method in ("temperature", "surrogate")
    }
    sampled = {
        "Last-layer dropout, 128 samples": MCDropout(plain, n_samples=128, last_layer_only=True),
        "Last-layer SVI, 128 samples": VariationalModel(variational, n_samples=128),
    }
    models = calibrated | sampled
    times, found = race(
        lambda: plain.predict(x, batch_size=BATCH_SIZE, verbose=0),
        *(lambda model=model: model.predict(x) for model in models.values()),
    )
    for work, seconds, proba in zip(models, times[1:], found[1:]):
        if work in calibrated:
            check = agreement("classes", proba.argmax(axis=1), found[0].argmax(axis=1), 0)
        else:
            samples = sampled[work].predict_samples(x[:BATCH_SIZE])
            check = agreement("mean of its samples", proba[:BATCH_SIZE], samples.mean(0), 1e-4)
        report(work, "ResNet-20's own `predict`", seconds, times[0], check, cost=True)


if __name__ == "__main__":
    main()
