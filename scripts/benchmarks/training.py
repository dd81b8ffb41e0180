"""One CPU training step, beside stock Keras. Each side needs its own process for its settings."""

import json
import os
import subprocess
import sys

import numpy as np

from est_cert._base.process import configure_process
from scripts.benchmarks.timing import agreement, race, report

STEPS = {"resnet50": 4, "vgg16": 3, "resnet20": 12, "lenet5": 60}


def measure(is_ours: bool) -> dict[str, tuple[float, float]]:
    if is_ours:
        configure_process()
    import keras

    from est_cert.networks import FACTORIES, fast_on_cpu

    rng, found = np.random.default_rng(0), {}
    x, y = rng.uniform(0, 255, (64, 32, 32, 3)).astype(np.float32), rng.integers(10, size=64)
    for name, n_steps in STEPS.items():
        model = FACTORIES[name](x.shape[1:], 10, seed=0)
        model = fast_on_cpu(model) if is_ours else model
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
        times, losses = race(lambda model=model: model.train_on_batch(x, y), rounds=n_steps)  # type: ignore[misc]
        found[name] = (times[0], float(losses[0]))
    return found


def measured(side: str, **settings: str) -> dict[str, list[float]]:
    command = [sys.executable, "-m", __spec__.name, side]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def compare() -> None:
    ours = measured("ours")
    # Whether oneDNN is on by default depends on the CPU, and it decides the outcome.
    peers = {
        "stock Keras": measured("stock"),
        "stock Keras, oneDNN off": measured("stock", TF_ENABLE_ONEDNN_OPTS="0"),
    }
    for peer, theirs in peers.items():
        for name in STEPS:
            check = agreement("loss", ours[name][1], theirs[name][1], 1e-3)
            report(f"Training step, {name}", peer, ours[name][0], theirs[name][0], check)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1] == "ours")))
    else:
        compare()
