"""The audit's page, for a head of one class an image and for a multi-label one."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from est_cert._base.outputs import Outputs
from est_cert._base.scored import CLEAN, Scored
from est_cert.calibration import PerLabel
from est_cert.metrics import ece_noise_floor, risk_coverage_curve, summarize_labels
from est_cert.model import UserJob
from est_cert.plots import risk_coverage_plot
from est_cert.report import Number, Picture, Report, Section, Table, Thumbnail
from est_cert.studies._audit._measure import Audit, NewImages, brier_losses, leaders
from est_cert.studies._audit._verdict import comparison, reach_verdict
from est_cert.studies._study import FLAG_NAMES as NAMES
from est_cert.studies._study import (
    Record,
    distinct,
    mean_cell,
    means_table,
    reliability_picture,
    shift_picture,
    table_of,
)

Commands = Callable[..., list[str]]  # `next_commands`, given all but the method

_TITLE = "Can this model's confidence be trusted?"
_N_MISTAKES = 12
_PLOTTED = ("none", "saved", "temperature", "feature_aware", "multi_image", "shift_aware")
_THUMBNAIL_SIZE = (128, 128)
_PER_LABEL_METHODS = ("temperature", "platt", "isotonic")
_LABEL_COLUMNS = {"accuracy": "Accuracy", "ece": "ECE", "brier": "Brier", "nll": "NLL"}
_LEFT_OUT = (
    "Prediction sets, abstention thresholds, foreign images and the methods for shift all need one "
    "class for each image, so they don't apply to a multi-label head."
)


def audit_report(
    audit: Audit,
    job: UserJob,
    test_rows: np.ndarray,
    settings: Record,
    warning: str | None,
    commands_for: Commands,
    new: NewImages | None,
) -> Report:
    verdict = reach_verdict(audit, new)
    method, (on_clean, *on_corrupted) = verdict.recommended, verdict.comparisons
    old = [Section("On the held-out images", [on_clean, *_method_parts("clean", audit, method)])]
    if audit.shifted:
        old.append(Section("Under corruption", [*on_corrupted, *_corrupted_parts(audit, method)]))
    # Decisions are about the new images too, if they have labels.
    judged, shown, rows = (
        (new.audit, new.job, new.rows) if new and new.audit else (audit, job, test_rows)
    )
    images, sets = "held-out" if judged is audit else "new", judged.prediction_sets()
    abstention, per_class = judged.abstention(method), judged.per_class(method)
    decisions = {
        "When to abstain": list(_abstention_parts(judged, abstention, method)),
        "Prediction sets": [_sets_table(sets, bool(judged.shifted))],
        "The most confident mistakes": [_mistakes(judged, shown, rows, method)],
        "By class": [_class_table(per_class, job, method)],
    }
    rest = [
        Section(f"{title}, on the {images} images", parts) for title, parts in decisions.items()
    ]
    sections = [Section("On the new images", list(_new_parts(new, method)))] if new else []
    sections += rest + old if images == "new" else old + rest
    sizes = {"calibration": len(audit.fits.held_out.labels), "test": len(test_rows)}
    sections.append(Section("What was done", [*_method_notes(settings, sizes), *job.images.notes]))
    figures: Record = {"clean": audit.figures, "shifted": audit.shifted_figures}
    figures |= {"new": new and new.results()}
    figures |= {"abstention": abstention, "per_class": per_class, "sets": sets}
    results = {"job": "audit", "settings": settings, "sizes": sizes}
    results |= {"verdict": vars(verdict), "figures": figures}
    summary = verdict.sentences
    reclassify = verdict.reclassify and new is not None and method == new.method
    if warning:  # calibrating a model that is fed wrongly would only hide the mistake
        summary = [warning, "Check those first. Until then, the figures below mean little."]
    elif commands := commands_for(method, reclassify=reclassify):
        summary = [*summary, "Next, run:", *commands]
        results["next"] = commands
    return Report(_TITLE, summary, sections, results)


def _new_parts(new: NewImages, method: str) -> Iterator[Any]:
    if new.audit is None:
        yield "For a valid interval, label 50 of them: see est-cert predict --to-label."
    else:
        yield comparison("On them", new.audit.leaders())
        yield from _method_parts("new", new.audit, method)
    if new.method is not None:
        shift = "a shift" if new.is_shifted else "no shift"
        yield f"Without labels, {new.method} finds {shift}. Its estimate is {new.estimate}."
    if new.foreign is not None:
        yield f"{new.foreign:.1%} of them look foreign; of ordinary images, up to 5% do."
    yield from new.job.images.notes


def _method_parts(name: str, audit: Audit, method: str) -> list[Any]:
    shown = (audit.own, "temperature" if method == audit.own else method)
    picture = reliability_picture(
        "reliability" if name == "clean" else name,
        "Each bin's accuracy, with its 95% interval. Below the diagonal is overconfident.",
        {NAMES[one]: audit.pair(one) for one in shown},
    )
    table = table_of(
        name,
        "Lower is better, and 95% intervals are in brackets. The noise floor is the ECE that a "
        "perfectly calibrated model would score on this many images. AUROC, where higher is "
        "better, is the chance that a right answer gets more confidence than a wrong one.",
        [
            row | {"method": NAMES[one], "top_label_brier_interval": row["brier_interval"]}
            for one, row in audit.figures.items()
        ],
        {"Method": "method", "Accuracy": "accuracy:.1%", "Mean confidence": "confidence:.1%"}
        | {"ECE": "ece:.3f", "Noise floor": "ece_noise_floor:.3f", "AECE": "aece:.3f"}
        | {"Class-wise ECE": "classwise_ece:.3f", "Top-label Brier": "top_label_brier:.3f"}
        | {"AUROC": "auroc:.3f"},
    )
    return [picture, table]


def _corrupted_parts(audit: Audit, method: str) -> list[Any]:
    records = [row | {"method": NAMES[row["recalibration"]]} for row in audit.shifted_figures]
    clean = [row | {"recalibration": name, "severity": 0} for name, row in audit.figures.items()]
    shown = {name: NAMES[name] for name in audit.methods if name in (*_PLOTTED, method)}
    columns, tested = {"Accuracy": mean_cell("accuracy", ".1%")}, distinct(records, "corruption")
    columns |= {name: mean_cell("ece", ".3f", corruption=name) for name in tested}
    columns |= {"All": mean_cell("ece", ".3f"), "Noise floor": mean_cell("ece_noise_floor", ".3f")}
    columns |= {"Top-label Brier": mean_cell("top_label_brier", ".3f")}
    caption = "ECE, as a mean over the severities"
    table = means_table("shifted", caption, records, ["method"], columns)
    return [shift_picture(clean + records, shown), table]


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
        f"{row['max_error'] * 100:g}% would take about {row['images_needed']:,} test images"
        if row["images_needed"]
        else f"{row['max_error'] * 100:g}% is out of reach even for the surest answers"
        for row in records
        if not math.isfinite(row["threshold"])
    ]:
        yield (
            f"These {len(audit.labels):,} test images certify no threshold for some error rates: "
            f"{'; '.join(needs)}."
        )
    yield Picture.draw("risk_coverage", "What abstaining gains", (5.6, 3.6), paint)


def _rounded_down(threshold: float) -> str:
    """Down, so that images tied at it still pass; and with more digits as it nears 1."""
    digits = 3 + int(-math.log10(max(1 - threshold, 1e-12)))
    return f"{math.floor(threshold * 10**digits) / 10**digits:.{digits}f}"


def _sets_table(records: list[Record], has_shifted: bool) -> Table:
    columns = {"--coverage": "aim:.1%", "Hold the true class": "coverage:.1%"}
    columns |= {"Classes in a set": "size:.2f"}
    columns |= {"Hold it, corrupted": "shifted_coverage:.1%"} if has_shifted else {}
    caption = (
        "est-cert predict --coverage gives each image a set of classes. These are not adapted, so "
        "their chance to hold the true one is guaranteed only on images like the held-out ones."
    )
    return table_of("sets", caption, records, columns)


def _mistakes(audit: Audit, job: UserJob, rows: np.ndarray, method: str) -> str | list[Thumbnail]:
    said, own = audit.fits.predictions(audit.own, audit.outputs[CLEAN])
    classes, calibrated = audit.fits.predictions(method, audit.outputs[CLEAN])
    is_comparable = (classes == said) & (method != audit.own)
    wrong = np.flatnonzero(said != audit.labels)
    worst = wrong[np.argsort(-own[wrong], kind="stable")][:_N_MISTAKES]
    gallery = []
    for row, pixels in zip(worst, job.images.read(job.shape, rows[worst])):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.thumbnail(_THUMBNAIL_SIZE)
        image.save(png := io.BytesIO(), format="png")
        beside = f", calibrated {calibrated[row]:.1%}"
        lines = [
            f"Said: {job.class_name(said[row])}",
            f"Label: {job.class_name(audit.labels[row])}",
            f"{own[row]:.1%} sure" + (beside if is_comparable[row] else ""),
            f"Image {job.images.names[rows[row]]}",
        ]
        gallery.append(Thumbnail(png.getvalue(), lines))
    return gallery or "The model made none."


def _class_table(records: list[Record], job: UserJob, method: str) -> Table:
    return table_of(
        "classes",
        "A class's confidence should match how often that prediction is right. ECE is that of the "
        "class's probability, on all the images.",
        [row | {"class": job.class_name(row["class"])} for row in records],
        {"Class": "class", "Images": "images", "Found": "recall:.1%"}
        | {"Times predicted": "predicted", "Right when predicted": "precision:.1%"}
        | {f"{NAMES['none']} confidence": "own_confidence:.1%"}
        | {f"{NAMES[method]} confidence": "confidence:.1%", "ECE": "ece:.3f"},
    )


def _method_notes(settings: Record, sizes: dict[str, int]) -> Iterator[str]:
    yield (
        f"The model ({settings['model']}) got pixels on the scale {settings['pixel_scale']}. The "
        f"calibrators were fitted on {sizes['calibration']:,} random images, and tested on "
        f"{sizes['test']:,} others. All of this assumes that the model was trained on none of "
        "them. ECE uses 15 uniform bins. Methods are compared by their top-label Brier score, with "
        "a paired test over the images."
    )
    if settings["fitted_on"]:
        seen = ", ".join(dict.fromkeys(name for name, _ in settings["fitted_on"]))
        yield (
            f"The methods for shift learnt from {seen}, and from none of the tested corruptions. "
            "Shift-aware also left out each tested corruption's whole family. A method with "
            "--adapt takes each test set as one unlabelled batch."
        )


def multi_label_report(
    held_out: Scored, test: Scored, job: UserJob, settings: Record, commands_for: Commands
) -> Report:
    """The audit of a multi-label head, whose every label is judged alone."""
    ways: dict[str, Callable[[Outputs], np.ndarray]] = {
        "none": lambda outputs: np.column_stack([one.proba()[:, 1] for one in outputs.labels()])
    }
    if job.calibrator is not None:
        ways = {"saved": job.calibrator.predict_proba} | ways
    own = next(iter(ways))
    for method in _PER_LABEL_METHODS:
        calibrator = PerLabel(method, from_logits=held_out.clean.are_logits)
        ways[method] = calibrator.fit(held_out.clean, held_out.labels).predict_proba
    y, sets = test.labels, {CLEAN: test.clean, **test.shifted}
    proba = {name: way(test.clean) for name, way in ways.items()}
    figures = {
        name: {key: summarize_labels(y, way(outputs)) for key, outputs in sets.items()}
        for name, way in ways.items()
    }
    method = leaders({name: brier_losses(y, one).mean(axis=1) for name, one in proba.items()})[0]
    clean = {name: by_set[CLEAN] for name, by_set in figures.items()}
    floor = np.mean([ece_noise_floor(column, n_simulations=50) for column in proba[method].T])
    summary = [
        f"This head has {y.shape[1]} labels. Their mean ECE is {clean[own]['ece']:.3f}; noise "
        f"alone gives {floor:.3f}.",
        "Recommended: leave the model as it is. No calibrator does measurably better here."
        if method == own
        else f"Recommended: {method} for each label, the simplest of the best. The mean ECE goes "
        f"to {clean[method]['ece']:.3f}, and the accuracy from {clean[own]['accuracy']:.1%} to "
        f"{clean[method]['accuracy']:.1%}.",
    ]
    if commands := commands_for(method):
        summary += ["Next, run:", *commands]

    records = [
        row | {"method": NAMES[name], "is_clean": key == CLEAN}
        for name, by_set in figures.items()
        for key, row in by_set.items()
    ]
    columns = {title: mean_cell(key, is_clean=True) for key, title in _LABEL_COLUMNS.items()}
    columns |= {"ECE, corrupted": mean_cell("ece", is_clean=False)} if test.shifted else {}
    table = means_table("clean", "Means over the labels", records, ["method"], columns)
    each = {name: summarize_labels(y, proba[name], average=False) for name in (own, method)}
    pooled = {NAMES[name]: (y.ravel(), proba[name].ravel()) for name in each}
    picture = reliability_picture("reliability", "All the labels' probabilities", pooled)
    sections = [
        Section("All labels", [picture, table]),
        Section("By label", [_by_label(each, y, job)]),
        Section("What was done", [_LEFT_OUT, *job.images.notes]),
    ]
    results = {
        "job": "audit",
        "settings": settings,
        "sizes": {"calibration": len(held_out.labels), "test": len(y)},
        "verdict": {"sentences": summary[:2], "recommended": method},
        "figures": {"clean": clean, "per_label": each},
        "next": commands,
    }
    return Report(_TITLE, summary, sections, results)


def _by_label(each: dict[str, Record], y: np.ndarray, job: UserJob) -> Table:
    columns = [(name, key) for key in ("ece", "accuracy") for name in each]
    rows = [
        [job.class_name(j), Number(y[:, j].mean(), ".1%"), *(each[m][key][j] for m, key in columns)]
        for j in range(y.shape[1])
    ]
    titles = [f"{_LABEL_COLUMNS[key]}, {NAMES[name]}" for name, key in columns]
    return Table("labels", "On clean images", ["Label", "Applies to", *titles], rows)
