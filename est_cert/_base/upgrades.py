"""From each older format to the next. An upgrade rewrites the manifest, and knows no class."""

from collections.abc import Callable
from typing import Any

_KEYS_OF_VERSION_1 = {
    "CalibratedModel": "calibrated_model",
    "DeepEnsemble": "deep_ensemble",
    "MCDropout": "mc_dropout",
    "SWAGModel": "swag_model",
    "SWAGPosterior": "swag_posterior",
    "VariationalModel": "variational_model",
    "TemperatureScaling": "temperature",
    "HistogramBinning": "histogram",
    "IsotonicCalibration": "isotonic",
    "SurrogateCalibration": "surrogate",
    "DoubtHistogram": "doubt_histogram",
    "ShiftAwareCalibration": "shift_aware",
    "CleanReference": "shift_aware.reference",
    "ExpectedBatch": "shift_aware.expected_batch",
    "Experts": "shift_aware.experts",
    "RegimeGate": "shift_aware.gate",
    "Adaptation": "shift_aware.adaptation",
    "ImageTemperature": "shift_aware.image_temperature",
}


def _from_version_1(node: Any) -> Any:
    """Version 1 named Python classes, and kept the image temperature outside its calibrator."""
    if isinstance(node, list):
        return [_from_version_1(item) for item in node]
    if not isinstance(node, dict) or "class" not in node:
        return node  # no tuple or dictionary held an object, but for those unwrapped below
    key, fields = _KEYS_OF_VERSION_1[node["class"]], node["fields"]
    if "fitted" in fields:
        fields = fields["parameters"]["dict"] | fields["fitted"]["dict"]
    state = {name: _from_version_1(value) for name, value in fields.items()}
    if key == "calibrated_model":
        state["resize"] = "antialiased"  # the only way there was
        state |= {"conformal_sets": None, "foreign_detector": None}
        if softening := state.pop("image_temperature"):
            del softening["state"]["value_range"]  # always the model's own
            state["calibrator"]["state"]["image_temperature_"] = softening
    if "n_classes_" in state:
        state["misfit_"] = 0.0  # it wasn't measured
    if key == "shift_aware" and "n_classes_" in state:
        state["image_temperature_"] = None
    return {"key": key, "state": state}


UPGRADES: dict[int, Callable[[Any], Any]] = {1: _from_version_1}
FORMAT_VERSION = max(UPGRADES) + 1
