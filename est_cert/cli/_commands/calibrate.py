"""``est-cert calibrate``, for a model with its images, or for a file of scores."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import est_cert
from est_cert._base.class_mix import check_shares
from est_cert._base.class_names import positive_class
from est_cert._base.groups import check_groups
from est_cert._base.model_files import SUFFIXES
from est_cert._base.outputs import Scores
from est_cert.calibration import CALIBRATORS, Calibrator, ConformalSets
from est_cert.cli._commands._saved import resizing_of
from est_cert.cli._commands._shared import (
    COLUMN_FLAGS,
    IMAGE_FLAGS,
    check_output,
    flag_of,
    mix_of,
    refuse,
    say_notes,
)
from est_cert.cli._main import start_keras
from est_cert.data import read_scores
from est_cert.metrics import operating_point

_AIMS = ("sensitivity", "specificity", "precision", "costs")

Fitted = TypeVar("Fitted", Calibrator, "est_cert.model.CalibratedModel")


@dataclass
class _Decision:
    """What the flags ask for beyond a confidence."""

    shares: Any  # as typed, until they are checked
    aim: dict[str, Any]
    positive: str | None
    groups: str | None  # a column

    def check(
        self, labels: np.ndarray, n_classes: int, names: list[str] | None, groups: Any
    ) -> None:
        """Refuse, before the long work, what even a perfect model could not give."""
        if labels.ndim == 2:
            refuse(self.aim, "needs one class for each image, but the head is multi-label")
            return
        check_groups(groups, len(labels))
        if self.shares is not None:
            if self.positive and np.shape(self.shares) == (1,):  # the share of that class
                number = positive_class(self.positive, n_classes, names)
                self.shares = {names[number] if names else str(number): self.shares[0]}
            self.shares = check_shares(self.shares, n_classes, names)
        if self.aim:
            is_positive = labels == positive_class(self.positive, n_classes, names)
            if "precision" not in self.aim:  # that depends on the prevalence
                operating_point(is_positive, is_positive * 1.0, groups=groups, **self.aim)

    def applied(self, fitted: Fitted, outputs: Scores, labels: np.ndarray, groups: Any) -> Fitted:
        if self.shares is not None:
            fitted = fitted.for_class_mix(self.shares)
        if not self.aim:
            return fitted
        return fitted.with_operating_point(
            outputs, labels, positive=self.positive, groups=groups, **self.aim
        )


def run(
    model: str,
    out: str,
    data: str | None = None,
    calibration: str = "temperature",
    class_mix: Any = None,
    positive: str | None = None,
    groups: str | None = None,
    **options: Any,
) -> None:
    check_output(out, model, data, options.get("labels"))
    method = CALIBRATORS[calibration]()
    if isinstance(class_mix, str):
        if "class_mix" not in method.get_params():
            raise ValueError(f"--class-mix {class_mix} applies only to --calibration shift_aware.")
        method, class_mix = method.set_params(class_mix=class_mix), None
    aim = {name: options.pop(name) for name in _AIMS if name in options}
    if positive is not None and not aim and np.shape(class_mix) != (1,):
        refuse(
            ["positive"],
            "goes with an aim, such as --sensitivity, or with one share in --class-mix",
        )
    decision = _Decision(class_mix, aim, positive, groups)
    options["other_columns"] = [groups] if groups else []
    if data is not None:
        refuse(options.keys() & COLUMN_FLAGS, "applies only to a file of scores")
        _fit_to_model(method, decision, model, data, out, **options)
    elif Path(model).suffix.lower() in chain(*SUFFIXES.values()) or Path(model).is_dir():
        raise ValueError("A model is calibrated on held-out images. Give them with --data.")
    else:
        for_models = {*IMAGE_FLAGS, "corruption", "seed", "witness", "multi_label"}
        refuse(options.keys() & for_models, "applies only to a model, with --data")
        _fit_to_scores(method, decision, model, out, **options)


def _fit_to_model(
    method: Calibrator,
    decision: _Decision,
    model: str,
    data: str,
    out: str,
    corruption: Sequence[str] | None = None,
    seed: int = 0,
    **reading: Any,
) -> None:
    start_keras()
    job = est_cert.model.UserJob.open(model, data, **reading)
    rows = np.random.default_rng(seed).permutation(len(job.images))
    groups = job.images.other_columns[decision.groups][rows] if decision.groups else None
    decision.check(job.labels[rows], job.n_classes, job.class_names, groups)
    if job.check_pixels(rows):
        warnings.filterwarnings("ignore", "Accuracy is")  # or the fit would say it again
    say_notes(job.images.notes)
    calibrated = est_cert.CalibratedModel(
        job.model,
        method=method,
        witness=job.scorer.witnesses or None,
        multi_label=job.scorer.multi_label,
        from_logits=job.from_logits,
        value_range=(0, 255),
        preprocess=job.scorer.preprocess,
        corruption=corruption,
        class_names=job.class_names,
        resize=job.images.resize,
        seed=seed,
    )
    scored = calibrated._fit(job.stream(rows), None, None, groups, progress=True)
    calibrated = decision.applied(calibrated, scored.clean, np.asarray(scored.labels), groups)
    calibrated.save(out)
    done = _summary(calibrated.calibrator_, "images", groups, out)
    print(f"{done} It takes raw pixels, from 0 to 255. {resizing_of(calibrated)}")
    _say_decision(calibrated.calibrator_, job.class_names)


def _fit_to_scores(
    method: Calibrator, decision: _Decision, path: str, out: str, **reading: Any
) -> None:
    if method.needs.corruptions or method.needs.features:
        lesson = "the network's features" if method.needs.features else "corrupted images"
        raise ValueError(f"{method.key} learns from {lesson}, so it needs a model and --data.")
    scores = read_scores(path, **reading)
    values, labels, from_logits = scores.values, np.asarray(scores.labels), scores.from_logits
    groups = scores.other_columns[decision.groups] if decision.groups else None
    say_notes(scores.notes)
    method.set_params(from_logits=from_logits).fit(values, labels, groups=groups)
    decision.check(labels, method.n_classes_, scores.class_names, groups)
    method.class_names_ = scores.class_names
    method.conformal_sets_ = ConformalSets(from_logits=from_logits).fit(
        values, labels, groups=groups
    )
    method = decision.applied(method, values, labels, groups)
    method.save(out)
    done, kind = _summary(method, "rows", groups, out), "logits" if from_logits else "probabilities"
    print(f"{done} It takes {kind}, for {method.n_classes_} classes.")
    _say_decision(method, scores.class_names)


def _summary(calibrator: Calibrator, unit: str, groups: np.ndarray | None, out: str) -> str:
    found = calibrator.finding and f" ({calibrator.finding})"
    caveat = "" if calibrator.keeps_class else " It may change the predicted class."
    size = f"{calibrator.n_rows_:,} {unit}"
    if groups is not None:
        size += f" in {len(np.unique(groups)):,} groups"
    return f"Fitted {calibrator.key} on {size}{found}, and wrote {out}.{caveat}"


def _say_decision(calibrator: Calibrator, class_names: list[str] | None) -> None:
    if calibrator.class_mix_:
        print(f"Its probabilities are for {mix_of(calibrator.class_mix_.shares, class_names)}.")
    if point := calibrator.operating_point_:
        print(f"It flags {flag_of(point, class_names)}")
        print(
            f"Here its sensitivity is {point.sensitivity:.1%}, and its specificity "
            f"{point.specificity:.1%}. At a prevalence of {100 * point.prevalence:.3g}%, it flags "
            f"{point.flagged:.1%} of all images"
            + (f", and {point.precision:.1%} of its flags are right." if point.flagged else ".")
        )
