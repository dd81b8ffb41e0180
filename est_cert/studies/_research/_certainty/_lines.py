"""The certainty study's experiments at each preset's size, their tasks and their figures."""

import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.choices import CERTAINTY_METHODS
from est_cert._base.outputs import softmax
from est_cert.calibration import TemperatureScaling
from est_cert.metrics import ece_noise_floor, summarize
from est_cert.studies._research._engine import Data, Runner, Task
from est_cert.studies._research._network_tasks import (
    labelled_data,
    pooled_logits,
    predict_images,
    splits_of,
    training_tasks,
)
from est_cert.studies._study import Record
from est_cert.studies._train._methods import MethodSettings
from est_cert.training import Recipe

_SWAG_RATE = 0.005  # the report says only that the rate falls; this halves it
N_BINS = 20  # as in the report


@dataclass(frozen=True, kw_only=True)
class Line:
    """One network at one size. The defaults are the report's."""

    name: str
    title: str
    network: str
    train_size: int
    dataset: str = "mnist"
    calibration_size: int = 2000
    test_size: int = 40_000
    methods: tuple[str, ...] = CERTAINTY_METHODS
    epochs: int = 10
    swag_epochs: int = 120
    swag_momentum: float = 0.9
    n_members: int = 10
    n_samples: int = 30
    dropout_rate: float | None = None
    n_seeds: int = 1
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        check_count("The number of seeds", self.n_seeds)
        check_count("SWAG's epochs", self.swag_epochs, minimum=5)
        for method in self.methods:
            check_choice("Each method", method, CERTAINTY_METHODS)

    def training_of(self, method: str, seed: int) -> MethodSettings:
        swag = Recipe(epochs=self.swag_epochs, momentum=self.swag_momentum)
        return MethodSettings(
            network=self.network,
            method=method if method in ("swag", "dropout") else "baseline",
            recipe=swag if method == "swag" else Recipe(epochs=self.epochs),
            swag_rate=_SWAG_RATE if method == "swag" else None,
            n_members=self.n_members if method == "ensemble" else 1,
            n_samples=self.n_samples,
            dropout_rate=self.dropout_rate if method == "dropout" else None,
            mixed_precision=self.mixed_precision,
            seed=seed,
        )


_LENET = Line(name="lenet5", title="LeNet-5", network="lenet5", train_size=900, n_seeds=3)
# Dropout comes before every layer, so such deep networks need a low rate to learn.
_deep = partial(Line, dropout_rate=0.02)
_DEEP = [  # the momentum is from the report's section 4.2
    _deep(name="vgg16", title="VGG-16", network="vgg16", train_size=5000, swag_momentum=0.5),
    _deep(name="resnet50", title="ResNet-50", network="resnet50", train_size=6000),
]


def _reduced(line: Line) -> Line:
    """Small enough to run every method on a CPU, and with a baseline of its own to judge them."""
    return replace(
        line,
        name=f"{line.name}_reduced",
        title=f"{line.title}, reduced",
        train_size=640,
        calibration_size=1000,
        test_size=1500,
        epochs=6,
        swag_epochs=10,
        swag_momentum=0.9,  # it has only 100 steps in which to learn
        n_members=3,
        n_samples=5,
    )


PRESETS = {
    "quick": [
        replace(
            _LENET,
            dataset="digits",
            calibration_size=300,
            test_size=500,
            swag_epochs=16,
            n_members=3,
            n_samples=5,
            n_seeds=1,
        )
    ],
    "cpu": [
        _LENET,
        *(replace(line, test_size=10_000, methods=("baseline", "temperature")) for line in _DEEP),
        *map(_reduced, _DEEP),
    ],
    "paper": [_LENET, *_DEEP],
}


class Trial:
    def __init__(self, line: Line, seed: int) -> None:
        self.line, self.seed = line, seed
        splits, label = splits_of(line, seed), f"{line.name} seed {seed}"
        self.calibration, self.test = labelled_data(splits.calibration), labelled_data(splits.test)
        data = labelled_data(splits.train), self.calibration, splits.num_classes
        self.networks = {
            method: training_tasks(label, line.training_of(method, seed), *data)
            for method in line.methods
        }

    def tasks_of(self, method: str) -> list[Task]:
        """Each network's test predictions; for temperature scaling, those for its fit come last."""
        tasks = [_prediction(network, "test", self.test) for network in self.networks[method]]
        if method == "temperature":
            tasks.append(_prediction(self.networks[method][0], "calibration", self.calibration))
        return tasks

    def outcome(self, method: str, runner: Runner) -> tuple[Record, tuple[np.ndarray, np.ndarray]]:
        """The method's figures, and the test labels with its probabilities."""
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
        return figures | extra, (labels, proba)


def _prediction(network: Task, part: str, images: Data) -> Task:
    label = f"predict {network.label.removeprefix('train ')}: {part}"
    return Task(label, predict_images, {}, {"model": network, "images": images})
