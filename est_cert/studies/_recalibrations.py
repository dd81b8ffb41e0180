"""Every way from outputs to confidences, under the names that reports give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert._base.plot_style import series_style
from est_cert._base.scored import CLEAN, Scored, ShiftKey
from est_cert.calibration import CALIBRATORS, Calibrator
from est_cert.corruptions import NAMES, family_of


@dataclass(frozen=True)
class Way:
    """A calibrator as it was fitted, or adapted to each batch that it judges."""

    title: str
    key: str | None  # None leaves the network's own confidence
    adapts: bool = False
    parameters: tuple[tuple[str, Any], ...] = ()
    n_rows: int | None = None  # adapt to only this many of the batch


def _registered(adapts: bool) -> dict[str, Way]:
    return {
        name: Way(title, key, adapts)
        for key, kind in CALIBRATORS.items()
        for index, (name, title) in enumerate(kind.titles.items(), 1)
        if adapts == (kind.adapts and index == len(kind.titles))
    }


# From the simplest to the most involved: those that need a batch come last.
REGISTERED_WAYS = {"none": Way("Uncalibrated", None), **_registered(False), **_registered(True)}
WAYS = REGISTERED_WAYS | {
    "saved": Way("As saved", None),
    "multi_image_100": Way("Multi-image, from 100", "surrogate", True, n_rows=100),
    "shift_aware_stable": Way(
        "Shift-aware (stable mix)", "shift_aware", True, (("class_mix", "stable"),)
    ),
}
RECALIBRATION_NAMES = {name: way.title for name, way in WAYS.items()}
FLAG_NAMES = {  # as on the command line
    name: (way.key or "uncalibrated") + " --adapt" * way.adapts for name, way in WAYS.items()
} | {"saved": "as saved"}


def style_of(name: str) -> dict[str, Any]:
    """The same colour and marker in every picture."""
    first = ("none", "temperature", "single_image", "multi_image", "shift_aware", "feature_aware")
    return series_style([*first, *(other for other in WAYS if other not in first)].index(name))


@dataclass
class Recalibrations:
    """The calibrators on one held-out set. Each is fitted once, when it is first asked for.

    ``corruptions`` replaces, by key, those that a calibrator would choose to learn from. ``saved``
    is the calibrator that the model came with.
    """

    held_out: Scored
    corruptions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    saved: Calibrator | None = None
    _fitted: dict[Any, Calibrator] = field(default_factory=dict)

    def can_fit(self, name: str) -> bool:
        """Whether it suits this head, and the held-out set has all that it needs."""
        if (key := WAYS[name].key) is None:
            return name != "saved" or self.saved is not None
        kind, clean = CALIBRATORS[key], self.held_out.clean
        needs = kind().needs
        lacks_sets = needs.corruptions and not self._sets(key)
        return kind.suits(clean) and not lacks_sets and bool(clean.features or not needs.features)

    def confidence(self, name: str, outputs: Outputs, tested: str = CLEAN[0]) -> np.ndarray:
        """``tested`` is the corruption that these outputs come from, if any."""
        return self.predictions(name, outputs, tested)[1]

    def predictions(
        self, name: str, outputs: Outputs, tested: str = CLEAN[0]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The classes, which some methods change, and the confidence in them."""
        if (calibrator := self.ready_for(name, outputs, tested)) is None:
            return outputs.top, 1 - outputs.doubt()
        return calibrator.predict(outputs), calibrator.predict_confidence(outputs)

    def ready_for(self, name: str, outputs: Outputs, tested: str = CLEAN[0]) -> Calibrator | None:
        """The calibrator, adapted to these outputs if this way adapts; None for no calibrator."""
        if (way := WAYS[name]).key is None:
            return self.saved if name == "saved" else None
        calibrator = self.calibrator(name, tested)
        return calibrator.adapted_to(outputs[: way.n_rows]) if way.adapts else calibrator

    def calibrator(self, name: str, tested: str = CLEAN[0]) -> Calibrator:
        way, held_out = WAYS[name], self.held_out
        assert way.key is not None
        shifted = self._sets(way.key)
        # The tested family's other members would make the test easy. It stays only if alone.
        family = family_of(tested) if tested in NAMES else None
        shifted = {k: v for k, v in shifted.items() if family_of(k[0]) != family} or shifted
        if (identity := (way.key, way.parameters, *shifted)) not in self._fitted:
            parameters = dict(way.parameters, from_logits=held_out.clean.are_logits)
            calibrator = CALIBRATORS[way.key]().set_params(**parameters)
            self._fitted[identity] = calibrator.fit(
                held_out.clean, held_out.labels, shifted=shifted
            )
        return self._fitted[identity]

    def _sets(self, key: str) -> dict[ShiftKey, Outputs]:
        needs = CALIBRATORS[key]().needs
        names = self.corruptions.get(key, needs.corruptions)
        return {
            (name, severity): outputs
            for (name, severity), outputs in self.held_out.shifted.items()
            if name in names and severity in needs.severities
        }
