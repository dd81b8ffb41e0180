"""Rebuilding the files of Keras 2, and those .h5 files of Keras 3 that it can't open itself.

They hold arguments that are gone or mean something else now, Sequentials inside Sequentials, or
plain operations such as those of ``preprocess_input``. Nothing in a file is run: an operation must
be in the table here.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

Config = dict[str, Any]

_MODELS = ("Sequential", "Functional", "Model")
_KERAS_2_OPERATIONS = ("TFOpLambda", "SlicingOpLambda")
# Keras 3 names an operation's class, and Keras 2 its TensorFlow function.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    name: function
    for function, names in (
        (ops.add, "Add math.add __operators__.add nn.bias_add"),
        (ops.subtract, "Subtract math.subtract"),
        (ops.multiply, "Multiply math.multiply"),
        (ops.divide, "Divide TrueDivide math.truediv math.divide"),
        (operator.getitem, "GetItem __operators__.getitem"),
        (ops.cast, "Cast cast"),
        (ops.stack, "Stack stack"),
        (ops.concatenate, "Concatenate concat"),
        (ops.mean, "Mean math.reduce_mean"),
        (ops.relu, "Relu nn.relu"),
        (ops.relu6, "Relu6 nn.relu6"),
        (ops.sigmoid, "Sigmoid math.sigmoid"),
        (ops.softmax, "Softmax nn.softmax"),
    )
    for name in names.split()
}
_SECOND_OPERANDS = ("y", "bias", "slice_spec")
_DROPPED = ("module", "function_type", "output_shape_type", "output_shape_module")  # of a Lambda

# Keras 3 opens these without complaint, and computes something else.
CHANGED_MEANINGS = ("hard_sigmoid", "RandomCrop")
# Keras 2's arguments that Keras 3 lacks, and the layers that had them. None bears on inference.
_GONE = {
    "Random": ("rng_type",),
    "SpatialDropout": ("trainable", "noise_shape"),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "Transpose": ("groups",),
} | dict.fromkeys(
    ("DepthwiseConv", "SeparableConv"),
    ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
)


def from_keras_2(entry: Config) -> Config:
    """A JSON hook: each layer in Keras 3's terms, so that it predicts as it did in Keras 2."""
    kind, config = entry.get("class_name"), entry.get("config")
    if not (isinstance(kind, str) and isinstance(config, dict)):
        return entry
    if str(entry.get("module")).startswith(("keras", "tf_keras")):
        entry = entry | {"module": entry["module"].removeprefix("tf_"), "registered_name": None}
    else:  # a .keras file keeps this name apart
        kind = entry.get("registered_name") or kind
    common = {key: config[key] for key in ("name", "dtype", "batch_input_shape") if key in config}
    match kind:
        case "RandomCrop":  # it resized when predicting, where Keras 3 cuts the middle out
            size = {side: config[side] for side in ("height", "width")}
            kind, config = "Resizing", common | size | {"crop_to_aspect_ratio": True}
        case "RandomHeight" | "RandomWidth":
            kind, config = "Identity", common
        case "ThresholdedReLU":
            kind, config = "ReLU", common | {"threshold": config["theta"]}
        case "SyncBatchNormalization":
            kind = "BatchNormalization"
    if hasattr(keras.layers, kind):
        gone = {name for part, names in _GONE.items() if part in kind for name in names}
        gone |= set() if config.get("time_major") else {"time_major"}
        config = {name: value for name, value in config.items() if name not in gone}
    for name, value in config.items():
        is_changed = name.endswith("activation") and value == "hard_sigmoid"
        if is_changed and not keras.saving.get_registered_object(value):
            # Its slope was 1/5, and is now 1/6.
            steps = [keras.layers.Rescaling(1.2), keras.layers.Activation(value)]
            config[name] = keras.saving.serialize_keras_object(keras.layers.Pipeline(steps))
    return entry | {"class_name": kind, "config": config}


def rebuild(entry: Config, custom_objects: Mapping[str, Any]) -> Any:
    """The layer or model that an entry of the file's configuration describes, without weights."""
    kind, config = entry["class_name"], entry["config"]
    if kind not in _MODELS:
        return _layer(kind, config, custom_objects)
    if kind == "Sequential":
        parts = [rebuild(part, custom_objects) for part in config["layers"]]
        first = config["layers"][0]
        shape = first["config"].get("batch_input_shape") or config.get("build_input_shape")
        if shape and first["class_name"] != "InputLayer":
            parts.insert(0, keras.Input(batch_shape=_plain(shape)))
        model = keras.Sequential(parts, name=config["name"])
    else:
        model = _graph(config, custom_objects)
    if config.get("trainable") is False:  # it decides the order of the weights in the file
        model.trainable = False
    return model


