"""One CPU training step, beside stock Keras. Each side needs its own process for its settings."""

import json
import subprocess
import sys

import numpy as np

from est_cert._process import configure_process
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


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1] == "ours")))
        sys.exit()
    command = [sys.executable, "-m", __spec__.name]
    ours, stock = (json.loads(subprocess.check_output([*command, s])) for s in ("ours", "stock"))
    for name in STEPS:
        check = agreement("loss", ours[name][1], stock[name][1], 1e-3)
        report(f"Training step, {name}", "stock Keras", ours[name][0], stock[name][0], check)
