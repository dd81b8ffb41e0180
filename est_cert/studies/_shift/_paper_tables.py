"""The paper's tables, from our own figures."""

from est_cert.report import Number, Table
from est_cert.studies._recalibrations import RECALIBRATION_NAMES
from est_cert.studies._shift._comparison import N_BINS
from est_cert.studies._shift._published import PUBLISHED, RECALIBRATIONS
from est_cert.studies._study import METHOD_NAMES, Record, distinct, mean_of, select

LEVELS = range(6)
FIGURE_NAMES = {"ece": "ECE", "brier": "Top-label Brier score"}
_LEVEL_NAMES = ["Clean", *(f"Severity {level}" for level in LEVELS[1:])]


def by_severity(records: list[Record], figure: str, **wanted: str) -> list[float]:
    return [mean_of(records, figure, severity=level, **wanted) for level in LEVELS]


def overview_table(case: Record, methods: dict[str, Record]) -> Table:
    shown = distinct((row for found in methods.values() for row in found["sets"]), "recalibration")
    rows = []
    for method, found in methods.items():
        shifted = [row for row in found["sets"] if row["severity"]]
        accuracy = (mean_of(found["sets"], "accuracy", severity=0), mean_of(shifted, "accuracy"))
        errors = [mean_of(shifted, "ece", recalibration=name) for name in shown]
        rows.append([METHOD_NAMES[method], *(Number(value, ".1%") for value in accuracy), *errors])
    return Table(
        f"{case['name']}_overview",
        f"{case['title']}: mean ECE on corrupted images ({N_BINS} equal-count bins)",
        ["Method", "Clean accuracy", "Shifted accuracy", *map(RECALIBRATION_NAMES.get, shown)],  # type: ignore[list-item]
        rows,
    )


def paper_tables(case: Record, methods: dict[str, Record]) -> list[Table]:
    tables = [_severity_table(case, methods, figure) for figure in FIGURE_NAMES]
    if "vanilla" in methods:
        tables += [_corruption_table(case, methods["vanilla"]["sets"], f) for f in FIGURE_NAMES]
    if any(found["foreign"] for found in methods.values()):
        tables.append(_foreign_table(case, methods))
    return tables


def _severity_table(case: Record, methods: dict[str, Record], figure: str) -> Table:
    source = case["dataset"]
    published = PUBLISHED.get((source, figure), {})
    rows = []
    for method, found in methods.items():
        papers = dict(zip(RECALIBRATIONS, published.get(method, ())))
        for name in distinct(found["sets"], "recalibration"):
            label = RECALIBRATION_NAMES[name]
            ours = by_severity(found["sets"], figure, recalibration=name)
            rows.append([METHOD_NAMES[method], label, *ours])
            if name in papers:
                rows.append([METHOD_NAMES[method], f"{label} (paper, {source})", *papers[name]])
    return Table(
        f"{case['name']}_{figure}_by_severity",
        f"{FIGURE_NAMES[figure]}, as a mean over the corruptions (the paper's tables 1 to 4)",
        ["Method", "Recalibration", *_LEVEL_NAMES],
        rows,
        n_label_columns=2,
    )


def _corruption_table(case: Record, sets: list[Record], figure: str) -> Table:
    shown = [name for name in distinct(sets, "recalibration") if name != "multi_image_100"]
    return Table(
        f"{case['name']}_{figure}_by_corruption",
        f"{FIGURE_NAMES[figure]} of the vanilla network (the paper's tables 5 and 6)",
        ["Corruption", "Recalibration", *_LEVEL_NAMES[1:]],
        [
            [
                corruption,
                RECALIBRATION_NAMES[name],
                *(row[figure] for row in select(sets, corruption=corruption, recalibration=name)),
            ]
            for corruption in distinct(sets, "corruption")[1:]
            for name in shown
        ],
        n_label_columns=2,
    )


def _foreign_table(case: Record, methods: dict[str, Record]) -> Table:
    return Table(
        f"{case['name']}_foreign",
        "Wholly foreign images. The methods that adapt see them as a batch of their own, apart "
        "from the clean test images, which makes their task easier.",
        ["Images", "Method", "Recalibration", "Mean confidence", "AUROC", "FPR at 95% recall"],
        [
            [
                row["dataset"],
                METHOD_NAMES[method],
                RECALIBRATION_NAMES[row["recalibration"]],
                *(row[key] for key in ("confidence", "auroc", "false_positive_rate")),
            ]
            for method, found in methods.items()
            for row in found["foreign"]
            if row["recalibration"] not in ("histogram", "multi_image_100")
        ],
        n_label_columns=3,
    )
