"""Train a named network, calibrate it, and test it."""

import dataclasses
import shutil
import time
import warnings
from typing import Any

import numpy as np

from est_cert._base.arguments import check_choice, refuse_unused
from est_cert._base.files import PathLike, atomic_path, writable_folder
from est_cert._base.outputs import Outputs
from est_cert._base.pixel_statistics import pixel_statistics
from est_cert._keras.device import device_name
from est_cert._keras.scorer import Classifier, Scorer
from est_cert.calibration import CALIBRATORS
from est_cert.corruptions import NAMES
from est_cert.data import Labelled, load_splits
from est_cert.methods import DeepEnsemble
from est_cert.metrics import (
    bootstrap_interval,
    ece_noise_floor,
    expected_calibration_error,
    negative_log_likelihood,
    summarize,
)
from est_cert.model import CalibratedModel
from est_cert.report import Report, Section, Table
from est_cert.studies._diagrams import reliability_picture
from est_cert.studies._methods import MethodSettings, train_method
from est_cert.studies._study import Record, overridden
from est_cert.training import Recipe

_DIGIT_SETS = ("mnist", "digits")  # contrast barely harms them, so the paper uses rotation
_METRIC_NAMES = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "ece_noise_floor": "ECE noise floor",
    "aece": "AECE",
    "amce": "AMCE",
}


