"""The sentences of an audit's first screen: the answer, where it fails, and what to do."""

from collections.abc import Iterator
from dataclasses import dataclass

from est_cert._base.scored import CLEAN
from est_cert.studies._audit._measure import Audit
from est_cert.studies._audit._new_images import NewImages
from est_cert.studies._pages import Namer, counted_classes, quoted, weakest_class
from est_cert.studies._study import WAYS, mean_of

_BLIND_ECE = 0.05  # where noise alone can reach this, finding no gap shows little
_USELESS_AUROC = 0.6
_TOO_ROUGH = 0.5  # as the width of an interval


@dataclass(frozen=True)
class Verdict:
    """``method`` is the one that the next commands deploy."""

    sentences: list[str]
    method: str


def reach_verdict(old: Audit, new: NewImages | None = None, name_of: Namer = str) -> Verdict:
    """With new images it is about those, and the others only serve for comparison."""
    judged = new.audit if new and new.audit else old
    is_explained = old.is_faulty(old.own)  # a gap on images like these needs no adapting
    if new and new.audit:
        method = _best_on_new(new, judged)
        answer, advice = _measured(judged, f"the {new.size:,} new images"), _advice(judged, method)
    elif new and new.guess and (new.guess.is_shifted or (_is_off(new) and not is_explained)):
        method, answer = new.guess.method, _estimated(new)
        advice = f"{_recommending(method)}; only labels can confirm that this works here."
    else:
        images = f"{len(old.labels):,} held-out images"
        if new:
            images += f", from which the {new.size:,} new images show no shift,"
        method, answer = _best_as_fitted(old), _measured(old, images)
        advice = _advice(old, method)
    clauses = [_weak_spot(judged, new, method, name_of), *_elsewhere(old, new)]
    detail = "; ".join(clauses)
    sentences = [answer, f"{detail[0].upper()}{detail[1:]}.", *_as_saved(judged), advice]
    return Verdict(sentences, method)


def is_bad_news(answer: str) -> bool:
    return answer.startswith(("No.", "Probably not."))


def _as_saved(audit: Audit) -> Iterator[str]:
    """On a saved model's class mix and threshold."""
    if audit.moves_mix:
        yield (
            "The labelled images have another class mix than the stated one, so it was judged at "
            "theirs; if they are typical of the field, calibrate again with that."
        )
    if (clinical := audit.clinical(audit.own)) and clinical.promise:
        yield clinical.promise[1]


def _sound(audit: Audit, methods: list[str]) -> list[str]:
    return [one for one in methods if not audit.is_faulty(one)] or methods


def _best_on_new(new: NewImages, audit: Audit) -> str:
    """Brier scores can't weigh a change of answers, so reclassifying has a test of its own."""
    ahead = audit.leaders()
    if "feature_aware" in ahead and new.reclassified and new.reclassified["is_clear_gain"]:
        return "reclassified"
    return _sound(audit, ahead)[0]


def _best_as_fitted(audit: Audit) -> str:
    """With nothing to adapt to: the best on held-out images, and of those the most robust."""
    fixed = [one for one in audit.ranked if not WAYS[one].adapts]
    return audit.leaders(*audit.shifted, among=_sound(audit, audit.leaders(among=fixed)))[0]


def _measured(audit: Audit, images: str) -> str:
    own, claim = audit.figures[audit.own], audit.claim(audit.own)
    if audit.is_faulty(audit.own):
        gap = own["confidence"] - own["accuracy"]
        fault = "overconfident" if gap > 0 else "underconfident"
        if abs(gap) < own["ece"] / 2:
            fault = "too sure of some and too unsure of others"
        return f"No. On {images} the model is {fault}: {claim}."
    if (unseen := max(own["ece_noise_limit"], claim.accuracy - claim.interval[0])) > _BLIND_ECE:
        return (
            f"Not proven. On {images} {claim}, but they are too few to rule out a calibration "
            f"error of {unseen:.2f}."
        )
    if own["auroc"] < _USELESS_AUROC:  # a flat confidence can be perfectly calibrated
        return (
            f"No. On {images} {claim}, but it is hardly surer of its right answers than of its "
            f"wrong ones (AUROC {own['auroc']:.2f}), which calibrating won't mend."
        )
    return f"Yes. On {images} {claim}."


