"""Tables of the shift-aware calibrator on awkward batches."""

from est_cert.report import Number, Table
from est_cert.studies._recalibrations import RECALIBRATION_NAMES
from est_cert.studies._shift._paper_tables import FIGURE_NAMES, LEVELS, by_severity
from est_cert.studies._shift._stress import N_BINS
from est_cert.studies._study import Record, distinct, mean_of, select

_ESTIMATORS = {
    "mean_confidence": "Mean confidence",
    "difference_of_confidences": "Difference of confidences",
    "thresholded_confidence": "Thresholded confidence",
    "multi_image": "Multi-image",
    "shift_aware": "Shift-aware",
}


def stress_tables(case: Record, found: Record) -> list[Table]:
    return [
        *(_error_table(case["name"], found["batches"], figure) for figure in FIGURE_NAMES),
        _accuracy_table(case["name"], found["accuracy"]),
        _abstention_table(case["name"], found["abstention"], found["max_error"]),
    ]


def _by_kind(records: list[Record]) -> dict[tuple[str, str], list[Record]]:
    return {
        (images, batch): select(records, images=images, batch=batch)
        for images in sorted(distinct(records, "images"), key=lambda name: name != "shifted")
        for batch in distinct(select(records, images=images), "batch")
    }


def _error_table(name: str, records: list[Record], figure: str) -> Table:
    ways = distinct(records, "recalibration")
    bins = f" with {N_BINS} equal-count bins" * (figure == "ece")
    return Table(
        f"{name}_{figure}_by_batch",
        f"{FIGURE_NAMES[figure]}{bins}, as a mean over the sets. Small batches are pooled. The "
        "stable mix is a false promise where the classes are skewed or few.",
        ["Images", "Batch", "Accuracy", *(RECALIBRATION_NAMES[way] for way in ways)],
        [
            [
                *kind,
                Number(mean_of(rows, "accuracy"), ".1%"),
                *(mean_of(rows, figure, recalibration=way) for way in ways),
            ]
            for kind, rows in _by_kind(records).items()
        ],
        n_label_columns=2,
    )


def _accuracy_table(name: str, records: list[Record]) -> Table:
    return Table(
        f"{name}_accuracy_estimates",
        "Accuracy estimated without labels: the mean absolute error, in points, and how the "
        "shift-aware 95% interval fares",
        ["Images", "Batch", *_ESTIMATORS.values(), "Interval covers", "Its width"],
        [
            [
                *kind,
                *(Number(100 * mean_of(rows, estimator), ".1f") for estimator in _ESTIMATORS),
                Number(mean_of(rows, "coverage"), ".0%"),
                Number(100 * mean_of(rows, "width"), ".1f"),
            ]
            for kind, rows in _by_kind(records).items()
        ],
        n_label_columns=2,
    )


def _abstention_table(name: str, records: list[Record], max_error: float) -> Table:
    rows: list[list[str | float | Number]] = []
    for way in distinct(records, "recalibration"):
        answered, wrong, area = (
            by_severity(records, figure, recalibration=way)
            for figure in ("answered", "answered_wrongly", "area")
        )
        errors = [
            Number(bad / share if share else None, ".1%") for bad, share in zip(wrong, answered)
        ]
        rows += [
            [RECALIBRATION_NAMES[way], "Answered", *(Number(share, ".0%") for share in answered)],
            [RECALIBRATION_NAMES[way], "Errors among them", *errors],
            [RECALIBRATION_NAMES[way], "Risk-coverage area", *area],
        ]
    return Table(
        f"{name}_abstention",
        f"Abstention by severity, with a threshold certified for {max_error:.0%} error on other "
        "clean images. The bound does not hold under shift.",
        ["Recalibration", "Figure", *map(str, LEVELS)],
        rows,
        n_label_columns=2,
    )