def train_and_calibrate(
    out: PathLike,
    *,
    network: str = "lenet5",
    dataset: str = "mnist",
    method: str = "baseline",
    calibration: str = "temperature",
    corruption: str | None = None,
    recipe: Recipe | None = None,
    train_size: int | None = None,
    calibration_size: int | None = None,
    test_size: int | None = None,
    n_members: int | None = None,
    n_samples: int | None = None,
    dropout_rate: float | None = None,
    swag_start: int | None = None,
    swag_rate: float | None = None,
    mixed_precision: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """The job of ``est-cert train``, whose flags are these arguments and the recipe's.

    Beside the report, ``out`` gets the trained network (network.keras, or network.estcert for a
    sampling method), the calibrated model (model.estcert), and predictions.npz.

    Parameters
    ----------
    out : path
        The folder for report.html, results.json, and the tables and pictures.
    network : str, default="lenet5"
        A key of `est_cert.networks.FACTORIES`.
    dataset : str, default="mnist"
        One of `est_cert.data.DATASETS`.
    method : str, default="baseline"
        How it is trained and sampled: "baseline", "ensemble", "swag", "dropout", "ll_dropout",
        "svi" or "ll_svi". "ll" means the last layer only.
    calibration : str, default="temperature"
        A key of `est_cert.calibration.CALIBRATORS`, or "none".
    corruption : str or None, default=None
        What "surrogate" or "shift_aware" learns from. None keeps the calibrator's own, except that
        "surrogate" gets rotation on "mnist" and "digits".
    recipe : Recipe or None, default=None
        None means ``Recipe()``.
    train_size, calibration_size, test_size : int or None, default=None
        As in `est_cert.data.load_splits`.
    n_members : int or None, default=None
        Networks in an ensemble. None means 10.
    n_samples : int or None, default=None
        Draws for SWAG, dropout and SVI. None means 30.
    dropout_rate : float or None, default=None
        None means 0.1 for "dropout", 0.3 for "ll_dropout", and otherwise 0.
    swag_start : int or None, default=None
        The epoch of SWAG's first snapshot, from 0. None means half of the epochs.
    swag_rate : float or None, default=None
        The learning rate from then on. None means the recipe's.
    mixed_precision : bool, default=False
        Compute in float16 on a GPU, or bfloat16 on a CPU. Logits stay in float32.
    seed : int, default=0
        Repeats a run on a CPU.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        As written to ``out``.

    Examples
    --------
    >>> print(train_and_calibrate("runs/mlp", network="mlp", dataset="digits"))  # doctest: +SKIP
    """
    settings = MethodSettings(
        network=network,
        method=method,
        recipe=recipe or Recipe(),
        dropout_rate=dropout_rate,
        swag_start=swag_start,
        swag_rate=swag_rate,
        mixed_precision=mixed_precision,
        seed=seed,
    )
    settings = overridden(settings, n_members=n_members, n_samples=n_samples)
    is_swag, is_sampled = method == "swag", method not in ("baseline", "ensemble")
    refuse_unused(
        f"to the method {method}",
        n_members=method != "ensemble" and n_members,
        n_samples=not is_sampled and n_samples,
        swag_start=not is_swag and swag_start,
        swag_rate=not is_swag and swag_rate,
        schedule=is_swag and settings.recipe.schedule != Recipe().schedule,
    )
    corruption = _corruption_for(calibration, corruption, dataset)
    folder = writable_folder(out)
    splits = load_splits(
        dataset,
        train_size=train_size,
        calibration_size=calibration_size,
        test_size=test_size,
        seed=seed,
    )
    started = time.perf_counter()
    trained = train_method(
        settings,
        splits.train,
        splits.calibration,
        splits.num_classes,
        checkpoint_dir=folder / ".members",
        progress=progress,
    )
    seconds = time.perf_counter() - started
    name = "network.keras" if method == "baseline" else "network.estcert"
    with atomic_path(folder / name) as draft:
        trained.save(draft)
    for other in {"network.keras", "network.estcert", "model.estcert"} - {name}:
        is_rewritten = other == "model.estcert" and calibration != "none"
        if (folder / other).exists() and not is_rewritten:
            warnings.warn(
                f"{folder / other} is from an earlier run, and not this one.", stacklevel=2
            )
    shutil.rmtree(folder / ".members", ignore_errors=True)

    model = None
    if calibration != "none":
        model = CalibratedModel(trained, method=calibration, corruption=corruption, seed=seed)
        model.fit(*splits.calibration, progress=progress).save(folder / "model.estcert")
    figures, arrays, events = _test(trained, model, splits.test)
    with atomic_path(folder / "predictions.npz") as draft:
        np.savez(draft, **arrays)  # type: ignore[arg-type]
    choices = {"dataset": dataset, "calibration": calibration, "corruption": corruption}
    results = {
        "job": "train",
        "settings": dataclasses.asdict(settings) | choices,
        "sizes": splits.sizes,
        "device": device_name(),
        "training_seconds": seconds,
        "figures": figures,
    }
    report = _report(results, events)
    report.write(folder)
    return report


def _corruption_for(calibration: str, corruption: str | None, dataset: str) -> str | None:
    check_choice("calibration", calibration, (*CALIBRATORS, "none"))
    if corruption is None:
        return "rotation" if calibration == "surrogate" and dataset in _DIGIT_SETS else None
    takers = [key for key, kind in CALIBRATORS.items() if kind().needs.corruptions]
    if calibration not in takers:
        raise ValueError(f"A corruption applies only to the calibrations {' and '.join(takers)}.")
    check_choice("corruption", corruption, NAMES)
    return corruption


def _test(
    trained: Classifier, model: CalibratedModel | None, test: Labelled
) -> tuple[Record, dict[str, np.ndarray], dict[str, Any]]:
    scorer = Scorer(trained)
    figures: Record = {}
    if isinstance(trained, DeepEnsemble):
        samples = trained.predict_samples(test.x)
        figures["member_nll"] = [negative_log_likelihood(test.y, one) for one in samples]
        scores = samples.mean(axis=0, dtype=np.float64)
    else:
        scores = scorer.scores(test.x)
    outputs = Outputs.read(scores, scorer.gives_logits)
    proba, correct = outputs.finish(outputs.proba()), outputs.top == test.y
    figures["before"] = summarize(test.y, proba)
    arrays = {"labels": test.y, "probs": proba}
    events = {"before": (correct, proba.max(axis=1))}
    if model is not None:
        if (calibrator := model.calibrator_).needs.pixel_statistics:
            outputs = dataclasses.replace(outputs, pixel_statistics=pixel_statistics(test.x))
        figures["after"] = calibrator.evaluate(outputs, test.y)
        events["after"] = (
            calibrator.predict(outputs) == test.y,
            calibrator.predict_confidence(outputs),
        )
        arrays |= {"uncalibrated": proba, "probs": calibrator.predict_proba(outputs)}
        if hasattr(calibrator, "temperature_"):
            figures["temperature"] = calibrator.temperature_
    for stage, pair in events.items():
        figures[stage]["ece_noise_floor"] = ece_noise_floor(pair[1])
        figures[stage]["ece_interval"] = bootstrap_interval(expected_calibration_error, *pair)
    return figures, arrays, events


def _report(results: Record, events: dict[str, Any]) -> Report:
    settings, figures = results["settings"], results["figures"]
    names = {"before": "Uncalibrated", "after": f"With {settings['calibration']}"}
    table = Table(
        "metrics",
        f"On {results['sizes']['test']:,} test images",
        ["", *_METRIC_NAMES.values(), "ECE, 95% interval"],
        [
            [
                names[stage],
                *(figures[stage][key] for key in _METRIC_NAMES),
                "{:.4f} to {:.4f}".format(*figures[stage]["ece_interval"]),
            ]
            for stage in events
        ],
    )
    title = f"{settings['network']} on {settings['dataset']} ({settings['method']})"
    summary: list[str | Table] = [
        f"Trained {title} on {results['sizes']['train']:,} images, in "
        f"{results['training_seconds']:.0f} s on the {results['device'].upper()}.",
        table,
    ]
    if "temperature" in figures:
        summary.append(f"The temperature is {figures['temperature']:.3f}.")
    if "member_nll" in figures:
        summary.append(
            f"The ensemble's NLL is {figures['before']['nll']:.4f}, and its best member's is "
            f"{min(figures['member_nll']):.4f}."
        )
    caption = "Each bin's accuracy, with its 95% interval. Below the diagonal is overconfident."
    picture = reliability_picture("reliability", caption, {names[s]: events[s] for s in events})
    return Report(title, summary, [Section("Reliability", [picture])], results)
