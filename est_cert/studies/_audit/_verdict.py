"""An audit's conclusions in plain words, and the commands that act on them."""

import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from est_cert.studies._audit._measure import Audit, NewImages
from est_cert.studies._study import FLAG_NAMES, MIN_OUTCOMES, WAYS, Record, mean_of

_NEGLIGIBLE_ECE = 0.02  # a real gap below two points rarely changes a decision
_BLIND_ECE = 0.05  # where noise alone can reach this, finding no gap shows little
_USELESS_AUROC, _GOOD_AUROC = 0.6, 0.8


@dataclass(frozen=True)
class Verdict:
    sentences: list[str]
    comparisons: list[str]
    recommended: str
    clean_leaders: list[str]
    shifted_leaders: list[str]
    reclassify: bool


def reach_verdict(audit: Audit, new: NewImages | None = None) -> Verdict:
    """With new images it is about those, and the others are only described."""
    own, clean_leaders = audit.figures[audit.own], audit.leaders()
    shifted_leaders = audit.leaders(*audit.shifted) if audit.shifted else []
    comparisons = [comparison("On held-out images", clean_leaders)]
    comparisons += [comparison("Under corruption", shifted_leaders)] if audit.shifted else []
    if new is None:
        (is_faulty, headline), ahead = _measured(audit, "images like these"), shifted_leaders
        keys = ("accuracy", "confidence", "ece", "ece_noise_floor")
        means = {key: mean_of(audit.shifted_figures, key, recalibration=audit.own) for key in keys}
        sentences = [headline] + [f"On corrupted images {_facts(means)}"] * bool(audit.shifted)
    else:
        is_faulty, headline = (
            _measured(new.audit, "the new images") if new.audit else _estimated(audit, new)
        )
        ahead = new.audit.leaders() if new.audit else [new.method or ""] * bool(new.is_shifted)
        sentences = [headline, f"On the held-out images {_facts(own)}"]
    # Among the best, prefer those that cost nothing on held-out images; then the simplest.
    ahead = ahead or clean_leaders
    if is_faulty:
        ahead = [name for name in ahead if name != audit.own] or ahead
    recommended = next((name for name in ahead if name in clean_leaders), ahead[0])
    advice = _advice(recommended, audit, new, is_faulty)
    if recommended not in clean_leaders:
        simplest = FLAG_NAMES[clean_leaders[0]]
        advice += (
            f" That has a cost on images like the held-out ones. For those, choose {simplest}."
        )
    sentences.append(advice)
    if new and new.reclassified:
        sentences.append(_on_reclassifying(new, new.reclassified))
    reclassify = bool(new and new.reclassified and new.reclassified.get("is_clear_gain"))
    return Verdict(sentences, comparisons, recommended, clean_leaders, shifted_leaders, reclassify)


def _facts(own: Record) -> str:
    return (
        f"it claims {own['confidence']:.1%} on average, and is right {own['accuracy']:.1%} of the "
        f"time (ECE {own['ece']:.3f}; noise alone gives {own['ece_noise_floor']:.3f})."
    )


def _measured(audit: Audit, images: str) -> tuple[bool, str]:
    """Whether labels show a fault, and the paragraph that says what they show."""
    own = audit.figures[audit.own]
    if is_faulty := own["ece"] > max(own["ece_noise_limit"], _NEGLIGIBLE_ECE):
        gap = own["confidence"] - own["accuracy"]
        fault = "overconfident" if gap > 0 else "underconfident"
        if abs(gap) < own["ece"] / 2:
            fault = "too sure of some images and too unsure of others"
        finding = f"don't take this model's confidence as it is. It is {fault}"
    elif own["ece_noise_limit"] > _BLIND_ECE:
        finding = (
            f"no fault stands out in this model's confidence, but {len(audit.labels)} test images "
            f"are too few to rule out an ECE below {own['ece_noise_limit']:.2f}"
        )
    elif own["auroc"] < _USELESS_AUROC:
        finding = "this model's confidence is right on average, but of no use"
    else:
        finding = "this model's confidence can be trusted"
    return is_faulty, f"On {images}, {finding}: {_facts(own)} {_on_ranking(own['auroc'])}"


def _estimated(audit: Audit, new: NewImages) -> tuple[bool, str]:
    """As `_measured`, for new images without labels."""
    assert new.estimate is not None
    shift = "have shifted" if new.is_shifted else "show no shift"
    opening = f"The {len(new.rows):,} new images {shift}."
    facts = f"it claims {new.claimed:.1%}, and its estimated accuracy is {new.estimate}."
    if not new.estimate.low <= new.claimed <= new.estimate.high:
        fault = "overconfident" if new.claimed > new.estimate.high else "underconfident"
        finding = f"Don't take this model's confidence as it is. It is {fault}"
        return True, f"{opening} {finding}: {facts}"
    if new.is_shifted:
        finding = "Only labels can show whether its confidence holds on them"
        return False, f"{opening} {finding}: {facts}"
    is_faulty, finding = _measured(audit, "images like them")
    return is_faulty, f"{opening} {finding}"


