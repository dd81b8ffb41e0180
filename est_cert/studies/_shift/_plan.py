"""The tasks of one case: predict each set with each network, then analyse each method."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from est_cert.studies._engine._tasks import Arrays, Data, Task
from est_cert.studies._network_tasks import CLEAN, describe_images, predict_images
from est_cert.studies._shift._cases import Case
from est_cert.studies._shift._comparison import compare_recalibrations
from est_cert.studies._shift._logits import PIXELS, SEVERITIES, SHIFT_AWARE
from est_cert.studies._shift._sources import Sources, describe_published
from est_cert.studies._shift._stress import stress_test

STRESS = "stress"
# So that a researcher who changes a calibrator gets new figures from the cached predictions.
_ANALYSIS_CODE = (
    *(f"{package}/**/*.py" for package in ("_base", "calibration", "metrics")),
    "studies/_recalibrations.py",
    *(f"studies/_shift/_{name}.py" for name in ("logits", "comparison", "stress")),
)

_Set = tuple[str, str, Sequence[int]]  # which images, their corruption, and its severities


def plan_case(case: Case, sources: Sources, published: Path | None) -> dict[str, Task]:
    """The analysis of each method, and under `STRESS` the test on awkward batches."""
    plan = _Plan(case, sources, published)
    tasks = {}
    if case.compare:
        foreign = [name for name in case.foreign if name in sources.images]
        for method in case.methods:
            tasks[method] = plan.analysis(
                compare_recalibrations,
                method,
                foreign,
                foreign=foreign,
                scale_first=method == "temperature",
            )
    if case.stress:
        natural = [name for name in sources.images if name == case.natural_shift]
        tasks[STRESS] = plan.analysis(stress_test, "vanilla", natural, natural=natural)
    return tasks


class _Plan:
    def __init__(self, case: Case, sources: Sources, published: Path | None) -> None:
        self.case, self.sources, self.published = case, sources, published

    def analysis(
        self, function: Callable[..., Arrays], method: str, others: list[str], **settings: Any
    ) -> Task:
        case = self.case
        sets: list[_Set] = [(part, CLEAN, ()) for part in ("calibration", "test", *others)]
        sets += [("calibration", case.surrogate, SEVERITIES)]
        sets += [("test", name, SEVERITIES) for name in case.tested]
        with_shift_aware = function is stress_test or method not in case.without_shift_aware
        if with_shift_aware:
            more = [name for name in SHIFT_AWARE.corruptions if name != case.surrogate]
            sets += [("calibration", name, SHIFT_AWARE.severities) for name in more]
        inputs: dict[str, Task | Data] = {
            "labels": Data({part: self.sources.images[part].arrays["y"] for part, _, _ in sets})
        }
        for part, corruption, severities in sets:
            images, shift = self._images(part, corruption, severities)
            is_read = self.sources.with_features and (part != "calibration" or corruption == CLEAN)
            for index, network in enumerate(self.sources.networks[method]):
                inputs[f"{part}/{corruption}/{index}"] = Task(
                    f"predict {case.name} {method} {index + 1}: {part}, {corruption}",
                    predict_images,
                    self.sources.model_options | shift | {"features": is_read},
                    images | {"model": network},
                )
            if function is stress_test:
                label = f"describe {case.name}: {part}, {corruption}"
                inputs[f"{part}/{corruption}/{PIXELS}"] = Task(
                    label, describe_images, shift, images, ["_base/pixel_statistics.py"]
                )
        settings |= {"surrogate": case.surrogate, "tested": case.tested, "seed": case.seed}
        label = f"analyse {case.name} {STRESS if function is stress_test else method}"
        return Task(label, function, settings, inputs, _ANALYSIS_CODE)

    def _images(
        self, part: str, corruption: str, severities: Sequence[int]
    ) -> tuple[dict[str, Task | Data], dict[str, Any]]:
        """The inputs and the settings from which a task makes one set."""
        inputs: dict[str, Task | Data] = {"images": self.sources.images[part]}
        if corruption == CLEAN:
            return inputs, {}
        seed, rows = [self.case.seed, int(part == "test")], self.sources.rows[part]
        settings = {"corruption": corruption, "severities": severities, "seed": seed}
        if self.published and (found := describe_published(self.published, corruption, rows)):
            settings["published"], inputs["rows"] = found, Data({"rows": rows})
        return inputs, settings
