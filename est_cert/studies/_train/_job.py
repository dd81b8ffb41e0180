"""Train or fine-tune a network, calibrate it, and test it."""

import dataclasses
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.arguments import check_choice, option, refuse_unused
from est_cert._base.choices import FINE_TUNINGS, NETWORKS
from est_cert._base.files import PathLike, atomic_path, writable_file, writable_folder
from est_cert._base.groups import check_groups
from est_cert._base.outputs import Outputs
from est_cert._base.progress import one_line, say
from est_cert._base.scored import Needs
from est_cert._keras._running.scorer import Scorer, networks_of
from est_cert._keras.device import device_name
from est_cert.calibration import CALIBRATORS
from est_cert.corruptions import NAMES
from est_cert.methods import Predictor
from est_cert.metrics import (
    bootstrap_interval,
    ece_noise_floor,
    expected_calibration_error,
    negative_log_likelihood,
    summarize,
)
from est_cert.model import CalibratedModel
from est_cert.report import Report
from est_cert.studies._pages import Claim, can_export, counted_classes, noise_widening
from est_cert.studies._study import Record, overridden
from est_cert.studies._train._data import TrainData, named_data, own_data
from est_cert.studies._train._methods import MethodSettings, as_arguments, train_method
from est_cert.studies._train._report import training_report
from est_cert.training import Recipe

_DIGIT_SETS = ("mnist", "digits")  # contrast barely harms them, so the paper uses rotation
_ONLY_OF_SOME_RUNS = ("network.keras", "network.estcert", "model.estcert", "split.csv")