def _layer(kind: str, given: Config, custom_objects: Mapping[str, Any]) -> Any:
    config = {name: _plain(value) for name, value in given.items()}
    shape = config.pop("batch_input_shape", None) or config.get("batch_shape")
    if kind == "InputLayer":
        return keras.Input(batch_shape=shape, dtype=config.get("dtype"), name=config["name"])
    if isinstance(policy := config.get("dtype"), dict):
        config["dtype"] = policy["config"]["name"]
    if kind == "BatchNormalization" and isinstance(config["axis"], list):
        (config["axis"],) = config["axis"]
    if kind == "Lambda":
        if (known := _preprocess_input_of(config)) is not None:
            return known
        if config.get("function_type") == "lambda":
            raise ValueError("a lambda is not safe to load")
        config = {name: value for name, value in config.items() if name not in _DROPPED}
    for name, value in config.items():
        if name.endswith("_initializer") and isinstance(value, dict):
            value["config"].pop("dtype", None)
    entry = {"module": "keras.layers", "class_name": kind, "registered_name": kind}
    return keras.saving.deserialize_keras_object(
        entry | {"config": config}, dict(custom_objects), safe_mode=True
    )


def _preprocess_input_of(config: Config) -> keras.Model | None:
    """Keras 2 stores a Lambda's bytecode. If that was a ``preprocess_input``, its module tells."""
    package, _, network = str(config.get("module")).rpartition(".")
    if not (package.endswith(".applications") and "keras" in package):
        return None
    images = keras.Input((None, None, 3))
    scaled = getattr(keras.applications, network).preprocess_input(images)
    return keras.Model(images, ops.cast(scaled, "float32"), name=config["name"])


def _graph(config: Config, custom_objects: Mapping[str, Any]) -> keras.Model:
    results: dict[str, list[list[Any]]] = {}  # for each layer and each call, its outputs
    nested = {entry["name"] for entry in config["layers"] if entry["class_name"] in _MODELS}

    def tensor(name: str, call: int, output: int) -> Any:
        calls = results[name]
        # A nested model may count its own graph as its first call.
        return calls[max(0, call - 1) if name in nested else call][output]

    def resolved(value: Any) -> Any:
        match value:
            case ["_CONSTANT_VALUE", -1, constant, *_]:
                return _plain(constant)
            case [str(name), int(call), int(output), *_] if name in parts:
                return tensor(name, call, output)
            case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
                return tensor(*_plain(history))
            case list() | tuple():
                return type(value)(map(resolved, value))
        return value

    parts, waiting = {}, []
    for entry in config["layers"]:
        name = entry["name"]
        parts[name] = _operation(entry) if _is_operation(entry) else rebuild(entry, custom_objects)
        results[name] = [[parts[name]]] if entry["class_name"] == "InputLayer" else []
        waiting += [
            (name, index, _plain(node)) for index, node in enumerate(entry["inbound_nodes"])
        ]
    # A shared layer's later calls may take what layers further down the list give.
    for _ in range(len(waiting)):
        for name, index, node in waiting:
            if index == len(results[name]):
                arguments, options = _call_of(node)
                try:
                    arguments, values = resolved([arguments, list(options.values())])
                except IndexError:
                    continue
                given = parts[name](*arguments, **dict(zip(options, values)))
                results[name].append(keras.tree.flatten(given))
    inputs, outputs = (
        keras.tree.flatten(resolved(_plain(config[end])))
        for end in ("input_layers", "output_layers")
    )
    return keras.Model(_single(inputs), _single(outputs), name=config["name"])


def _single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _call_of(node: Any) -> tuple[Any, Config]:
    """The positional and keyword arguments of one call, in either Keras's spelling."""
    if isinstance(node, dict):
        return node["args"], node["kwargs"]
    sources = [node] if isinstance(node[0], str) else node
    return [_single(sources)], sources[0][3] if len(sources[0]) > 3 else {}


def _is_operation(entry: Config) -> bool:
    return entry["class_name"] in _KERAS_2_OPERATIONS or (
        entry["class_name"] in _OPERATIONS and "trainable" not in entry["config"]
    )


def _operation(entry: Config) -> Callable[..., Any]:
    is_keras_2 = entry["class_name"] in _KERAS_2_OPERATIONS
    name = entry["config"]["function"] if is_keras_2 else entry["class_name"]
    if name not in _OPERATIONS:
        raise ValueError(f"it uses tf.{name} outside a layer. Export it as a SavedModel instead")

    def call(*arguments: Any, **options: Any) -> Any:
        options = options if is_keras_2 else _plain(entry["config"]) | options
        if options.pop("data_format", None) not in (None, "NHWC"):
            raise ValueError("its channels don't come last")
        options = {k: v for k, v in options.items() if k != "name" and v is not None}
        second = [options.pop(key) for key in _SECOND_OPERANDS if key in options]
        if second and isinstance(second[0], list):
            is_index = _OPERATIONS[name] is operator.getitem
            second[0] = tuple(second[0]) if is_index else np.array(second[0], np.float32)
        return _OPERATIONS[name](*arguments, *second, **options)

    return call


def _plain(value: Any) -> Any:
    """Undo the ways in which the two Kerases spell Python values in JSON."""
    match value:
        case {"class_name": "__tuple__", "items": items} | {
            "class_name": "__tuple__",
            "config": {"value": items},
        }:
            return tuple(map(_plain, items))
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": bounds}:
            return _plain(bounds)
        case {"start": start, "stop": stop, "step": step}:
            return slice(start, stop, step)
        case {"class_name": "__tensor__" | "__numpy__", "config": array}:
            return np.array(array["value"], array["dtype"])
        case dict():
            return {name: _plain(item) for name, item in value.items()}
        case list():
            return [_plain(item) for item in value]
    return value
