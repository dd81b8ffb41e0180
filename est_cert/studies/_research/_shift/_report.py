"""The shift study's page, with the paper's tables and those of the awkward batches."""

from collections.abc import Iterator
from typing import Any

from est_cert.report import Number, Report, Section, Table
from est_cert.studies._recalibrations import RECALIBRATION_NAMES
from est_cert.studies._research._shift import _comparison, _stress
from est_cert.studies._research._shift._paper_pictures import FIGURE_NAMES, LEVELS, paper_pictures
from est_cert.studies._research._shift._plan import STRESS
from est_cert.studies._research._shift._published import PUBLISHED, RECALIBRATIONS
from est_cert.studies._study import METHOD_NAMES, Record, distinct, mean_cell, mean_of, means_table

_LEVEL_NAMES = ["Clean", *(f"Severity {level}" for level in LEVELS[1:])]
_ESTIMATORS = {
    "mean_confidence": "Mean confidence",
    "difference_of_confidences": "Difference of confidences",
    "thresholded_confidence": "Thresholded confidence",
    "multi_image": "Multi-image",
    "shift_aware": "Shift-aware",
}


def shift_report(results: dict[str, Any], problems: list[str]) -> Report:
    summary: list[str | Table] = [
        f"Calibration under shift, at the size of the preset '{results['preset']}'.",
        *problems,
    ]
    sections = []
    for case in results["cases"]:
        settings, figures = case["settings"], case["figures"]
        methods = {name: found for name, found in figures.items() if name != STRESS}
        parts: list[Any] = [_describe(settings, case["sizes"]), *case["notes"]]
        if methods:
            summary.append(_overview(settings, _of_all(methods, "sets")))
            parts += [*paper_pictures(settings, methods), *_paper_tables(settings, methods)]
        if STRESS in figures:
            parts += _stress_tables(settings["name"], figures[STRESS])
        sections.append(Section(settings["title"], parts))
    return Report("The shift study", summary, sections, results)


def _describe(settings: Record, sizes: dict[str, int]) -> str:
    text = f"Images: {', '.join(f'{size:,} {part}' for part, size in sizes.items())}. "
    if settings["network"]:
        text += f"{settings['recipe']['epochs']} epochs. "
    if settings["network"] and settings["compare"]:
        text += f"{settings['n_members']} ensemble members, and {settings['n_samples']} samples. "
    tested = [name for name in settings["corruptions"] if name != settings["surrogate"]]
    origin = "the published sets" if settings["published"] else "est_cert's own versions"
    return (
        f"{text}The surrogate is {settings['surrogate']}. The test corruptions ({origin}) are "
        f"{', '.join(tested)}. The shift-aware calibrator is always fitted without the tested "
        "corruption's whole family."
    )


def _titled(records: list[Record]) -> list[Record]:
    return [row | {"recalibration": RECALIBRATION_NAMES[row["recalibration"]]} for row in records]


def _of_all(methods: dict[str, Record], part: str) -> list[Record]:
    return _titled([row | {"method": METHOD_NAMES[m]} for m in methods for row in methods[m][part]])


def _overview(case: Record, sets: list[Record]) -> Table:
    records = [row | {"is_shifted": bool(row["severity"])} for row in sets]
    columns = {"Clean accuracy": mean_cell("accuracy", ".1%", is_shifted=False)}
    columns |= {"Shifted accuracy": mean_cell("accuracy", ".1%", is_shifted=True)}
    for name in distinct(sets, "recalibration"):
        columns[name] = mean_cell("ece", recalibration=name, is_shifted=True)
    bins = f"{_comparison.N_BINS} equal-count bins"
    caption = f"{case['title']}: mean ECE on corrupted images ({bins})"
    return means_table(f"{case['name']}_overview", caption, records, ["method"], columns)


