"""Choosing the shift study's cases, and running them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from est_cert._base.arguments import check_choice, refuse_unused
from est_cert._base.files import PathLike, writable_folder
from est_cert._keras.scorer import Classifier
from est_cert.model import UserJob
from est_cert.report import Report
from est_cert.studies._engine._runner import Runner
from est_cert.studies._engine._tasks import unpack
from est_cert.studies._shift._cases import OWN_MODEL, PRESETS, Case
from est_cert.studies._shift._plan import plan_case
from est_cert.studies._shift._report import shift_report
from est_cert.studies._shift._sources import named_sources, own_sources
from est_cert.studies._study import failure_notes, overridden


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
    scheduler: str | None = None,
    progress: bool = True,
) -> Report:
    """Run the study, or resume it, and write its report to ``out``.

    The arguments are the flags of ``est-cert study shift``; None keeps the preset's value. With
    ``model`` and ``data``, it studies that model on those images, and trains nothing.
    ``published`` is a CIFAR-10-C or ImageNet-C folder, to use in place of our corruptions.
    """
    check_choice("preset", preset, PRESETS)
    if (model is None) != (data is None):
        raise ValueError("A model needs data, and data needs a model: give both, or neither.")
    if model is None:
        refuse_unused(
            "without a model",
            pixel_scale=pixel_scale,
            from_logits=from_logits,
            class_names=class_names,
            image_size=image_size,
        )
    else:
        refuse_unused(
            "to a given model",
            epochs=epochs,
            train_size=train_size,
            n_members=n_members,
            n_samples=n_samples,
            mixed_precision=mixed_precision,
        )
    available = {
        case.name: case for case in (PRESETS[preset] if model is None else [OWN_MODEL[preset]])
    }
    for name in cases or ():
        check_choice("Each case", name, available)
    chosen = [
        overridden(
            _with_epochs(available[name], epochs),
            methods=methods and tuple(methods),
            surrogate=surrogate,
            corruptions=corruptions and tuple(corruptions),
            train_size=train_size,
            calibration_size=calibration_size,
            test_size=test_size,
            n_members=n_members,
            n_samples=n_samples,
            mixed_precision=mixed_precision,
            seed=seed,
        )
        for name in dict.fromkeys(cases or available)
    ]
    runner = Runner(writable_folder(out) / "cache", scheduler, progress)
    if model is None:
        sources = [named_sources(case) for case in chosen]
    else:
        job = UserJob.open(
            model,
            data,
            pixel_scale=pixel_scale,
            from_logits=from_logits,
            class_names=class_names,
            image_size=image_size,
        )
        # A model with ImageNet's classes gets the paper's ImageNet figures beside its own.
        chosen = [overridden(chosen[0], dataset="imagenet" if job.n_classes == 1000 else None)]
        sources = [own_sources(chosen[0], job, from_logits, model)]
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
    report = shift_report(results, failure_notes(runner.failures))
    report.write(out)
    return report


def _with_epochs(case: Case, epochs: int | None) -> Case:
    recipes = {name: overridden(recipe, epochs=epochs) for name, recipe in case.recipes.items()}
    return overridden(case, recipe=overridden(case.recipe, epochs=epochs), recipes=recipes)
