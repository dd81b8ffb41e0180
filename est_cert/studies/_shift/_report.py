"""The shift study's page."""

from typing import Any

from est_cert.report import Report, Section, Table
from est_cert.studies._shift._paper_pictures import paper_pictures
from est_cert.studies._shift._paper_tables import overview_table, paper_tables
from est_cert.studies._shift._plan import STRESS
from est_cert.studies._shift._stress_tables import stress_tables
from est_cert.studies._study import Record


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
            summary.append(overview_table(settings, methods))
            parts += [*paper_pictures(settings, methods), *paper_tables(settings, methods)]
        if STRESS in figures:
            parts += stress_tables(settings, figures[STRESS])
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