def _paper_tables(case: Record, methods: dict[str, Record]) -> Iterator[Table]:
    name, sets = case["name"], _of_all(methods, "sets")
    for figure, title in FIGURE_NAMES.items():
        levels = {label: mean_cell(figure, severity=at) for at, label in enumerate(_LEVEL_NAMES)}
        beside = _with_published(sets, case["dataset"], figure)
        caption = f"{title}, as a mean over the corruptions (the paper's tables 1 to 4)"
        by = ["method", "recalibration"]
        yield means_table(f"{name}_{figure}_by_severity", caption, beside, by, levels)
        if "vanilla" in methods:
            del levels["Clean"]
            corrupted = _titled([row for row in methods["vanilla"]["sets"] if row["severity"]])
            caption = f"{title} of the vanilla network (the paper's tables 5 and 6)"
            by = ["corruption", "recalibration"]
            yield means_table(f"{name}_{figure}_by_corruption", caption, corrupted, by, levels)
    if foreign := _of_all(methods, "foreign"):
        yield means_table(
            f"{name}_foreign",
            "Wholly foreign images. The methods that adapt see them as a batch of their own, apart "
            "from the clean test images, which makes their task easier.",
            foreign,
            ["dataset", "method", "recalibration"],
            {"Mean confidence": mean_cell("confidence"), "AUROC": mean_cell("auroc")}
            | {"FPR at 95% recall": mean_cell("false_positive_rate")},
        )


def _with_published(sets: list[Record], dataset: str, figure: str) -> Iterator[Record]:
    """Each record, and after it the paper's figure for the same method and severity."""
    papers = {
        (METHOD_NAMES[method], RECALIBRATION_NAMES[name]): values
        for method, rows in PUBLISHED.get((dataset, figure), {}).items()
        for name, values in zip(RECALIBRATIONS, rows)
    }
    for row in sets:
        yield row
        if values := papers.get((row["method"], row["recalibration"])):
            title = f"{row['recalibration']} (paper, {dataset})"
            yield row | {"recalibration": title, figure: values[row["severity"]]}


def _stress_tables(name: str, found: Record) -> Iterator[Table]:
    def by_batch(title: str, caption: str, part: str, columns: Record) -> Table:
        records = sorted(found[part], key=lambda row: row["images"] != "shifted")
        return means_table(f"{name}_{title}", caption, records, ["images", "batch"], columns)

    for figure, title in FIGURE_NAMES.items():
        columns = {"Accuracy": mean_cell("accuracy", ".1%")}
        for way in distinct(found["batches"], "recalibration"):
            columns[RECALIBRATION_NAMES[way]] = mean_cell(figure, recalibration=way)
        bins = f" with {_stress.N_BINS} equal-count bins" * (figure == "ece")
        caption = (
            f"{title}{bins}, as a mean over the sets. Small batches are pooled. The stable mix is "
            "a false promise where the classes are skewed or few."
        )
        yield by_batch(f"{figure}_by_batch", caption, "batches", columns)
    columns = {title: mean_cell(key, ".1%") for key, title in _ESTIMATORS.items()}
    columns["Shift-aware interval covers"] = mean_cell("coverage", ".0%")
    columns["Its width"] = mean_cell("width", ".1%")
    caption = "Accuracy estimated without labels: the mean absolute error"
    yield by_batch("accuracy_estimates", caption, "accuracy", columns)
    yield means_table(
        f"{name}_abstention",
        f"Abstention, with a threshold certified for {found['max_error']:.0%} error on other clean "
        "images. The bound does not hold under shift.",
        _titled(found["abstention"]),
        ["severity", "recalibration"],
        {"Answered": mean_cell("answered", ".0%"), "Errors among them": _errors_among_answered}
        | {"Risk-coverage area": mean_cell("area")},
    )


def _errors_among_answered(records: list[Record]) -> Number:
    answered = mean_of(records, "answered")
    return Number(mean_of(records, "answered_wrongly") / answered if answered else None, ".1%")