def _on_ranking(auroc: float) -> str:
    """A flat confidence can be perfectly calibrated."""
    if math.isnan(auroc):
        return (
            "Whether it tells right answers from wrong can't be measured, with under "
            f"{MIN_OUTCOMES} of one of them."
        )
    figure = f"(AUROC {auroc:.2f}; a guess gives 0.50)"
    if auroc < _USELESS_AUROC:
        return f"It can't tell right answers from wrong {figure}, and calibrating won't mend that."
    how = "well" if auroc >= _GOOD_AUROC else "weakly"
    return f"It tells right answers from wrong {how} {figure}."


def comparison(where: str, leaders: list[str]) -> str:
    names = [FLAG_NAMES[name] for name in leaders]
    if len(names) == 1:
        return f"{where}, {names[0]} is best by more than noise."
    listed = f"{', '.join(names[:-1])} and {names[-1]}"
    return f"{where} there is no winner: {listed} are within noise of each other."


def _advice(method: str, audit: Audit, new: NewImages | None, is_faulty: bool) -> str:
    if method == audit.own and is_faulty:
        return "No calibrator that was tried mends that. Calibrate on labelled images like these."
    if method == audit.own:
        return "Recommended: leave the model as it is. No calibrator does measurably better here."
    if new and new.is_shifted and not new.audit:
        return f"Recommended: {FLAG_NAMES[method]}, which is made for such shifts."
    judged, where = (new.audit, "the new") if new and new.audit else (audit, "held-out")
    before, after = judged.figures[audit.own], judged.figures[method]
    effect = f"ECE goes from {before['ece']:.3f} to {after['ece']:.3f} on {where} images"
    if audit.shifted and not new:
        ece = [mean_of(audit.shifted_figures, "ece", recalibration=m) for m in (audit.own, method)]
        effect += ", and from {:.3f} to {:.3f} on corrupted ones".format(*ece)
    if after["accuracy"] != before["accuracy"]:
        change = f"from {before['accuracy']:.1%} to {after['accuracy']:.1%}"
        effect += f". It changes some classes, and so the accuracy, {change}"
    return f"Recommended: {FLAG_NAMES[method]}, the simplest of the best. {effect}."


def _on_reclassifying(new: NewImages, found: Record) -> str:
    opening = f"Reclassifying ({new.method} --adapt --reclassify) would change"
    if not found["changed"]:
        return f"{opening} no answer."
    opening += f" {found['changed']:.1%} of the answers"
    if new.audit is None:
        return f"{opening}. It then expects {found['estimate']:.1%} to be right; labels would tell."
    before = new.audit.figures[new.audit.own]["accuracy"]
    doubt = "" if found["is_clear_gain"] else ", which is no clear gain"
    return f"{opening}, and the accuracy from {before:.1%} to {found['accuracy']:.1%}{doubt}."


def flags_of(reading: dict[str, Any]) -> list[str]:
    """What ``est-cert calibrate`` needs to read the model and images as this audit did."""
    flags = []
    for name, value in reading.items():
        flag = "--logits" if name == "from_logits" else f"--{name.replace('_', '-')}"
        if value is None or value is False or (name, value) == ("pixel_scale", "0-255"):
            continue
        if name == "class_names" and not _is_path(value):
            value = ",".join(value)
        if name == "witness" and not _is_path(value):
            value = "witness.keras"
        values = [] if value is True else value if name == "image_size" else [value]
        flags += [flag, *map(str, values)]
    return flags


def next_commands(
    method: str,
    model: object,
    data: object,
    flags: list[str],
    new_data: object = None,
    reclassify: bool = False,
) -> list[str]:
    """A model or images that were given in memory get stand-in names."""
    if (way := WAYS[method]).key is None:
        return []
    model = str(model) if _is_path(model) else "model.keras"
    data = str(data) if _is_path(data) else "data.npz"
    out = f"{Path(model).stem}.calibrated.estcert"
    calibrate = ["calibrate", model, "--data", data, "--calibration", way.key, *flags, "--out", out]
    new_images = str(new_data) if _is_path(new_data) else "NEW_IMAGES"
    adapt = ["--adapt", "--reclassify"] if reclassify else ["--adapt"]
    predict = ["predict", out, new_images, *adapt, "--out", "predictions.csv"]
    return [shlex.join(["est-cert", *words]) for words in [calibrate, predict][: 1 + way.adapts]]


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
