"""From each older format to the next. An upgrade rewrites the manifest, and knows no class."""

from collections.abc import Callable, Iterator
from typing import Any

Node = dict[str, Any]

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
# By key, the fields that version 3 added, with the values that keep an older file's numbers.
_ADDED_IN_3: dict[str, Node] = {
    "conformal_sets": {
        "drawn_": None,
        "labelled_": None,
        "as_in_format_2_": True,
        "group_sizes_": None,
        "class_weights_": None,
    },
    "foreign_detector": {"adapted_": None, "moved_": None},
    "feature_aware.reference": {"logits": None},
    "feature_aware.opinion": {"covered": None},
    "calibrated_model": {"class_shares": None},
    "runtime_model": {"takes_bytes": True},
}


def _from_version_1(manifest: Node) -> None:
    """Version 1 named Python classes, and kept the image temperature outside its calibrator."""
    manifest["content"] = _with_keys(manifest["content"])


def _with_keys(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_keys(item) for item in node]
    if not isinstance(node, dict) or "class" not in node:
        return node  # no tuple or dictionary held an object, but for those unwrapped below
    key, fields = _KEYS_OF_VERSION_1[node["class"]], node["fields"]
    if "fitted" in fields:
        fields = fields["parameters"]["dict"] | fields["fitted"]["dict"]
    state = {name: _with_keys(value) for name, value in fields.items()}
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


def _from_version_2(manifest: Node) -> None:
    """Version 2 kept a lone calibrator's class names and sets beside it, as extras."""
    extras = manifest.get("extras", {"dict": {}})["dict"]
    for key, state in _objects_in(manifest):
        is_fitted = any(name.endswith("_") for name in state)
        for name, value in _ADDED_IN_3.get(key, {}).items():
            if is_fitted or not name.endswith("_"):
                state[name] = value
        if key == "feature_aware.reference":
            del state["class_spread"]
        if key == "conformal_sets" and (batch := state.pop("batch_", None)):
            *ranked, are_true = batch["tuple"]
            state["labelled_" if are_true else "drawn_"] = {"tuple": ranked}
    if extras:
        own = {"class_names_": extras["class_names"], "conformal_sets_": extras["sets"]}
        manifest["content"]["state"] |= own


def _objects_in(node: Any) -> Iterator[tuple[str, Node]]:
    """Each object's key and state, the inner ones first."""
    if isinstance(node, list | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _objects_in(child)
    if isinstance(node, dict) and node.keys() == {"key", "state"}:
        yield node["key"], node["state"]


UPGRADES: dict[int, Callable[[Node], None]] = {1: _from_version_1, 2: _from_version_2}
FORMAT_VERSION = max(UPGRADES) + 1