def train_and_calibrate(
    out: PathLike,
    *,
    network: PathLike = "lenet5",
    dataset: str | None = None,
    data: PathLike | None = None,
    fine_tune: str | None = None,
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
    class_weight: str | Mapping[int, float] | None = None,
    class_names: PathLike | Sequence[str] | None = None,
    labels: PathLike | None = None,
    groups: str | None = None,
    image_size: Sequence[int] | None = None,
    resize: str | None = None,
    pixel_scale: str | None = None,
    mixed_precision: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """The job of ``est-cert train``, whose flags are these arguments and the recipe's.

    Beside the report, ``out`` gets the trained network (network.keras, or network.estcert for a
    sampling method), the calibrated model (model.estcert), and predictions.npz. They replace an
    earlier run's only once all are made. The same call resumes a killed run from its last epoch.

    Parameters
    ----------
    out : path
        The folder for report.html, results.json, and the tables and pictures.
    network : str or path, default="lenet5"
        A key of `est_cert.networks.FACTORIES`; or, to fine-tune with a new head, a saved Keras
        model, a name in ``keras.applications`` or a KerasHub preset.
    dataset : str or None, default=None
        One of `est_cert.data.DATASETS`. None means "mnist", unless ``data`` is given.
    data : path or None, default=None
        Your own images: a folder with a subfolder for each class, or an .npz file.
    fine_tune : {"head", "all"} or None, default=None
        Which layers of a pretrained network train. None means "head".
    method : str, default="baseline"
        How it is trained and sampled: "baseline", "ensemble", "swag", "dropout", "ll_dropout",
        "svi", "ll_svi" or "laplace". "ll" means the last layer only.
    calibration : str, default="temperature"
        A key of `est_cert.calibration.CALIBRATORS`, or "none".
    corruption : str or None, default=None
        What "surrogate" or "shift_aware" learns from. None keeps the calibrator's own, except that
        "surrogate" gets rotation on "mnist" and "digits".
    recipe : Recipe or None, default=None
        None means ``Recipe()``, or for a pretrained network Adam with early stopping.
    train_size, calibration_size, test_size : int or None, default=None
        As in `est_cert.data.load_splits`. Of ``data``, calibration and test each get 15% by
        default, and at most 5,000. Early stopping takes a tenth of the training part.
    n_members : int or None, default=None
        Networks in an ensemble. None means 10.
    n_samples : int or None, default=None
        Draws for SWAG, dropout, SVI and Laplace. None means 30.
    dropout_rate : float or None, default=None
        None means 0.1 for "dropout", 0.3 for "ll_dropout", and otherwise 0.
    swag_start : int or None, default=None
        The epoch of SWAG's first snapshot, from 0. None means half of the epochs.
    swag_rate : float or None, default=None
        The learning rate from then on. None means the recipe's.
    class_weight : dict, "balanced" or None, default=None
        As in `est_cert.training.train`.
    class_names, labels, resize : optional
        How ``data`` is read, as in `est_cert.data.open_images`.
    groups : str or None, default=None
        A column of ``labels``, such as the patient. Each group stays in one part, as do copies of
        an image, and intervals count groups.
    image_size : (height, width) or None, default=None
        The size at which ``data`` is read. None means the first image's, or 224 px if it is larger.
    pixel_scale : {"0-255", "0-1", "signed", "imagenet", "caffe"} or None, default=None
        What a saved model expects. None means raw pixels.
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
    if network in NETWORKS:
        refuse_unused(f"to {network}, which is not pretrained", fine_tune=fine_tune)
    else:
        fine_tune = fine_tune or "head"
    default_recipe = Recipe(**FINE_TUNINGS.get(fine_tune or "", {}))
    settings = MethodSettings(
        network=str(network),
        method=method,
        recipe=recipe or default_recipe,
        fine_tune=fine_tune,
        pixel_scale=pixel_scale,
        class_weight=class_weight,
        dropout_rate=dropout_rate,
        swag_start=swag_start,
        swag_rate=swag_rate,
        mixed_precision=mixed_precision,
        seed=seed,
    )
    settings = overridden(settings, n_members=n_members, n_samples=n_samples)
    is_swag, schedules = method == "swag", (Recipe().schedule, default_recipe.schedule)
    refuse_unused(
        f"to the method {method}",
        n_members=method != "ensemble" and n_members,
        n_samples=method in ("baseline", "ensemble") and n_samples,
        swag_start=not is_swag and swag_start,
        swag_rate=not is_swag and swag_rate,
        schedule=is_swag and settings.recipe.schedule not in schedules,
    )
    reading = {"class_names": class_names, "labels": labels, "groups": groups, "resize": resize}
    plan = ((train_size, calibration_size, test_size), bool(settings.recipe.patience), seed)
    dataset = dataset or ("mnist" if data is None else None)
    corruption = _corruption_for(calibration, corruption, dataset)
    if data is None:
        refuse_unused("to a named data set", image_size=image_size, **reading)
        splits = named_data(str(dataset), *plan)
    else:
        refuse_unused("to your own data", dataset=dataset)
        splits = own_data(data, *plan, image_size, reading | {"resize": resize or "bilinear"})
    head = Outputs.read(np.zeros((1, splits.num_classes)), True)
    if calibration != "none" and not CALIBRATORS[calibration].suits(head):
        others = ", ".join(key for key, kind in CALIBRATORS.items() if kind.suits(head))
        raise ValueError(
            f"{calibration} can't calibrate {head.n_classes} classes. Set "
            f"{option('calibration')} to one of {others}."
        )
    parts = splits.parts
    for note in splits.notes if progress else ():
        say(one_line(note))
    with _staged_run(out) as (folder, checkpoints):
        started = time.perf_counter()
        learnt_from = parts["train"], parts.get("validation"), splits.num_classes
        trained = train_method(settings, *learnt_from, checkpoints=checkpoints, progress=progress)
        seconds = time.perf_counter() - started
        name = "network.keras" if method == "baseline" else "network.estcert"
        with atomic_path(folder / name) as draft:
            trained.save(draft)
        model = None
        if calibration != "none":
            options = {"corruption": corruption, "seed": seed, **splits.model_options}
            model = CalibratedModel(trained, method=calibration, **options)
            units = splits.groups.get("calibration")
            model.fit(*as_arguments(parts["calibration"]), groups=units, progress=progress)
            model.save(folder / "model.estcert")
        figures, arrays, events = _test(trained, method, model, splits)
        with atomic_path(folder / "predictions.npz") as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]
        splits.write_split(folder / "split.csv")
        choices: Record = {"dataset": dataset, "data": data, "calibration": calibration}
        choices |= {"corruption": corruption, "image_shape": parts["train"].x.shape[1:]}
        results = {
            "job": "train",
            "settings": dataclasses.asdict(settings) | choices | splits.model_options,
            "sizes": splits.sizes,
            "device": device_name(),
            "training_seconds": seconds,
            "losses": [one.history.history for one in networks_of(trained)],
            "notes": splits.notes,
            "figures": figures,
        }
        report = training_report(results, events, out, can_export(trained))
        report.write(folder)
    return report


def _corruption_for(calibration: str, corruption: str | None, dataset: str | None) -> str | None:
    check_choice("calibration", calibration, (*CALIBRATORS, "none"))
    if corruption is None:
        return "rotation" if calibration == "surrogate" and dataset in _DIGIT_SETS else None
    takers = [key for key, kind in CALIBRATORS.items() if kind().needs.corruptions]
    if calibration not in takers:
        raise ValueError(f"A corruption applies only to the calibrations {' and '.join(takers)}.")
    check_choice("corruption", corruption, NAMES)
    return corruption


def _test(
    trained: keras.Model | Predictor, method: str, model: CalibratedModel | None, data: TrainData
) -> tuple[Record, dict[str, np.ndarray], dict[str, Any]]:
    figures: Record = {}
    test, outputs = data.parts["test"], None
    groups = check_groups(data.groups.get("test"), len(test.y))
    if method == "ensemble":
        samples = trained.predict_samples(test.x)
        figures["member_nll"] = [negative_log_likelihood(test.y, one) for one in samples]
        outputs = Outputs.read(samples.mean(axis=0, dtype=np.float64), False)
    if model is not None and (outputs is None or model.calibrator_.needs != Needs()):
        outputs = model.observe(test.x)
    elif outputs is None:
        scorer = Scorer(trained)
        outputs = Outputs.read(scorer.scores(test.x), scorer.gives_logits)
    proba, answers = outputs.finish(outputs.proba()), outputs.top
    figures["before"] = summarize(test.y, proba)
    arrays = {"labels": test.y, "probs": proba}
    events = {"before": (answers == test.y, proba.max(axis=1))}
    if model is not None:
        calibrator = model.calibrator_
        figures["after"] = calibrator.evaluate(outputs, test.y)
        answers = calibrator.predict(outputs)
        events["after"] = answers == test.y, calibrator.predict_confidence(outputs)
        arrays |= {"uncalibrated": proba, "probs": calibrator.predict_proba(outputs)}
        if "temperature_" in calibrator.saved_fields:
            figures["temperature"] = calibrator.temperature_
    for stage, pair in events.items():
        figures[stage]["ece_noise_floor"] = ece_noise_floor(pair[1]) * noise_widening(*pair, groups)
        figures[stage]["ece_interval"] = bootstrap_interval(
            expected_calibration_error, *pair, groups=groups
        )
        figures[stage]["accuracy_interval"] = Claim.of(*pair, groups).interval
    figures["per_class"] = counted_classes(test.y, answers)
    return figures, arrays, events


@contextmanager
def _staged_run(out: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield a folder whose files move to ``out`` if the block succeeds, and one for checkpoints."""
    folder = writable_folder(out)
    checkpoints = folder / ".checkpoints"
    shutil.rmtree(stage := checkpoints / "run", ignore_errors=True)
    try:
        yield stage, checkpoints
        # Every target is checked before the first file moves.
        made = [file for file in stage.rglob("*") if file.is_file()]
        moves = {file: writable_file(folder / file.relative_to(stage)) for file in made}
        stale = [n for n in _ONLY_OF_SOME_RUNS if (folder / n).is_file() and stage / n not in made]
        moves |= {folder / name: writable_file(folder / "earlier" / name) for name in stale}
        for source, target in moves.items():
            source.replace(target)
        if stale:
            say(f"Moved an earlier run's {', '.join(stale)} to {folder / 'earlier'}.")
    except BaseException:
        for network in stage.glob("network.*"):
            say(f"The trained network is kept as {network}.")
        with suppress(OSError):
            checkpoints.rmdir()  # if it is empty
        raise
    shutil.rmtree(checkpoints, ignore_errors=True)
