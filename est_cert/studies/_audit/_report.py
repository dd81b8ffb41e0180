"""The audit's page: a first screen, and the evidence folded below it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from est_cert._base.arguments import option
from est_cert._base.scored import CLEAN
from est_cert.metrics import risk_coverage_curve
from est_cert.plots import decision_curve_plot, risk_coverage_plot
from est_cert.report import Number, Picture, Report, Section, Table
from est_cert.studies._audit._folder import Folder
from est_cert.studies._audit._measure import MIN_IMAGES, MOST_TO_CERTIFY, Audit
from est_cert.studies._audit._new_images import NewImages
from est_cert.studies._audit._next import NextSteps
from est_cert.studies._audit._verdict import Verdict, is_bad_news, reach_verdict
from est_cert.studies._pages import Namer, claims_picture, class_table, quoted, reliability_of
from est_cert.studies._study import FLAG_NAMES as NAMES
from est_cert.studies._study import (
    WAYS,
    Record,
    distinct,
    mean_cell,
    means_table,
    shift_picture,
    table_of,
)

TITLE = "Can this model's confidence be trusted?"
_COLUMNS = {"Method": "method", "Accuracy": "accuracy:.1%", "Mean confidence": "confidence:.1%"}
_COLUMNS |= {"ECE": "ece:.3f", "Noise floor": "ece_noise_floor:.3f"}
_MORE_COLUMNS = {"AECE": "aece:.3f", "AMCE": "amce:.3f", "Class-wise ECE": "classwise_ece:.3f"}
_MORE_COLUMNS |= {"Top-label Brier": "top_label_brier:.3f", "Leads": "leads", "AUROC": "auroc:.3f"}
_CLINICAL = {
    "sensitivity": ("Sensitivity", ".1%"),
    "specificity": ("Specificity", ".1%"),
    "ppv": ("Positive predictive value", ".1%"),
    "npv": ("Negative predictive value", ".1%"),
    "auroc": ("AUROC", ".3f"),
    "slope": ("Calibration slope", ".2f"),
    "intercept": ("Calibration intercept", ".2f"),
}


def audit_report(
    old: Audit,
    folder: Folder,
    new: NewImages | None,
    results: Record,
    steps: NextSteps,
    warning: str | None,
) -> Report:
    settings, name_of = results["settings"], folder.job.class_name
    verdict = reach_verdict(old, new, name_of)
    judged, method = new.audit if new and new.audit else old, verdict.method
    images = "the held-out images" if judged is old else "the new images"
    figures: Record = {"clean": old.figures, "shifted": old.shifted_figures}
    figures |= {"new": new and new.results(), "per_class": judged.per_class(method)}
    figures |= {"abstention": judged.abstention(method, settings["max_errors"])}
    figures |= {"sets": judged.prediction_sets()}

    folds = _unlabelled_folds(new, name_of) if new and not new.audit else {}
    folds[f"Calibration, on {images}"] = _calibration_parts(judged, method)
    if (clinical := judged.clinical(method)) is not None:
        figures["clinical"] = clinical.table.to_dict("index")
        parts = _clinical_parts(judged, method, name_of)
        folds[f"Sensitivity and specificity, on {images}"] = parts
    if not new or new.audit:
        folds[f"Each class, on {images}"] = [
            _class_table(judged, figures["per_class"], method, name_of)
        ]
    for audit, where in {old: "the held-out images", judged: images}.items():
        if (sites := audit.per_site(method if audit is judged else "temperature")) is not None:
            figures["sites"] = sites.to_dict("index")
            folds[f"By {settings['by']}, on {where}"] = [_site_table(sites)]
    plain = old.fits.calibrator("temperature")
    if new and new.audit:
        folds["Mistakes or wrong labels, in the new images"] = new.folder.review(
            "review_new", plain
        )
    folds["Mistakes or wrong labels, in the held-out images"] = folder.review("review", plain)
    folds[f"When to hand over to a person, on {images}"] = [
        *_abstention_parts(judged, figures["abstention"], method),
        _sets_table(figures["sets"], judged),
    ]
    if old.shifted:
        folds["Under noise, blur and other corruption"] = _corrupted_parts(old)
    folds["Every method and measure"] = [*_every_method(old, new)]
    folds["What was done"] = [*_notes(results, new), *folder.job.images.notes]

    results = results | {"verdict": _verdict_record(old, verdict), "figures": figures}
    summary: list[Any] = [warning, "Check those first. Until then, the figures below mean little."]
    if not warning:  # calibrating a model that is fed wrongly would only hide the mistake
        results["next"] = (commands := steps.deploying(method)).lines
        summary = [*verdict.sentences, _first_picture(old, new, method), commands]
        if judged is not old and judged.is_faulty(method) and len(judged.labels) >= MIN_IMAGES:
            summary.append(steps.auditing_new())
        if new and new.guess and new.reclassified and not new.audit:  # it learns from labels
            summary.append(steps.labelling(new.guess.method))
    sections = [Section(*one) for one in folds.items()]
    is_bad = bool(warning) or is_bad_news(verdict.sentences[0])
    return Report(TITLE, summary, sections, results, folded=True, alarming=is_bad)


def _verdict_record(old: Audit, verdict: Verdict) -> Record:
    method = verdict.method
    ahead = {"On held-out images": old.leaders()}
    ahead |= {"Under corruption": old.leaders(*old.shifted)} if old.shifted else {}
    return {
        "sentences": verdict.sentences,
        "comparisons": [
            f"{where}, the lead goes to {', '.join(NAMES[one] for one in names)}."
            for where, names in ahead.items()
        ],
        "recommended": WAYS[method].key if WAYS[method].reclassifies else method,
        "reclassify": WAYS[method].reclassifies,
        "clean_leaders": ahead["On held-out images"],
        "shifted_leaders": ahead.get("Under corruption", []),
    }


def _three(audit: Audit, method: str) -> list[str]:
    """The methods that are shown by default."""
    return list(dict.fromkeys([audit.own, "temperature", method]))


def _first_picture(old: Audit, new: NewImages | None, method: str) -> Picture:
    claims = {"Held-out images": old.claim(old.own)}
    if new and not new.audit:
        return claims_picture(claims | {"New images, by estimate": new.estimated_claim})
    judged = new.audit if new and new.audit else old
    titles = {"temperature": ", with a temperature", method: ", as recommended", old.own: ""}
    for one in _three(judged, method):
        claims[f"{'New' if new else 'Held-out'} images{titles[one]}"] = judged.claim(one)
    for one in dict.fromkeys([old.own, method]) if judged.shifted else ():
        claims[f"Corrupted copies{titles[one]}"] = old.claim(one, *old.shifted)
    return claims_picture(claims)


def _unlabelled_folds(new: NewImages, name_of: Namer) -> dict[str, list[Any]]:
    guess = new.guess
    assert guess is not None
    check: list[Any] = ["It can be wrong under a shift. A few labels give an interval that holds."]
    if found := new.reclassified:
        check[0] += (
            f" They also show whether {NAMES['reclassified']} helps: it would change "
            f"{found['changed']:.0%} of the answers, and expects {found['estimate']:.0%} right."
        )
    doubts = new.folder.least_sure(guess.answers, guess.confidence)
    return {
        "Each class, on the new images": [class_table("Rough estimates", guess.per_class, name_of)],
        "The likeliest mistakes, on the new images": [doubts],
        "How to check the estimate": check,
    }


def _calibration_parts(audit: Audit, method: str) -> list[Any]:
    shown = _three(audit, method)
    caption = (
        "The calibration error (ECE) is the usual gap between confidence and accuracy, here with "
        "its 95% interval. The noise floor is what a perfect model would score by chance."
    )
    table = table_of(
        "methods", caption, [audit.figures[m] | {"method": NAMES[m]} for m in shown], _COLUMNS
    )
    return [table, reliability_of({NAMES[one]: audit.pair(one) for one in shown})]


def _clinical_parts(audit: Audit, method: str, name_of: Namer) -> list[Any]:
    each = {NAMES[one]: found for one in (audit.own, method) if (found := audit.clinical(one))}
    found, rows = each[NAMES[method]], []
    for key, (title, style) in _CLINICAL.items():
        figures = (one.table.loc[key] for one in each.values())
        rows.append([title, *(Number(value, style, ends) for value, *ends in figures)])
    caption = (
        f"{quoted(name_of(found.positive))} is flagged {found.rule}. Predictive values hold at a "
        f"prevalence of {found.prevalence:.1%}. A calibrated model has slope 1 and intercept 0."
    )
    if not found.promise:
        caption += " est-cert calibrate --sensitivity sets a threshold with a guarantee."
    curve = audit.labels == found.positive, audit.proba(method)[:, found.positive]
    picture = Picture.draw(
        "decision_curve",
        f"At these images' prevalence, acting on the model ({NAMES[method]}) does most good where "
        "its curve is the highest.",
        (4.8, 3.6),
        lambda figure: decision_curve_plot(*curve, ax=figure.subplots()),
    )
    return [Table("clinical", caption, ["Measure", *each], rows), picture]


def _class_table(audit: Audit, records: list[Record], method: str, name_of: Namer) -> Table:
    columns = {"Confidence": "confidence:.0%"}
    if method != audit.own:
        columns[f"Confidence, {NAMES[audit.own]}"] = "own_confidence:.0%"
    if (audit.answers(method) != audit.answers(audit.own)).any():
        columns[f"Recall, {NAMES[audit.own]}"] = "own_recall:.0%"
    table = class_table(
        f"With {NAMES[method]}" if method != audit.own else "As it is", records, name_of, columns
    )
    return replace(table, caption=f"{table.caption} The confidence should match the precision.")


def _site_table(sites: pd.DataFrame) -> Table:
    records = [
        row
        | {"site": str(site), "accuracy_interval": (row["low"], row["high"])}
        | {"alarm": ", ".join(one for one in ("worse", "overconfident") if row[one]) or None}
        for site, row in sites.to_dict("index").items()
    ]
    caption = (
        "The worst first, once calibrated. An alarm means worse than the others together, or "
        "overconfident, by more than chance explains among this many."
    )
    columns = {"Name": "site", "Alarm": "alarm", "Images": "rows", "Accuracy": "accuracy:.1%"}
    table = table_of("sites", caption, records, columns | {"Mean confidence": "confidence:.1%"})
    return replace(table, n_label_columns=2)


def _corrupted_parts(audit: Audit) -> list[Any]:
    records = [row | {"method": NAMES[row["recalibration"]]} for row in audit.shifted_figures]
    clean = [row | {"recalibration": name, "severity": 0} for name, row in audit.figures.items()]
    winner = audit.leaders(*audit.shifted)[0]
    columns, tested = {"Accuracy": mean_cell("accuracy", ".1%")}, distinct(records, "corruption")
    columns |= {name: mean_cell("ece", ".3f", corruption=name) for name in tested}
    columns |= {"All": mean_cell("ece", ".3f"), "Noise floor": mean_cell("ece_noise_floor", ".3f")}
    columns |= {"Top-label Brier": mean_cell("top_label_brier", ".3f")}
    caption = (
        "ECE, as a mean over the severities. A method with --adapt first sees each batch, without "
        f"labels; to choose one, audit images from the field with {option('new_data')}."
    )
    table = means_table("shifted", caption, records, ["method"], columns)
    return [
        shift_picture(clean + records, {one: NAMES[one] for one in _three(audit, winner)}),
        table,
    ]


def _abstention_parts(audit: Audit, records: list[Record], method: str) -> Iterator[Any]:
    def paint(figure: Figure) -> None:
        groups = {"As they are": [CLEAN]} | ({"Corrupted": audit.shifted} if audit.shifted else {})
        curves = {name: risk_coverage_curve(*audit.pair(method, *groups[name])) for name in groups}
        risk_coverage_plot(curves, ax=figure.subplots())

    columns = {"Wanted error": "max_error:.1%", "Threshold": "threshold"}
    columns |= {"Answered": "coverage:.1%", "Errors among them": "error:.1%"}
    if audit.shifted:
        columns["Answered, corrupted"] = "shifted_coverage:.1%"
        columns["Errors, corrupted"] = "shifted_error:.1%"
    if certified := [row for row in records if math.isfinite(row["threshold"])]:
        yield table_of(
            "abstention",
            f"Answer only at or above the threshold ({NAMES[method]} confidence). With 95% "
            "certainty, the error rate on images like these then stays below the wanted one. No "
            "bound holds on others. est-cert calibrate refits on all the images, which moves the "
            "confidences a little; to certify that model, use abstention_threshold on new images.",
            [row | {"threshold": _rounded_down(row["threshold"])} for row in certified],
            columns,
        )
    if needs := [
        (f"about {row['images_needed']:,}" if row["images_needed"] else f"over {MOST_TO_CERTIFY:,}")
        + f" for {row['max_error'] * 100:g}%"
        for row in records
        if not math.isfinite(row["threshold"])
    ]:
        yield f"To certify a low error rate takes more test images: {'; '.join(needs)}."
    yield Picture.draw(
        "risk_coverage", "What answering only the surest images gains", (4.8, 3.4), paint
    )


def _rounded_down(threshold: float) -> str:
    """Down, so that images tied at it still pass; and with more digits as it nears 1."""
    digits = 3 + int(-math.log10(max(1 - threshold, 1e-12)))
    return f"{math.floor(threshold * 10**digits) / 10**digits:.{digits}f}"


def _sets_table(records: list[Record], audit: Audit) -> Table | str:
    columns = {"--coverage": "aim:.1%", "Hold the true class": "coverage:.1%"}
    columns |= {"Classes in a set": "size:.2f"}
    columns |= {"Hold it, corrupted": "shifted_coverage:.1%"} if audit.shifted else {}
    caption = (
        "est-cert predict --coverage gives each image a set of classes. These are not adapted, so "
        "their chance to hold the true one is guaranteed only on images like the held-out ones."
    )
    return (
        table_of("sets", caption, records, columns)
        if records
        else "There are too few groups for prediction sets."
    )


def _every_method(old: Audit, new: NewImages | None) -> Iterator[Any]:
    yield (
        "A method leads if its top-label Brier score is within noise of the lowest, by a paired "
        "test. AUROC is the chance that a right answer gets more confidence than a wrong one."
    )
    for name, images, audit in (("new", "new", new and new.audit), ("clean", "held-out", old)):
        if audit:
            leads = dict.fromkeys(audit.ranked, "no") | dict.fromkeys(audit.leaders(), "yes")
            rows = [
                row
                | {
                    "method": NAMES[one],
                    "leads": leads.get(one),
                    "top_label_brier_interval": row["brier_interval"],
                }
                for one, row in audit.figures.items()
            ]
            yield table_of(name, f"On the {images} images", rows, _COLUMNS | _MORE_COLUMNS)


def _notes(results: Record, new: NewImages | None) -> Iterator[str]:
    settings, sizes = results["settings"], results["sizes"]
    yield (
        f"The model ({settings['model']}) got pixels on the scale {settings['pixel_scale']}. The "
        f"calibrators were fitted on {sizes['calibration']:,} random held-out images, and tested "
        f"on {sizes['test']:,} others. All of this assumes that the model was trained on none of "
        "them. ECE uses 15 uniform bins."
    )
    if settings["groups"]:
        yield (
            f"Images with the same {quoted(settings['groups'])} stayed on one side of that split, "
            "and the intervals and tests on labelled images count them as one group."
        )
    if settings["fitted_on"]:
        seen = ", ".join(dict.fromkeys(name for name, _ in settings["fitted_on"]))
        yield f"The methods for shift learnt from {seen}, and were tested on none of these."
    if new:
        if new.audit and new.guess:
            shift = "a shift" if new.guess.is_shifted else "no shift"
            yield f"Without their labels, it finds {shift} and estimates {new.guess.estimate}."
        if new.foreign is not None:
            yield f"{new.foreign:.1%} of the new images look foreign, as up to 5% of any do."
        yield from (f"In the new data: {note}" for note in new.folder.job.images.notes)
