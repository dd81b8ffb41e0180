"""The tasks of one case: predict each set with each network, then analyse each method."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from est_cert.studies._research._engine._tasks import Data, Task
from est_cert.studies._research._network_tasks import CLEAN, describe_images, predict_images
from est_cert.studies._research._shift._cases import Case
from est_cert.studies._research._shift._comparison import compare_recalibrations
from est_cert.studies._research._shift._logits import PIXELS, SEVERITIES, SHIFT_AWARE
from est_cert.studies._research._shift._sources import Sources, describe_published
from est_cert.studies._research._shift._stress import stress_test

STRESS = "stress"
# So that a researcher who changes a calibrator gets new figures from the cached predictions.
_ANALYSIS_CODE = (
    *(f"{package}/**/*.py" for package in ("_base", "calibration", "metrics")),
    "studies/_recalibrations.py",
    *(f"studies/_research/_shift/_{name}.py" for name in ("logits", "comparison", "stress")),
)

_Set = tuple[str, str, Sequence[int]]  # which images, their corruption, and its severities


def plan_case(case: Case, sources: Sources, published: Path | None) -> dict[str, Task]:
    """The analysis of each method, and under `STRESS` the test on awkward batches."""
    inputs_of, tasks = partial(_inputs, case, sources, published), {}
    shared = {"surrogate": case.surrogate, "tested": case.tested, "seed": case.seed}
    foreign = [name for name in case.foreign if name in sources.images]
    for method in case.methods if case.compare else ():
        settings = shared | {"foreign": foreign, "scale_first": method == "temperature"}
        label, inputs = f"analyse {case.name} {method}", inputs_of(method, foreign, False)
        tasks[method] = Task(label, compare_recalibrations, settings, inputs, _ANALYSIS_CODE)
    if case.stress:
        natural = [name for name in sources.images if name == case.natural_shift]
        label, inputs = f"analyse {case.name} {STRESS}", inputs_of("vanilla", natural, True)
        settings = shared | {"natural": natural}
        tasks[STRESS] = Task(label, stress_test, settings, inputs, _ANALYSIS_CODE)
    return tasks


def _inputs(
    case: Case,
    sources: Sources,
    published: Path | None,
    method: str,
    others: list[str],
    is_stress: bool,
) -> dict[str, Task | Data]:
    sets: list[_Set] = [(part, CLEAN, ()) for part in ("calibration", "test", *others)]
    sets += [("calibration", case.surrogate, SEVERITIES)]
    sets += [("test", name, SEVERITIES) for name in case.tested]
    if is_stress or method not in case.without_shift_aware:
        more = [name for name in SHIFT_AWARE.corruptions if name != case.surrogate]
        sets += [("calibration", name, SHIFT_AWARE.severities) for name in more]
    labels = Data({part: sources.images[part].arrays["y"] for part, _, _ in sets})
    inputs: dict[str, Task | Data] = {"labels": labels}
    for part, corruption, severities in sets:
        images: dict[str, Task | Data] = {"images": sources.images[part]}
        shift: dict[str, Any] = {}
        if corruption != CLEAN:
            seed, rows = [case.seed, int(part == "test")], sources.rows[part]
            shift = {"corruption": corruption, "severities": severities, "seed": seed}
            if published and (found := describe_published(published, corruption, rows)):
                shift["published"], images["rows"] = found, Data({"rows": rows})
        is_read = sources.with_features and (part != "calibration" or corruption == CLEAN)
        for index, network in enumerate(sources.networks[method]):
            inputs[f"{part}/{corruption}/{index}"] = Task(
                f"predict {case.name} {method} {index + 1}: {part}, {corruption}",
                predict_images,
                sources.model_options | shift | {"features": is_read},
                images | {"model": network},
            )
        if is_stress:
            label = f"describe {case.name}: {part}, {corruption}"
            task = Task(label, describe_images, shift, images, ["_base/pixels.py"])
            inputs[f"{part}/{corruption}/{PIXELS}"] = task
    return inputs
