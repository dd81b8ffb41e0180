"""Whether two models compute the same function of their weights."""

import hashlib
from typing import Any

import keras

from est_cert._keras._graph.layers import all_layers, has_graph, own_objects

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


def is_same_chain(first: keras.Model, second: keras.Model) -> bool:
    """Whether both run the very same layers, or equal ones without weights, one after another."""
    chain = _chain(first)
    return chain is not None and chain == _chain(second)


def _chain(model: keras.Model) -> list[Any] | None:
    steps, tensor = [], model.outputs[0]
    while tensor is not model.inputs[0]:
        layer, index, output = tensor._keras_history
        call = layer._inbound_nodes[index].arguments
        if len(call.keras_tensors) != 1 or len(call.args) != 1:
            return None
        is_plain = isinstance(layer, keras.Layer) and not layer.weights and _is_stock_leaf(layer)
        what = (type(layer), repr(layer.get_config() | {"name": ""})) if is_plain else id(layer)
        steps.append((what, output, repr(call.kwargs)))
        (tensor,) = call.keras_tensors
    return [*steps, tensor.shape, tensor.dtype]


def _is_stock_leaf(layer: keras.Layer) -> bool:
    return not isinstance(layer, keras.Model) and not own_objects(layer)
