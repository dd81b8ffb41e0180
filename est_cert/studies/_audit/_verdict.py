"""An audit's conclusions, in plain words."""

import math
from dataclasses import dataclass

from est_cert.studies._audit._measure import CLEAN, Audit
from est_cert.studies._audit._new_images import NewImages
from est_cert.studies._recalibrations import FLAG_NAMES
from est_cert.studies._study import MIN_OUTCOMES, Record, mean_of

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


def reach_verdict(
    audit: Audit, clean: dict[str, Record], shifted: list[Record], new: NewImages | None = None
) -> Verdict:
    clean_leaders = audit.leaders([CLEAN])
    shifted_leaders = audit.leaders(audit.shifted) if audit.shifted else []
    # Real new images count for more than corruptions.
    ahead = (new.leaders if new else []) or shifted_leaders
    # Among the best under shift, prefer those that cost nothing on clean images; then the simplest.
    candidates = [name for name in ahead if name in clean_leaders] or ahead or clean_leaders
    if _is_miscalibrated(clean["none"]):
        candidates = [name for name in candidates if name != "none"] or candidates
    recommended, own = candidates[0], clean["none"]
    sentences = [f"{_on_clean_images(own, len(audit.labels))} {_on_ranking(own['auroc'])}"]
    sentences += [new.sentence] if new else [_under_shift(shifted)] if shifted else []
    advice = _advice(recommended, clean, shifted, new)
    if recommended not in clean_leaders:
        simplest = FLAG_NAMES[clean_leaders[0]]
        advice += f" That has a cost on clean images. If yours never change, choose {simplest}."
    comparisons = [_comparison("On clean images", clean_leaders)]
    comparisons += [_comparison("Under shift", shifted_leaders)] if shifted else []
    return Verdict([*sentences, advice], comparisons, recommended, clean_leaders, shifted_leaders)


def _is_miscalibrated(figures: Record) -> bool:
    return figures["ece"] > max(figures["ece_noise_limit"], _NEGLIGIBLE_ECE)


def _on_clean_images(own: Record, n_images: int) -> str:
    facts = (
        f"it claims {own['confidence']:.1%} on average, and is right {own['accuracy']:.1%} of the "
        f"time (ECE {own['ece']:.3f}; noise alone gives {own['ece_noise_floor']:.3f})."
    )
    if _is_miscalibrated(own):
        return f"Don't take this model's confidence as it is. It is {_fault(own)}: {facts}"
    if own["ece_noise_limit"] > _BLIND_ECE:
        return (
            f"No fault stands out in this model's confidence, but {n_images} test images are too "
            f"few to rule out an ECE below {own['ece_noise_limit']:.2f}: {facts}"
        )
    if own["auroc"] < _USELESS_AUROC:
        return f"This model's confidence is right on average, but of no use: {facts}"
    return f"On images like these, this model's confidence can be trusted: {facts}"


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


def _fault(figures: Record) -> str:
    gap = figures["confidence"] - figures["accuracy"]
    if abs(gap) < figures["ece"] / 2:
        return "too sure of some images and too unsure of others"
    return "overconfident" if gap > 0 else "underconfident"


def _under_shift(shifted: list[Record]) -> str:
    accuracy, confidence, ece, floor = (
        mean_of(shifted, figure, recalibration="none")
        for figure in ("accuracy", "confidence", "ece", "ece_noise_floor")
    )
    return (
        f"On corrupted images it claims {confidence:.1%}, and is right {accuracy:.1%} of the time "
        f"(mean ECE {ece:.3f}; noise alone gives {floor:.3f})."
    )


def _comparison(where: str, leaders: list[str]) -> str:
    names = [FLAG_NAMES[name] for name in leaders]
    if len(names) == 1:
        return f"{where}, {names[0]} is best by more than noise."
    listed = f"{', '.join(names[:-1])} and {names[-1]}"
    return f"{where} there is no winner: {listed} are within noise of each other."


def _advice(
    method: str, clean: dict[str, Record], shifted: list[Record], new: NewImages | None
) -> str:
    if method == "none":
        return "Recommended: leave the model as it is. No calibrator does measurably better here."
    effect = (
        f"ECE goes from {clean['none']['ece']:.3f} to {clean[method]['ece']:.3f} on clean images"
    )
    if new and new.figures:
        before, after = (new.figures[name]["ece"] for name in ("none", method))
        effect += f", and from {before:.3f} to {after:.3f} on the new ones"
    elif shifted:
        before, after = (mean_of(shifted, "ece", recalibration=name) for name in ("none", method))
        effect += f", and from {before:.3f} to {after:.3f} under shift"
    if (accuracy := clean[method]["accuracy"]) != (own := clean["none"]["accuracy"]):
        effect += (
            f". It changes some classes, and so the accuracy, from {own:.1%} to {accuracy:.1%}"
        )
    is_untested = new and new.leaders and not new.figures
    why = "which is made for such shifts" if is_untested else "the simplest of the best"
    return f"Recommended: {FLAG_NAMES[method]}, {why}. {effect}."
