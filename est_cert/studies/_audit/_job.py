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
from est_cert._base.commands import as_words
from est_cert._base.files import PathLike, writable_folder
from est_cert._base.pixels import pixel_statistics
from est_cert._base.progress import one_line, progress_bar, say
from est_cert._base.scored import CLEAN, ShiftKey, Shifts, shifts_of
from est_cert._keras._running.scorer import Classifier
from est_cert.calibration import CALIBRATORS
from est_cert.corruptions import NAMES, corrupt, family_of
from est_cert.model import CalibratedModel, UserJob
from est_cert.report import Report
from est_cert.studies._audit._folder import Folder
from est_cert.studies._audit._measure import MIN_IMAGES, Audit
from est_cert.studies._audit._multi_label import multi_label_report
from est_cert.studies._audit._new_images import NewImages, open_new_images
from est_cert.studies._audit._next import NextSteps, decision_flags
from est_cert.studies._audit._report import audit_report
from est_cert.studies._pages import can_export
from est_cert.studies._study import Recalibrations, Record

DEFAULT_CORRUPTIONS = ("shot_noise", "defocus_blur", "motion_blur", "fog", "brightness")
_USUAL_LIMIT, _N_CHECKED = 4000, 128


def audit(
    model: PathLike | Classifier | CalibratedModel,
    data: PathLike | tuple[Any, Any],
    *,
    out: PathLike | None = None,
    new_data: PathLike | tuple[Any, ...] | None = None,
    new_labels: PathLike | None = None,
    groups: str | None = None,
    by: str | None = None,
    witness: PathLike | keras.Model | None = None,
    multi_label: bool = False,
    corruptions: Sequence[str] | None = None,
    severities: Sequence[int] = (1, 3, 5),
    max_images: int | None = None,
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
    """Fit every calibrator on half of the images, and test on the rest, and on any new ones.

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
    new_labels : path, optional
        As ``labels``, for ``new_data``.
    groups : str, optional
        A column of ``labels`` and ``new_labels``, such as the patient. The split keeps each group
        together, and intervals and tests count groups.
    by : str, optional
        A column of ``new_labels``, or else of ``labels``, such as the site, to give results for.
    witness : keras.Model, str or path, optional
        For the feature-aware method; see `est_cert.model.UserJob.open`.
    multi_label : bool, default=False
        As in `est_cert.CalibratedModel`.
    corruptions : sequence of str, optional
        What to test on; by default shot noise, defocus blur, motion blur, fog and brightness, but
        none with ``new_data``. No calibrator is fitted on these. They take 15 times the passes.
    severities : sequence of int, default=(1, 3, 5)
        Of those corruptions, from 1 to 5.
    max_images : int, optional
        Use only a random part of this size, at least 40. By default the figures rest on at most
        4,000 images of each folder, and all are searched for wrong labels.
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
    default = DEFAULT_CORRUPTIONS if new_data is None else ()
    tested = _tested_shifts(default if corruptions is None else corruptions, severities)
    lessons = _lessons({name for name, _ in tested}) if tested else {}
    if max_images is not None:
        check_count("max_images", max_images, minimum=MIN_IMAGES)
    for rate in max_errors:
        check_fraction("Each error rate", rate)
    if max_minutes is not None:
        check_number("max_minutes", max_minutes)
    if new_data is None:
        refuse_unused("without new images", new_labels=new_labels)
    reading: Record = {
        "pixel_scale": pixel_scale,
        "from_logits": from_logits,
        "class_names": class_names,
        "image_size": image_size,
        "resize": resize,
        "labels": labels,
        "multi_label": multi_label,
        "witness": witness,
    }
    old_by, new_by = (by, None) if new_labels is None else (None, by)
    job = UserJob.open(model, data, **reading, other_columns=[*filter(None, (groups, old_by))])
    if len(job.images) < MIN_IMAGES:
        raise ValueError(
            f"An audit needs at least {MIN_IMAGES} images; there are {len(job.images)}."
        )
    if job.scorer.multi_label:
        refuse_unused("to a multi-label head", new_data=new_data, witness=witness, by=by)
        lessons = {}
    folder, new_folder = Folder(job, groups, old_by), None
    if new_data is not None:
        new_folder = open_new_images(new_data, job, new_labels, groups, new_by)
        if new_folder.job.images.labels is None and not (job.scorer.has_features or lessons):
            if corruptions is not None:
                raise ValueError(
                    "Without labels, new images are judged by their features, and this model's "
                    "can't be read. Give it a witness, or audit with the corruptions."
                )
            lessons = _lessons(set())  # shift_aware is then the only judge of them
    fitted: dict[ShiftKey, Any] = {}
    for key, names in lessons.items():
        fitted |= shifts_of(names, CALIBRATORS[key]().needs.severities)

    limit, n_passes = max_images or _USUAL_LIMIT, 1 + (len(fitted) + len(tested)) / 2
    n_images = _affordable(job, min(len(job.images), limit), n_passes, max_minutes, progress)
    rows = np.concatenate(halves := folder.halves(n_images, seed))
    # Seeking a broken file beforehand pays only if the work is long.
    warning = job.check_pixels(rows if n_passes > 1 else rows[:_N_CHECKED])
    for note in job.images.notes if progress else ():
        say(one_line(note))
    n_new = len(new_folder.job.images) if new_folder else 0
    new_rows = np.sort(np.random.default_rng(seed).permutation(n_new)[:limit])
    if max_images is max_minutes is None and not job.scorer.multi_label:
        folder.score_all_but(rows, progress)
        if new_folder:
            new_folder.score_all_but(new_rows, progress)
    describes = fitted or (job.calibrator and job.calibrator.needs.pixel_statistics)
    with progress_bar(
        "Auditing", round(len(rows) * n_passes) + len(new_rows), shown=progress
    ) as bar:
        each: Record = {"statistics": pixel_statistics if describes else None, "advance": bar}
        held_out = folder.score(halves[0], shifts=fitted, features=[CLEAN], seed=[seed, 0], **each)
        test = folder.score(
            halves[1], shifts=tested, features=[CLEAN, *tested], seed=[seed, 1], **each
        )
        scored = new_folder.score(new_rows, features=[CLEAN], **each) if new_folder else None

    if job.pixel_scale != "0-255":
        reading["pixel_scale"] = job.pixel_scale
    given = {"model": model, "data": data, "new_data": new_data, "new_labels": new_labels}
    decision = decision_flags(job.calibrator, job.class_names)
    steps = NextSteps(given | reading | {"groups": groups}, out, can_export(job.model), decision)
    settings = {
        "model": model if isinstance(model, str | os.PathLike) else type(model).__name__,
        "pixel_scale": job.pixel_scale,
        "from_logits": job.from_logits,
        "image_shape": job.shape,
        "resize": job.resize,
        "fitted_on": list(fitted),
        "tested_on": list(tested),
        "groups": groups,
        "by": by,
        "max_errors": max_errors,
        "seed": seed,
        "flags": shlex.join(as_words(steps.flags)),
    }
    sizes = dict(zip(("calibration", "test"), map(len, halves)))
    results = {"job": "audit", "settings": settings, "sizes": sizes}
    (fit_groups, _), (test_groups, sites) = map(folder.columns, halves)
    if job.scorer.multi_label:
        report = multi_label_report(held_out, test, test_groups, job, results, steps)
    else:
        fits = Recalibrations(held_out, lessons, job.calibrator, fit_groups)
        old = Audit(fits, test, test_groups, sites)
        new = NewImages.judge(new_folder, new_rows, scored, old) if new_folder and scored else None
        report = audit_report(old, folder, new, results, steps, warning)
    if out is not None:
        report.write(out)
    return report


def _tested_shifts(corruptions: Sequence[str], severities: Sequence[int]) -> Shifts:
    names = [corruptions] if isinstance(corruptions, str) else list(corruptions)
    for name in names:
        check_choice("Each corruption", name, NAMES)
    for severity in severities:
        check_number("Each severity", severity, 1, 5)
    return shifts_of(names, sorted(severities))


def _lessons(tested: set[str]) -> dict[str, list[str]]:
    """What each method learns from. A tested corruption's kin would make the test easy."""
    lessons, families = {}, set(map(family_of, tested))
    for key, kind in CALIBRATORS.items():
        wanted = kind().needs.corruptions
        unseen = [name for name in wanted if name not in tested]
        if wanted and not unseen:
            raise ValueError(
                f"{', '.join(wanted)} is what {key} learns from, so it can't be tested on."
            )
        if unseen:
            lessons[key] = [name for name in unseen if family_of(name) not in families] or unseen
    return lessons


def _affordable(
    job: UserJob, n_images: int, n_passes: float, max_minutes: float | None, progress: bool
) -> int:
    if n_passes == 1 and max_minutes is None:
        return n_images
    minutes_per_image = _seconds_per_image(job, n_passes) / 60
    if max_minutes is not None:
        n_images = min(n_images, max(MIN_IMAGES, int(max_minutes / minutes_per_image)))
    if progress:
        say(
            f"Auditing {n_images:,} of {len(job.images):,} images will take about "
            f"{max(1, round(n_images * minutes_per_image))} min. To bound that, set "
            f"{option('max_minutes')}, {option('max_images')} or {option('corruptions', ())}."
        )
    return n_images


def _seconds_per_image(job: UserJob, n_passes: float) -> float:
    def timed(work: Callable[[], Any]) -> tuple[Any, float]:
        started = time.perf_counter()
        return work(), time.perf_counter() - started

    x, decoding = timed(lambda: job.images.read(job.shape, np.arange(MIN_IMAGES)))
    score = partial(job.scorer.score, x, labelled=False, features=[CLEAN])
    score()  # the first call compiles the graph for this batch size
    _, network = timed(score)
    corrupting = timed(lambda: corrupt(x, "gaussian_noise", 3))[1] if n_passes > 1 else 0
    # Each image is decoded twice: once beforehand, to find any that is broken.
    return (2 * decoding + n_passes * network + (n_passes - 1) * corrupting) / len(x)
