"""The commands that lead from an audit's verdict to a deployed file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from est_cert._base.commands import command
from est_cert._base.files import PathLike
from est_cert.calibration import Calibrator
from est_cert.report import Commands
from est_cert.studies._pages import beside, export_command
from est_cert.studies._study import WAYS, Record

_STAND_INS = {
    "model": "model.keras",
    "data": "data.npz",
    "new_data": "new_data.npz",
    "witness": "witness.keras",
    "class_names": "classes.txt",
}
_MOST_LISTED = 20


def decision_flags(saved: Calibrator | None, class_names: list[str] | None) -> Record:
    flags: Record = {}
    if saved and (shares := saved.stated_shares) is not None:
        flags["class_mix"] = ",".join(f"{share:g}" for share in shares)
    if saved and (point := saved.operating_point_):
        positive = class_names[point.positive] if class_names else point.positive
        flags |= {point.aim: point.target, "positive": positive}
    return flags


@dataclass(frozen=True)
class NextSteps:
    """``given`` holds the audit's arguments that say what to read, and how.

    ``decision`` has the flags that give a saved model's class mix and threshold again.
    """

    given: Record
    out: PathLike | None
    can_export: bool
    decision: Record = field(default_factory=dict)

    @property
    def flags(self) -> Record:
        """What ``est-cert calibrate`` needs to read the model and images as this audit did."""
        apart = ("model", "data", "new_data", "new_labels")
        flags = {name: self._typed(name) for name in self.given if name not in apart}
        return {"logits": flags.pop("from_logits"), **flags}

    def deploying(self, method: str) -> Commands:
        way, new_data = WAYS[method], self._typed("new_data")
        # A model that needs no calibrator still gains a file that holds its scale and class names.
        file, lines = self._calibrating(way.key or "temperature")
        if method == "saved":
            file, lines = self._typed("model"), []
        if self.can_export:
            adapting = {"adapt_to": way.adapts and new_data, "reclassify": way.reclassifies}
            lines.append(export_command(file, self._made("deployed.keras"), **adapting))
        else:
            images, out = new_data or self._typed("data"), self._made("predictions.csv")
            adapting = {"adapt": way.adapts, "reclassify": way.reclassifies}
            lines.append(command("predict", file, images, **adapting, out=out))
        aim = "deploy it" if self.can_export else "use it"
        return self._to(aim + " all the same, with a plain temperature" * (method == "none"), lines)

    def labelling(self, method: str) -> Commands:
        file, lines = self._calibrating(method)
        tables = {"to_label": self._made("to_label.csv"), "out": self._made("predictions.csv")}
        lines.append(command("predict", file, self._typed("new_data"), adapt=True, **tables))
        return self._to("pick some images to label, which check the estimate", lines)

    def auditing_new(self) -> Commands:
        flags = {"data": self._typed("new_data"), **self.flags, "labels": self.given["new_labels"]}
        out = Path(self.out or "audit", "on_new_images")
        line = command("audit", self._typed("model"), **flags, clean_only=True, out=out)
        return self._to("try calibrating on the new images instead", [line])

    def _calibrating(self, key: str) -> tuple[Path, list[str]]:
        file, flags = self._made("calibrated.estcert"), {"data": self._typed("data"), **self.flags}
        flags |= self.decision
        line = command("calibrate", self._typed("model"), **flags, calibration=key, out=file)
        return file, [line]

    def _made(self, ending: str) -> Path:
        return beside(self.out, self._typed("model"), ending)

    def _to(self, aim: str, lines: list[str]) -> Commands:
        unsaved = [name for key, name in _STAND_INS.items() if self._typed(key) is name]
        first = f"save what you passed as {', '.join(unsaved)}, and " * bool(unsaved)
        return Commands(f"To {aim}, {first}run:", lines)

    def _typed(self, name: str) -> Any:
        """What was given in memory gets a stand-in name."""
        if (value := self.given[name]) is None or isinstance(value, str | os.PathLike):
            return value
        if name == "class_names" and len(value) <= _MOST_LISTED and "," not in "".join(value):
            return ",".join(value)
        return _STAND_INS.get(name, value)
