"""The audit's page."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from est_cert.calibration import CALIBRATORS
from est_cert.model import UserJob
from est_cert.plots import confidence_under_shift
from est_cert.report import Number, Picture, Report, Section, Table, Thumbnail
from est_cert.studies._audit._decisions import abstention_parts, sets_table
from est_cert.studies._audit._measure import CLEAN, Audit
from est_cert.studies._audit._new_images import NewImages
from est_cert.studies._audit._verdict import reach_verdict
from est_cert.studies._diagrams import reliability_picture
from est_cert.studies._recalibrations import FLAG_NAMES as NAMES
from est_cert.studies._recalibrations import WAYS
from est_cert.studies._study import Record, distinct, mean_of

_N_MISTAKES = 12
_PLOTTED = ("none", "temperature", "feature_aware", "multi_image", "shift_aware")
_THUMBNAIL_SIZE = (128, 128)


def audit_report(
    audit: Audit,
    job: UserJob,
    test_rows: np.ndarray,
    settings: Record,
    warning: str | None,
    commands_for: Callable[[str], list[str]],
    new: NewImages | None,
) -> Report:
    clean = {method: audit.clean_figures(method) for method in audit.confidence}
    shifted = [row for method in audit.confidence for row in audit.shifted_figures(method)]
    verdict = reach_verdict(audit, clean, shifted, new)
    method = verdict.recommended
    abstention, per_class = audit.abstention(method), audit.per_class(method)
    sizes = {"calibration": audit.n_calibration, "test": len(test_rows)}
    sets = audit.prediction_sets()
    sections = [Section("On the new images", new.parts())] if new else []
    on_clean, *on_shifted = verdict.comparisons
    sections.append(Section("On clean images", [on_clean, *_clean_parts(audit, clean, method)]))
    if shifted:
        sections.append(
            Section("Under shift", [*on_shifted, *_shift_parts(clean, shifted, method)])
        )
    sections += [
        Section("When to abstain", abstention_parts(audit, abstention, method)),
        Section("Prediction sets", [sets_table(sets, bool(shifted))]),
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
            "sets": sets,
            "new": new and new.results(),
        },
    }
    summary = verdict.sentences
    if warning:  # calibrating a model that is fed wrongly would only hide the mistake
        summary = [warning, "Check those first. Until then, the figures below mean little."]
    elif commands := commands_for(method):
        summary = [*summary, "Next, run:", commands[0]]
        sections.append(Section("What to run next", commands))
        results["next"] = commands
    return Report("Can this model's confidence be trusted?", summary, sections, results)


def _percent(share: float) -> Number:
    return Number(share, ".1%")


def _clean_parts(audit: Audit, clean: dict[str, Record], method: str) -> list[Any]:
    shown = ("none", "temperature" if method == "none" else method)
    events = {NAMES[m]: audit.pair(m) for m in shown}
    caption = "Each bin's accuracy, with its 95% interval. Below the diagonal is overconfident."

    table = Table(
        "clean",
        "Lower is better, and 95% intervals are in brackets. The noise floor is the ECE that a "
        "perfectly calibrated model would score on this many images. AUROC, where higher is "
        "better, is the chance that a right answer gets more confidence than a wrong one.",
        [
            *("Method", "Accuracy", "Mean confidence", "ECE", "Noise floor", "AECE"),
            *("Class-wise ECE", "Top-label Brier", "AUROC"),
        ],
        [
            [
                NAMES[name],
                *(_percent(row[key]) for key in ("accuracy", "confidence")),
                Number(row["ece"], ".3f", row["ece_interval"]),
                *(Number(row[key], ".3f") for key in ("ece_noise_floor", "aece", "classwise_ece")),
                Number(row["top_label_brier"], ".3f", row["brier_interval"]),
                Number(row["auroc"], ".3f"),
            ]
            for name, row in clean.items()
        ],
    )
    return [reliability_picture("reliability", caption, events), table]


def _shift_parts(clean: dict[str, Record], shifted: list[Record], method: str) -> list[Any]:
    levels = distinct(shifted, "severity")

    def series(figure: str, name: str) -> list[float]:
        rest = [mean_of(shifted, figure, recalibration=name, severity=level) for level in levels]
        return [clean[name][figure], *rest]

    def paint(figure: Figure) -> None:
        shown = [name for name in clean if name in (*_PLOTTED, method)]
        confidence_under_shift(
            series("accuracy", "none"),
            {NAMES[name]: series("confidence", name) for name in shown},
            severities=[0, *levels],
            ax=figure.subplots(),
        )

    columns = {name: ("ece", {"corruption": name}) for name in distinct(shifted, "corruption")}
    columns |= {"All": ("ece", {}), "Noise floor": ("ece_noise_floor", {})}
    columns |= {"Top-label Brier": ("top_label_brier", {})}
    rows: list[list[Any]] = [
        [
            NAMES[name],
            _percent(mean_of(shifted, "accuracy", recalibration=name)),
            *(
                Number(mean_of(shifted, key, recalibration=name, **of), ".3f")
                for key, of in columns.values()
            ),
        ]
        for name in clean
    ]
    header = ["Method", "Accuracy", *columns]
    return [
        Picture.draw("shift", "A trustworthy confidence follows the black line.", (6.4, 4), paint),
        Table("shifted", "ECE, as a mean over the severities", header, rows),
    ]


def _mistakes(audit: Audit, job: UserJob, test_rows: np.ndarray, method: str) -> list[Any]:
    own, calibrated = audit.confidence["none"][CLEAN], audit.confidence[method][CLEAN]
    wrong = np.flatnonzero(~audit.correct["none"][CLEAN])
    is_comparable = method != "none" and CALIBRATORS[WAYS[method].key or ""].keeps_class
    worst = wrong[np.argsort(-own[wrong], kind="stable")][:_N_MISTAKES]
    thumbnails = [
        Thumbnail(
            _png(pixels),
            [
                f"Said: {job.class_name(audit.outputs[CLEAN].top[row])}",
                f"Label: {job.class_name(audit.labels[row])}",
                f"{own[row]:.1%} sure" + f", calibrated {calibrated[row]:.1%}" * is_comparable,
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
        "On clean images. A class's confidence should match how often that prediction is right. "
        "ECE is that of the class's probability, on all the images.",
        ["Class", "Images", "Found", "Times predicted", *shares.values(), "ECE"],
        [
            [
                job.class_name(row["class"]),
                row["images"],
                _percent(row["recall"]),
                row["predicted"],
                *(_percent(row[key]) for key in shares),
                Number(row["ece"], ".3f"),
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
            "Shift-aware also left out each tested corruption's whole family. A method with "
            "--adapt takes each test set as one unlabelled batch."
        )
