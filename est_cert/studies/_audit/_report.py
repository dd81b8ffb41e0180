"""The audit's page."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from est_cert.metrics import risk_coverage_curve
from est_cert.model import UserJob
from est_cert.plots import confidence_under_shift, risk_coverage_plot
from est_cert.report import Picture, Report, Section, Table, Thumbnail
from est_cert.studies._audit._measure import CLEAN, Audit
from est_cert.studies._audit._verdict import reach_verdict
from est_cert.studies._diagrams import reliability_picture
from est_cert.studies._recalibrations import FLAG_NAMES as NAMES
from est_cert.studies._study import Record, distinct, mean_of

_N_MISTAKES = 12
_THUMBNAIL_SIZE = (128, 128)


def audit_report(
    audit: Audit,
    job: UserJob,
    test_rows: np.ndarray,
    settings: Record,
    warning: str | None,
    commands_for: Callable[[str], list[str]],
) -> Report:
    clean = {method: audit.clean_figures(method) for method in audit.confidence}
    shifted = [row for method in audit.confidence for row in audit.shifted_figures(method)]
    verdict = reach_verdict(audit, clean, shifted)
    method = verdict.recommended
    abstention, per_class = audit.abstention(method), audit.per_class(method)
    sizes = {"calibration": audit.n_calibration, "test": len(test_rows)}
    sections = [Section("On clean images", _clean_parts(audit, clean, method))]
    if shifted:
        sections.append(Section("Under shift", _shift_parts(clean, shifted)))
    sections += [
        Section("When to abstain", _abstention_parts(audit, abstention, method)),
        Section("The most confident mistakes", _mistakes(audit, job, test_rows, method)),
        Section("By class", [_class_table(per_class, job, method)]),
        Section("What was done", [*_method_notes(settings, sizes), *job.images.notes]),
    ]
    results = {
        "job": "audit",
        "settings": settings,
        "sizes": sizes,
        "verdict": vars(verdict),
        "figures": {
            "clean": clean,
            "shifted": shifted,
            "abstention": abstention,
            "per_class": per_class,
        },
    }
    summary = verdict.sentences
    if warning:  # calibrating a model that is fed wrongly would only hide the mistake
        summary = [warning, "Check those first. Until then, the figures below mean little."]
    elif commands := commands_for(method):
        summary = [*summary, "Next, run:", *commands]
        sections.append(Section("What to run next", commands))
        results["next"] = commands
    return Report("Can this model's confidence be trusted?", summary, sections, results)


def _percent(share: float) -> str:
    return "-" if math.isnan(share) else f"{share:.1%}"


def _clean_parts(audit: Audit, clean: dict[str, Record], method: str) -> list[Any]:
    shown = ("none", "temperature" if method == "none" else method)
    events = {NAMES[m]: (audit.correct[CLEAN], audit.confidence[m][CLEAN]) for m in shown}
    caption = "Each bin's accuracy, with its 95% interval. Below the diagonal is overconfident."

    def with_interval(value: float, interval: tuple[float, float]) -> str:
        return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"

    table = Table(
        "clean",
        "Lower is better, and 95% intervals are in brackets. The noise floor is the ECE that a "
        "perfectly calibrated model would score on this many images. AUROC, where higher is "
        "better, is the chance that a right answer gets more confidence than a wrong one.",
        ["Method", "Mean confidence", "ECE", "Noise floor", "AECE", "Top-label Brier", "AUROC"],
        [
            [
                NAMES[name],
                _percent(row["confidence"]),
                with_interval(row["ece"], row["ece_interval"]),
                f"{row['ece_noise_floor']:.3f}",
                f"{row['aece']:.3f}",
                with_interval(row["top_label_brier"], row["brier_interval"]),
                row["auroc"],
            ]
            for name, row in clean.items()
        ],
    )
    return [reliability_picture("reliability", caption, events), table]


def _shift_parts(clean: dict[str, Record], shifted: list[Record]) -> list[Any]:
    levels = distinct(shifted, "severity")

    def series(figure: str, name: str) -> list[float]:
        rest = [mean_of(shifted, figure, recalibration=name, severity=level) for level in levels]
        return [clean[name][figure], *rest]

    def paint(figure: Figure) -> None:
        shown = [name for name in clean if name not in ("isotonic", "histogram")]
        confidence_under_shift(
            series("accuracy", "none"),
            {NAMES[name]: series("confidence", name) for name in shown},
            severities=[0, *levels],
            ax=figure.subplots(),
        )

    def row(label: str, figure: str, **wanted: str) -> list[str]:
        values = (mean_of(shifted, figure, recalibration=name, **wanted) for name in clean)
        accuracy = _percent(mean_of(shifted, "accuracy", **wanted))
        return [label, accuracy, *(f"{value:.3f}" for value in values)]

    rows = [row(name, "ece", corruption=name) for name in distinct(shifted, "corruption")]
    rows += [row("All", "ece"), row("All: noise floor", "ece_noise_floor")]
    rows += [row("All: top-label Brier", "top_label_brier")]
    header = ["Corruption", "Accuracy", *(NAMES[name] for name in clean)]
    return [
        Picture.draw("shift", "A trustworthy confidence follows the black line.", (6.4, 4), paint),
        Table("shifted", "ECE, as a mean over the severities", header, rows),
    ]


def _abstention_parts(audit: Audit, records: list[Record], method: str) -> list[Any]:
    def paint(figure: Figure) -> None:
        groups = {"Clean": [CLEAN]} | ({"Corrupted": audit.shifted} if audit.shifted else {})
        curves = {
            label: risk_coverage_curve(
                np.concatenate([audit.correct[key] for key in keys]),
                np.concatenate([audit.confidence[method][key] for key in keys]),
            )
            for label, keys in groups.items()
        }
        risk_coverage_plot(curves, ax=figure.subplots())

    certified = [row for row in records if math.isfinite(row["threshold"])]
    columns = {"coverage": "Answered", "error": "Errors among them"}
    if audit.shifted:
        columns |= {"shifted_coverage": "Answered, corrupted", "shifted_error": "Errors, corrupted"}
    table = Table(
        "abstention",
        f"Answer only at or above the threshold ({NAMES[method]} confidence). With 95% "
        "certainty, the error rate on images like the clean ones then stays below the wanted one. "
        "No bound holds under shift. est-cert calibrate refits on all the images, which moves the "
        "confidences a little; to certify that model, use abstention_threshold on new images.",
        ["Wanted error", "Threshold", *columns.values()],
        [
            [
                _percent(row["max_error"]),
                _rounded_down(row["threshold"]),
                *(_percent(row[k]) for k in columns),
            ]
            for row in certified
        ],
    )
    picture = Picture.draw("risk_coverage", "What abstaining gains", (5.6, 3.6), paint)
    missing = [row for row in records if not math.isfinite(row["threshold"])]
    return [*[table] * bool(certified), *_uncertified(missing, len(audit.labels)), picture]


def _uncertified(records: list[Record], n_images: int) -> Iterator[str]:
    if records:
        needs = [
            f"{row['max_error'] * 100:g}% would take about {row['images_needed']:,} test images"
            if row["images_needed"]
            else f"{row['max_error'] * 100:g}% is out of reach even for the surest answers"
            for row in records
        ]
        yield (
            f"These {n_images:,} test images certify no threshold for some error rates: "
            f"{'; '.join(needs)}. An audit tests on half of the images that it is given."
        )


def _rounded_down(threshold: float) -> str:
    """Down, so that images tied at it still pass; and with more digits as it nears 1."""
    digits = 3 + int(-math.log10(max(1 - threshold, 1e-12)))
    return f"{math.floor(threshold * 10**digits) / 10**digits:.{digits}f}"


def _mistakes(audit: Audit, job: UserJob, test_rows: np.ndarray, method: str) -> list[Any]:
    own, calibrated = audit.confidence["none"][CLEAN], audit.confidence[method][CLEAN]
    wrong = np.flatnonzero(~audit.correct[CLEAN])
    worst = wrong[np.argsort(-own[wrong], kind="stable")][:_N_MISTAKES]
    thumbnails = [
        Thumbnail(
            _png(pixels),
            [
                f"Said: {job.class_name(audit.predicted[row])}",
                f"Label: {job.class_name(audit.labels[row])}",
                f"{own[row]:.1%} sure" + f", calibrated {calibrated[row]:.1%}" * (method != "none"),
                f"Image {job.images.names[test_rows[row]]}",
            ],
        )
        for row, pixels in zip(worst, job.images.read(job.shape, test_rows[worst]))
    ]
    return [thumbnails or "The model made no mistakes on the clean test images."]


def _png(pixels: np.ndarray) -> bytes:
    image, stream = (
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels),
        io.BytesIO(),
    )
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(stream, format="png")
    return stream.getvalue()


def _class_table(records: list[Record], job: UserJob, method: str) -> Table:
    shares = {"precision": "Right when predicted", "own_confidence": "Own confidence"}
    if method != "none":
        shares["confidence"] = f"{NAMES[method]} confidence"
    return Table(
        "classes",
        "On clean images. A class's confidence should match how often that prediction is right.",
        ["Class", "Images", "Found", "Times predicted", *shares.values()],
        [
            [
                job.class_name(row["class"]),
                row["images"],
                _percent(row["recall"]),
                row["predicted"],
                *(_percent(row[key]) for key in shares),
            ]
            for row in records
        ],
    )


def _method_notes(settings: Record, sizes: dict[str, int]) -> Iterator[str]:
    yield (
        f"The model ({settings['model']}) got pixels on the scale {settings['pixel_scale']}. The "
        f"calibrators were fitted on {sizes['calibration']:,} random images, and tested on "
        f"{sizes['test']:,} others. All of this assumes that the model was trained on none of "
        "them. ECE uses 15 uniform bins. Methods are compared by their top-label Brier score, with "
        "a paired bootstrap over the images."
    )
    if settings["fitted_on"]:
        seen = ", ".join(dict.fromkeys(name for name, _ in settings["fitted_on"]))
        yield (
            f"The methods for shift learnt from {seen}, and from none of the tested corruptions. "
            "Shift-aware also left out each tested corruption's whole family. It and multi-image "
            "adapt to each test set as one unlabelled batch."
        )