def _is_off(new: NewImages) -> bool:
    assert new.guess is not None
    return not new.guess.estimate.low <= new.claimed <= new.guess.estimate.high


def _estimated(new: NewImages) -> str:
    assert new.guess is not None
    estimate = new.guess.estimate
    shift = "have shifted" if new.guess.is_shifted else "show no shift"
    images = f"The {new.size:,} new images {shift}"
    facts = (
        f"it claims {new.claimed:.0%}, and is right an estimated {estimate.accuracy:.0%} of the "
        f"time ({estimate.low:.0%} to {estimate.high:.0%})"
    )
    if not _is_off(new):
        return f"Only labels can tell. {images}; {facts}."
    fault = "overconfident" if new.claimed > estimate.high else "underconfident"
    return f"Probably not. {images}, and the model seems {fault}: {facts}."


def _elsewhere(old: Audit, new: NewImages | None) -> list[str]:
    if new and (new.audit or (new.guess and new.guess.is_shifted)):
        return [f"on all the held-out images it was {old.claim(old.own).accuracy:.1%} right"]
    if old.shifted and not new:
        return [f"on corrupted copies {old.claim(old.own, *old.shifted)}"]
    return []


def _weak_spot(judged: Audit, new: NewImages | None, method: str, name_of: Namer) -> str:
    if new and new.guess and not new.audit:
        if new.guess.estimate.high - new.guess.estimate.low > _TOO_ROUGH:
            return "the estimate is too rough to say which class suffers"
        return f"on the new images {weakest_class(new.guess.per_class, name_of, estimated=True)}"
    if (sites := judged.per_site(method)) is not None and len(worse := sites.index[sites["worse"]]):
        more = f" and {len(worse) - 1} more" * (len(worse) > 1)
        return f"it does worse at {quoted(worse[0])}{more} than elsewhere"
    if (clinical := judged.clinical(judged.own)) is not None:
        found, cleared = clinical.table["value"][["sensitivity", "specificity"]]
        is_binary = judged.outputs[CLEAN].n_classes == 2
        others = quoted(name_of(1 - clinical.positive)) if is_binary else "the others"
        return (
            f"it finds {found:.0%} of {quoted(name_of(clinical.positive))} (sensitivity) and "
            f"{cleared:.0%} of {others} (specificity)"
        )
    return weakest_class(counted_classes(judged.labels, judged.answers(judged.own)), name_of)


def _advice(audit: Audit, method: str) -> str:
    if method == audit.own:
        if audit.is_faulty(method):
            return "No calibrator that was fitted on the held-out images mends that."
        has_flag = audit.fits.saved and audit.fits.saved.operating_point_  # which is judged apart
        return f"Recommended: leave {'its confidence' if has_flag else 'the model'} as it is."
    before, after = audit.figures[audit.own], audit.figures[method]
    effect = f"takes the calibration error from {before['ece']:.3f} to {after['ece']:.3f}"
    if audit.shifted:
        ece = [mean_of(audit.shifted_figures, "ece", recalibration=m) for m in (audit.own, method)]
        effect += " (on corrupted copies from {:.3f} to {:.3f})".format(*ece)
    if after["accuracy"] != before["accuracy"]:
        effect += f" and the accuracy to about {after['accuracy']:.1%}"
    if audit.is_faulty(method):
        effect += f"; even then it can't be fully trusted, and claims {after['confidence']:.0%}"
    elif after["auroc"] < _USELESS_AUROC:
        effect += "; its confidence is then right on average, but can't single out the mistakes"
    return f"{_recommending(method)}, which {effect}."


def _recommending(method: str) -> str:
    way = WAYS[method]
    adapting = " and adapt it to the new images" * way.adapts
    freedom = ", letting it change answers" * way.reclassifies
    return f"Recommended: calibrate it with {way.key}{adapting}{freedom}"
