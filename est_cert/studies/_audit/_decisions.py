"""The parts of an audit's page on acting with a guarantee: abstention, and prediction sets."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from est_cert.metrics import risk_coverage_curve
from est_cert.plots import risk_coverage_plot
from est_cert.report import Number, Picture, Table
from est_cert.studies._audit._measure import CLEAN, Audit
from est_cert.studies._recalibrations import FLAG_NAMES as NAMES
from est_cert.studies._study import Record


def abstention_parts(audit: Audit, records: list[Record], method: str) -> list[Any]:
    def paint(figure: Figure) -> None:
        groups = {"Clean": [CLEAN]} | ({"Corrupted": audit.shifted} if audit.shifted else {})
        curves = {
            label: risk_coverage_curve(
                np.concatenate([audit.correct[method][key] for key in keys]),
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
                Number(row["max_error"], ".1%"),
                _rounded_down(row["threshold"]),
                *(Number(row[k], ".1%") for k in columns),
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


def sets_table(records: list[Record], has_shifted: bool) -> Table:
    columns = {"aim": "--coverage", "coverage": "Hold the true class", "size": "Classes in a set"}
    columns |= {"shifted_coverage": "Hold it, corrupted"} if has_shifted else {}
    return Table(
        "sets",
        "est-cert predict --coverage gives each image a set of classes. Its chance to hold the "
        "true one is guaranteed on images like the clean ones, and not under shift.",
        list(columns.values()),
        [[Number(row[k], ".2f" if k == "size" else ".1%") for k in columns] for row in records],
    )
