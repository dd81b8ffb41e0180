"""The training job's page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.arguments import option
from est_cert._base.commands import command
from est_cert._base.events import near_chance
from est_cert._base.files import PathLike
from est_cert.report import Commands, Report, Section
from est_cert.studies._pages import (
    Claim,
    claims_picture,
    class_table,
    export_command,
    namer,
    reliability_of,
    weakest_class,
)
from est_cert.studies._study import Record, table_of

_COLUMNS = {"": "stage", "Accuracy": "accuracy:.4f", "ECE": "ece:.4f"}
_COLUMNS |= {"ECE noise floor": "ece_noise_floor:.4f", "NLL": "nll:.4f", "Brier": "brier:.4f"}
_COLUMNS |= {"AECE": "aece:.4f", "AMCE": "amce:.4f"}


def training_report(
    results: Record, events: dict[str, Any], out: PathLike, can_export: bool
) -> Report:
    """``events`` has the test images' outcomes and confidences, "before" and "after"."""
    settings, figures = results["settings"], results["figures"]
    names = {"before": "Uncalibrated", "after": f"With {settings['calibration']}"}
    last, name_of = figures[[*events][-1]], namer(settings.get("class_names"))
    low, high = last["accuracy_interval"]
    weakest = weakest_class(figures["per_class"], name_of)
    error = f"Its calibration error is {last['ece']:.3f}"
    if "after" in events:
        error += f" with {settings['calibration']}, and {figures['before']['ece']:.3f} without"
    claims = {
        names[stage]: Claim(pair[1].mean(), pair[0].mean(), figures[stage]["accuracy_interval"])
        for stage, pair in events.items()
    }
    summary: list[Any] = [
        f"It is right on {last['accuracy']:.1%} of {results['sizes']['test']:,} test images "
        f"(95% interval {low:.1%} to {high:.1%}).",
        f"{weakest[0].upper()}{weakest[1:]}.",
        f"{error}; chance alone gives {last['ece_noise_floor']:.3f} on this many images.",
        claims_picture(claims),
    ]
    recalls = [row["recall"] for row in figures["per_class"] if row["images"]]
    if is_useless := len(recalls) > 1 and near_chance(np.mean(recalls), len(recalls)):
        summary[0] = f"It has learnt next to nothing. {summary[0]}"
        summary[2] = (
            f"Don't deploy it: give it more {option('epochs')}, more images, or a pretrained "
            f"{option('network')}."
        )
    elif "after" in events:
        summary.append(commands := _next(Path(out), settings["data"], can_export))
        results = results | {"next": commands.lines}
    rows = [figures[stage] | {"stage": names[stage]} for stage in events]
    metrics = table_of("metrics", "On the test images, with 95% intervals", rows, _COLUMNS)
    sections = [
        Section("Each class", [class_table("On the test images", figures["per_class"], name_of)]),
        Section("Calibration", [reliability_of({names[one]: events[one] for one in events})]),
        Section("Every measure", [metrics]),
        Section("What was done", list(_notes(results))),
    ]
    title = "How good is the trained model?"
    return Report(title, summary, sections, results, folded=True, alarming=is_useless)


def _next(out: Path, data: PathLike | None, can_export: bool) -> Commands:
    file = out / "model.estcert"
    if can_export:
        return Commands("To deploy it, run:", [export_command(file, out / "deployed.keras")])
    predict = command("predict", file, data or "IMAGES", out=out / "predictions.csv")
    return Commands("To use it, run this on your images:", [predict])


def _notes(results: Record) -> Iterator[str]:
    settings, figures, sizes = results["settings"], results["figures"], results["sizes"]
    yield (
        f"Trained {Path(settings['network']).name} ({settings['method']}) on {sizes['train']:,} "
        f"images of {settings['dataset'] or settings['data']}, in "
        f"{results['training_seconds']:.0f} s on the {results['device'].upper()}."
    )
    if curves := [losses["val_loss"] for losses in results["losses"] if "val_loss" in losses]:
        yield (
            f"Early stopping on {sizes['validation']:,} other images kept epoch "
            f"{', '.join(str(np.argmin(curve) + 1) for curve in curves)}."
        )
    if "temperature" in figures:
        yield f"The temperature is {figures['temperature']:.3f}."
    if "member_nll" in figures:
        yield (
            f"The ensemble's NLL is {figures['before']['nll']:.4f}, and its best member's is "
            f"{min(figures['member_nll']):.4f}."
        )
    yield from results["notes"]
