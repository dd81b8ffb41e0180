"""Planning an audit, and scoring its images."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from est_cert._base.arguments import (
    check_choice,
    check_count,
    check_fraction,
    check_number,
    option,
    refuse_unused,
)
from est_cert._base.files import PathLike, writable_folder
from est_cert._base.pixels import BYTE_RANGE, pixel_statistics
from est_cert._base.progress import one_line, progress_bar, say
from est_cert._base.scored import CLEAN, Shifts, shifts_of
from est_cert._keras._running.scorer import Classifier
from est_cert.calibration import CALIBRATORS
from est_cert.corruptions import NAMES, corrupt
from est_cert.model import CalibratedModel, UserJob
from est_cert.report import Report
from est_cert.studies._audit._measure import Audit, NewImages, open_new_images
from est_cert.studies._audit._report import audit_report, multi_label_report
from est_cert.studies._audit._verdict import flags_of, next_commands
from est_cert.studies._study import Recalibrations

DEFAULT_CORRUPTIONS = ("shot_noise", "defocus_blur", "motion_blur", "fog", "brightness")
_MIN_IMAGES = 40


def audit(
    model: PathLike | Classifier | CalibratedModel,
    data: PathLike | tuple[Any, Any],
    *,
    out: PathLike | None = None,
    new_data: PathLike | tuple[Any, ...] | None = None,
    witness: PathLike | keras.Model | None = None,
    multi_label: bool = False,
    corruptions: Sequence[str] = DEFAULT_CORRUPTIONS,
    severities: Sequence[int] = (1, 3, 5),
    max_images: int = 4000,
    max_minutes: float | None = None,
    pixel_scale: str | None = None,
    from_logits: bool = False,
    class_names: PathLike | Sequence[str] | None = None,
    image_size: Sequence[int] | None = None,
    resize: str | None = None,
    labels: PathLike | None = None,
    max_errors: Sequence[float] = (0.01, 0.05, 0.1, 0.2),
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Fit every calibrator on half of the images, and test on the rest, clean and corrupted.

    Parameters
    ----------
    model : keras.Model, Predictor, CalibratedModel or path
        A trained classifier, or its file. One that is calibrated already is judged as it was saved.
    data : a folder with a subfolder for each class, an .npz file, or raw pixels as ``(x, y)``
        Images that the model was not trained on.
    out : path or None, default=None
        The folder for the report. None writes nothing.
    new_data : a folder, an .npz file, ``(x,)`` or ``(x, y)``, optional
        Images from a new source, which the verdict is then about. If they have labels, the
        methods are compared on them.
    witness : keras.Model, str or path, optional
        For the feature-aware method; see `est_cert.model.UserJob.open`.
    multi_label : bool, default=False
        As in `est_cert.CalibratedModel`.
    corruptions : sequence of str
        What to test on; by default shot noise, defocus blur, motion blur, fog and brightness. No
        calibrator is fitted on these. With none, only clean images are used, which is about 20
        times faster.
    severities : sequence of int, default=(1, 3, 5)
        Of those corruptions, from 1 to 5.
    max_images : int, default=4000
        At least 40. A random part of the images is used to stay within it.
    max_minutes : float or None, default=None
        Use only as many images as fit in about this time. None sets no limit.
    pixel_scale : "0-255", "0-1", "signed", "imagenet" or "caffe", default=None
        What the model expects. The default is the images' own scale.
    from_logits : bool, default=False
        Whether the model gives logits.
    class_names : list, or a file with one on each line, default=None
        In the model's order. The default is the subfolders' alphabetical order.
    image_size : (height, width) or None, default=None
        For a model that takes any size.
    resize : str, optional
        How the model's training brought image files to its size; see `est_cert.data.open_images`.
    labels : path, optional
        A CSV of file and class, if the images don't lie in class folders.
    max_errors : sequence of float, default=(0.01, 0.05, 0.1, 0.2)
        The error rates for which to seek abstention thresholds.
    seed : int, default=0
        For the choice of images, and the corruptions.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        Also written to ``out``, if that is given.

    Examples
    --------
    >>> print(audit("model.keras", "held_out", out="runs/audit"))  # doctest: +SKIP
    """
    if out is not None:
        writable_folder(out)
    fitted, tested = _plan_shifts(corruptions, severities)
    check_count("max_images", max_images, minimum=_MIN_IMAGES)
    for rate in max_errors:
        check_fraction("Each error rate", rate)
    if max_minutes is not None:
        check_number("max_minutes", max_minutes)
    reading: dict[str, Any] = {
        "pixel_scale": pixel_scale,
        "from_logits": from_logits,
        "class_names": class_names,
        "image_size": image_size,
        "resize": resize,
        "labels": labels,
        "multi_label": multi_label,
        "witness": witness,
    }
    job = UserJob.open(model, data, **reading)
    if len(job.images) < _MIN_IMAGES:
        raise ValueError(
            f"An audit needs at least {_MIN_IMAGES} images; there are {len(job.images)}."
        )
    if job.scorer.multi_label:
        refuse_unused("to a multi-label head", new_data=new_data, witness=witness)
        fitted = {}
    new_job = None if new_data is None else open_new_images(new_data, job)
    n_passes = 1 + (len(fitted) + len(tested)) / 2
    minutes_per_image = _seconds_per_image(job, n_passes) / 60
    n_images = min(len(job.images), max_images)
    if max_minutes is not None:
        n_images = min(n_images, max(_MIN_IMAGES, int(max_minutes / minutes_per_image)))
    fit_rows, test_rows = job.split(n_images // 2, n_images - n_images // 2, seed)
    if progress:
        say(
            f"Auditing {n_images:,} of {len(job.images):,} images will take about "
            f"{max(1, round(n_images * minutes_per_image))} min. To bound that, set "
            f"{option('max_minutes')}, {option('max_images')} or {option('corruptions', ())}."
        )
    warning = job.check_pixels(fit_rows, test_rows)
    for note in job.images.notes if progress else ():
        say(one_line(note))
    describes = tested or (job.calibrator and job.calibrator.needs.pixel_statistics)
    statistics = pixel_statistics if describes else None
    score_pixels = partial(job.scorer.score, statistics=statistics, value_range=BYTE_RANGE)
    with progress_bar("Auditing", round(n_images * n_passes), shown=progress) as advance:
        score = partial(score_pixels, advance=advance)
        held_out = score(job.stream(fit_rows), None, fitted, features=[CLEAN], seed=[seed, 0])
        test = score(job.stream(test_rows), None, tested, features=[CLEAN, *tested], seed=[seed, 1])

    flags = flags_of(reading | {"pixel_scale": job.pixel_scale})
    settings = {
        "model": model if isinstance(model, str | os.PathLike) else type(model).__name__,
        "pixel_scale": job.pixel_scale,
        "from_logits": job.from_logits,
        "image_shape": job.shape,
        "resize": job.resize,
        "fitted_on": list(fitted),
        "tested_on": list(tested),
        "seed": seed,
        "flags": shlex.join(flags),
    }
    commands_for = partial(next_commands, model=model, data=data, flags=flags, new_data=new_data)
    if job.scorer.multi_label:
        report = multi_label_report(held_out, test, job, settings, commands_for)
    else:
        measured = Audit(Recalibrations(held_out, saved=job.calibrator), test, max_errors)
        new = None
        if new_job is not None:
            rows = np.random.default_rng(seed).permutation(len(new_job.images))[:max_images]
            with progress_bar("New images", len(rows), shown=progress) as advance:
                stream, labelled = new_job.stream(rows), new_job.images.labels is not None
                scored = score_pixels(stream, labelled=labelled, features=[CLEAN], advance=advance)
            new = NewImages.judge(new_job, rows, scored, measured)
        report = audit_report(measured, job, test_rows, settings, warning, commands_for, new)
    if out is not None:
        report.write(out)
    return report


def _plan_shifts(corruptions: Sequence[str], severities: Sequence[int]) -> tuple[Shifts, Shifts]:
    names = [corruptions] if isinstance(corruptions, str) else list(corruptions)
    for name in names:
        check_choice("Each corruption", name, NAMES)
    for severity in severities:
        check_number("Each severity", severity, 1, 5)
    tested = shifts_of(names, sorted(severities))
    if not tested:
        return {}, {}
    fitted: dict[Any, Any] = {}
    for key, kind in CALIBRATORS.items():
        needs = kind().needs
        unseen = [name for name in needs.corruptions if name not in names]
        if needs.corruptions and not unseen:
            seen = ", ".join(needs.corruptions)
            raise ValueError(
                f"{seen} is what the {key} method learns from, so it can't be tested on."
            )
        fitted |= shifts_of(unseen, needs.severities)
    return fitted, tested


def _seconds_per_image(job: UserJob, n_passes: float) -> float:
    def timed(work: Callable[[], Any]) -> tuple[Any, float]:
        started = time.perf_counter()
        return work(), time.perf_counter() - started

    x, decoding = timed(lambda: job.images.read(job.shape, np.arange(_MIN_IMAGES)))
    score = partial(job.scorer.score, x, labelled=False, features=[CLEAN])
    score()  # the first call traces the graph
    _, network = timed(score)
    corrupting = timed(lambda: corrupt(x, "gaussian_noise", 3))[1] if n_passes > 1 else 0
    # Each image is decoded twice: once beforehand, to find any that is broken.
    return (2 * decoding + n_passes * network + (n_passes - 1) * corrupting) / len(x)
