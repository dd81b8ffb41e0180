"""Whether two models compute the same function of their weights."""

import hashlib
from typing import Any

import keras

from est_cert._keras.graph import all_layers, has_graph, own_objects

_LINKS = ("keras_history", "input_layers", "output_layers")  # these refer to layers by name


def architecture_of(model: keras.Model) -> str:
    """A digest of the layers' settings and wiring, less the names that differ from run to run."""
    names: dict[str, int] = {}

    def plain(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            kept = sorted(value.keys() - {"shared_object_id"})
            return [(one, plain(value[one], key if "dtype" in key else one)) for one in kept]
        if isinstance(value, list | tuple):
            return [plain(item, key) for item in value]
        is_name = isinstance(value, str) and key in ("name", *_LINKS)
        return names.setdefault(value, len(names)) if is_name else value

    parts = all_layers(model)
    if is_fully_described(model):
        described: Any = plain(model.get_config())
    else:
        described = [
            (type(part).__name__, plain(part.get_config()) if _is_stock_leaf(part) else None)
            for part in parts
        ]
    weights = [(weight.shape, weight.trainable) for weight in model.weights]
    # Normalization's statistics are constants in a traced graph.
    baked = [
        [weight.numpy().tobytes() for weight in part.weights]
        for part in parts
        if hasattr(part, "finalize_state")
    ]
    return hashlib.sha256(repr((described, weights, baked)).encode()).hexdigest()


def is_fully_described(model: keras.Model) -> bool:
    """Whether equal digests prove equal functions. A user's own code may do what no config says."""
    return has_graph(model) and not own_objects(model)


def _is_stock_leaf(layer: keras.Layer) -> bool:
    return not isinstance(layer, keras.Model) and not own_objects(layer)
