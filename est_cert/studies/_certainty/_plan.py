"""The tasks of one line and seed, and the figures that come from them."""

import time
from dataclasses import dataclass

import numpy as np

from est_cert._base.outputs import softmax
from est_cert.calibration import TemperatureScaling
from est_cert.data import load_splits
from est_cert.metrics import ece_noise_floor, summarize
from est_cert.studies._certainty._lines import Line
from est_cert.studies._engine._runner import Runner
from est_cert.studies._engine._tasks import Data, Task
from est_cert.studies._network_tasks import (
    labelled_data,
    pooled_logits,
    predict_images,
    training_tasks,
)
from est_cert.studies._study import Record

N_BINS = 20  # as in the report


@dataclass(frozen=True)
class Outcome:
    figures: Record
    labels: np.ndarray
    proba: np.ndarray


class Trial:
    def __init__(self, line: Line, seed: int) -> None:
        self.line, self.seed = line, seed
        splits = load_splits(
            line.dataset,
            train_size=line.train_size,
            calibration_size=line.calibration_size,
            test_size=line.test_size,
            seed=seed,
        )
        train, self.calibration, self.test = map(
            labelled_data, (splits.train, splits.calibration, splits.test)
        )
        data = (train, self.calibration, splits.num_classes)
        self.networks = {
            method: training_tasks(
                f"{line.name} seed {seed}", line.training_of(method, seed), *data
            )
            for method in line.methods
        }

    def tasks_of(self, method: str) -> list[Task]:
        """Each network's test predictions; for temperature scaling, those for its fit come last."""
        tasks = [_prediction(network, "test", self.test) for network in self.networks[method]]
        if method == "temperature":
            tasks.append(_prediction(self.networks[method][0], "calibration", self.calibration))
        return tasks

    def outcome(self, method: str, runner: Runner) -> Outcome:
        predictions = [runner.result(task) for task in self.tasks_of(method)]
        training = sum(float(runner.field(task, "seconds")) for task in self.networks[method])
        labels, temperature = self.test.arrays["y"], 1.0
        extra: Record = {}
        if method == "temperature":
            started, held_out = time.perf_counter(), predictions.pop()
            scaling = TemperatureScaling(from_logits=True)
            scaling.fit(held_out["logits"][0], self.calibration.arrays["y"])
            training += float(held_out["seconds"]) + time.perf_counter() - started
            extra["temperature"] = temperature = scaling.temperature_
        members = [prediction["logits"][0] for prediction in predictions]
        if method == "ensemble":
            extra["best_member_nll"] = min(summarize(labels, softmax(m))["nll"] for m in members)
        proba = softmax(pooled_logits(members), temperature)
        figures = {
            "line": self.line.name,
            "seed": self.seed,
            "method": method,
            **summarize(labels, proba, n_bins=N_BINS),
            "ece_noise_floor": ece_noise_floor(proba, n_bins=N_BINS, n_simulations=50),
            "overconfidence": np.mean(proba.max(1) - (proba.argmax(1) == labels)),
            "training_seconds": training,
            "prediction_seconds": sum(float(one["seconds"]) for one in predictions),
        }
        return Outcome(figures | extra, labels, proba)


def _prediction(network: Task, part: str, images: Data) -> Task:
    label = f"predict {network.label.removeprefix('train ')}: {part}"
    return Task(label, predict_images, {}, {"model": network, "images": images})
