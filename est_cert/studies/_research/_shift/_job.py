"""Choosing the shift study's cases, and running them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from est_cert._base.arguments import check_choice, refuse_unused
from est_cert._base.files import PathLike, writable_folder
from est_cert._keras._running.scorer import Classifier
from est_cert.model import UserJob
from est_cert.report import Report
from est_cert.studies._research._engine import Runner, unpack
from est_cert.studies._research._shift._plan import (
    OWN_MODEL,
    PRESETS,
    Case,
    named_sources,
    own_sources,
    plan_case,
)
from est_cert.studies._research._shift._report import shift_report
from est_cert.studies._study import chosen_cases, overridden


def shift_study(
    out: PathLike,
    *,
    preset: str = "quick",
    cases: Sequence[str] | None = None,
    methods: Sequence[str] | None = None,
    surrogate: str | None = None,
    corruptions: Sequence[str] | None = None,
    epochs: int | None = None,
    train_size: int | None = None,
    calibration_size: int | None = None,
    test_size: int | None = None,
    n_members: int | None = None,
    n_samples: int | None = None,
    mixed_precision: bool = False,
    seed: int = 0,
    published: PathLike | None = None,
    model: PathLike | Classifier | None = None,
    data: PathLike | None = None,
    pixel_scale: str | None = None,
    from_logits: bool = False,
    class_names: PathLike | Sequence[str] | None = None,
    image_size: Sequence[int] | None = None,
    resize: str | None = None,
    labels: PathLike | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Report:
    """Run the study, or resume it, and write its report to ``out``.

    The study is that of "Uncertainty for Deep Image Classifiers on Out-of-Distribution Data". The
    arguments are the flags of ``est-cert study shift``; None keeps the preset's value.

    Parameters
    ----------
    out : path
        The folder for report.html, results.json, and the tables and pictures.
    preset : {"quick", "cpu", "paper"}, default="quick"
        A minute or two; hours on 2 cores; or full size, for a GPU.
    cases, methods : sequences of str or None, default=None
        Run only these of the preset's cases, and only these methods.
    surrogate : str or None, default=None
        The corruption to calibrate on.
    corruptions : sequence of str or None, default=None
        The corruptions to test on.
    epochs : int or None, default=None
        Passes over the training images.
    train_size, calibration_size, test_size : int or None, default=None
        The number of images in each split.
    n_members : int or None, default=None
        Networks in an ensemble.
    n_samples : int or None, default=None
        Draws for SWAG, dropout and SVI.
    mixed_precision : bool, default=False
        Compute in float16 on a GPU, or bfloat16 on a CPU. Logits stay in float32.
    seed : int, default=0
        Repeats a run on a CPU.
    published : path or None, default=None
        A CIFAR-10-C or ImageNet-C folder, to use in place of our corruptions.
    model : keras.Model, Predictor, path or None, default=None
        Study this model on ``data``, and train nothing.
    data : path or None, default=None
        Its held-out images: a folder with a subfolder for each class, or an .npz file.
    pixel_scale, from_logits, class_names, image_size, resize, labels : optional
        How the model and its images are read, as in `audit`.
    scheduler : str or None, default=None
        The address of a Dask cluster. None runs on this machine.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        As written to ``out``.

    Examples
    --------
    >>> print(shift_study("runs/shift", preset="quick"))  # doctest: +SKIP
    """
    check_choice("preset", preset, PRESETS)
    if (model is None) != (data is None):
        raise ValueError("A model needs data, and data needs a model: give both, or neither.")
    reading: dict[str, Any] = {
        "pixel_scale": pixel_scale,
        "from_logits": from_logits,
        "class_names": class_names,
        "image_size": image_size,
        "resize": resize,
        "labels": labels,
    }
    training = {"train_size": train_size, "n_members": n_members, "n_samples": n_samples}
    if model is None:
        refuse_unused("without a model", **reading)
    else:
        refuse_unused(
            "to a given model", epochs=epochs, mixed_precision=mixed_precision, **training
        )
    available = PRESETS[preset] if model is None else [OWN_MODEL[preset]]
    chosen = chosen_cases(
        [_with_epochs(case, epochs) for case in available],
        cases,
        methods=methods and tuple(methods),
        surrogate=surrogate,
        corruptions=corruptions and tuple(corruptions),
        calibration_size=calibration_size,
        test_size=test_size,
        mixed_precision=mixed_precision,
        seed=seed,
        **training,
    )
    runner = Runner(writable_folder(out) / "cache", scheduler, progress)
    if model is None:
        sources = [named_sources(case) for case in chosen]
    else:
        job = UserJob.open(model, data, **reading)
        # A model with ImageNet's classes gets the paper's ImageNet figures beside its own.
        chosen = [overridden(chosen[0], dataset="imagenet" if job.n_classes == 1000 else None)]
        sources = [own_sources(chosen[0], job, model)]
    # No corrupted copy of MNIST was published with these sets.
    folders = [Path(published) if published and c.dataset != "mnist" else None for c in chosen]
    plans = [plan_case(*parts) for parts in zip(chosen, sources, folders)]
    runner.run(task for plan in plans for task in plan.values())

    outcomes = [
        {
            "settings": dataclasses.asdict(case) | source.model_options | {"published": folder},
            "sizes": source.sizes,
            "notes": source.notes,
            "figures": {
                name: unpack(runner.result(task))
                for name, task in plan.items()
                if runner.is_done(task)
            },
        }
        for case, source, folder, plan in zip(chosen, sources, folders, plans)
    ]
    results = {"job": "shift", "preset": preset, "cases": outcomes, "failures": runner.failures}
    report = shift_report(results)
    report.write(out)
    return report


def _with_epochs(case: Case, epochs: int | None) -> Case:
    recipes = {name: overridden(recipe, epochs=epochs) for name, recipe in case.recipes.items()}
    return overridden(case, recipe=overridden(case.recipe, epochs=epochs), recipes=recipes)
