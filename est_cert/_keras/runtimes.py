"""Running SavedModel, ONNX and LiteRT files, each in its own runtime."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from est_cert._keras.graph import Shape

TITLES = {"saved_model": "SavedModel", "onnx": "ONNX", "litert": "LiteRT"}

_HARMLESS_STATE = {"Assert", "StatefulPartitionedCall", "If", "While"}
_REACHING_OUTSIDE = ("File", "PyFunc", "ImmutableConst", "Debug", "Dataset")


class Runtime(NamedTuple):
    input_shape: Shape  # with the batch axis, which is None if any size will do
    run: Callable[[np.ndarray], dict[str, np.ndarray]]


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise ImportError("ONNX needs more packages. Install est_cert with its 'onnx' extra.")


def content_of(path: Path, format: str) -> bytes:
    """The whole model, with any weights that lie in files beside it."""
    if format == "litert":
        return path.read_bytes()
    if format == "onnx":
        require_onnx()
        import onnx

        return onnx.load(path).SerializeToString()
    return _frozen_graph(path)


def open_runtime(content: bytes, format: str) -> Runtime:
    return {"saved_model": _open_graph, "onnx": _open_onnx, "litert": _open_litert}[format](content)


def _only(items: Any, what: str) -> Any:
    if len(items := list(items)) != 1:
        raise ValueError(f"it has {len(items)} {what}, and one is needed")
    return items[0]


def _cast(images: np.ndarray, dtype: Any) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        images = np.clip(np.rint(images), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(images, dtype)


def _open_onnx(content: bytes) -> Runtime:
    require_onnx()
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    given = _only(session.get_inputs(), "inputs")
    kind = given.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype("float32" if kind == "float" else kind)
    names = [output.name for output in session.get_outputs()]
    return Runtime(
        tuple(side if isinstance(side, int) and side > 0 else None for side in given.shape),
        lambda images: dict(zip(names, session.run(names, {given.name: _cast(images, dtype)}))),
    )


def _open_litert(content: bytes) -> Runtime:
    if importlib.util.find_spec("ai_edge_litert"):
        from ai_edge_litert.interpreter import Interpreter
    else:  # its older copy inside TensorFlow
        from tensorflow.lite.python.interpreter import Interpreter

    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    given = _only(interpreter.get_input_details(), "inputs")
    outputs = {output["name"]: output for output in interpreter.get_output_details()}
    for key in list(interpreter.get_signature_list())[:1]:
        outputs = interpreter.get_signature_runner(key).get_output_details()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        step, zero = given["quantization"]
        if step and given["dtype"] != np.uint8:  # bytes are taken as the pixels themselves
            images = images / step + zero
        if images.shape != tuple(interpreter.get_input_details()[0]["shape"]):
            interpreter.resize_tensor_input(given["index"], images.shape)
            interpreter.allocate_tensors()
        interpreter.set_tensor(given["index"], _cast(images, given["dtype"]))
        interpreter.invoke()
        return {
            name: _dequantized(interpreter.get_tensor(output["index"]), *output["quantization"])
            for name, output in outputs.items()
        }

    return Runtime(tuple(int(n) if n > 0 else None for n in given["shape_signature"]), run)


def _dequantized(values: np.ndarray, step: float, zero: int) -> np.ndarray:
    if not step:
        return values
    real = (values.astype(np.float32) - zero) * np.float32(step)
    if real.ndim == 2 and real.shape[1] > 1 and step <= 1 / 255 and real.min() >= 0:
        sums = real.sum(axis=1, keepdims=True)
        if np.abs(sums - 1).max() <= min(0.5, real.shape[1] * step):  # a softmax, but for rounding
            return real / sums
    return real


def _frozen_graph(folder: Path) -> bytes:
    """The serving signature as one graph, with its variables turned into constants."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    loaded = tf.saved_model.load(str(folder))
    signatures = loaded.signatures
    serve = signatures.get("serving_default") or _only(signatures.values(), "signatures")
    frozen = convert_variables_to_constants_v2(serve)
    stored = tf.compat.v1.MetaGraphDef(graph_def=frozen.graph.as_graph_def())
    ends = stored.signature_def["serve"]
    ends.inputs["images"].name = _only(frozen.inputs, "inputs").name
    for name, tensor in zip(sorted(serve.structured_outputs), frozen.outputs):
        ends.outputs[name].name = tensor.name
    return stored.SerializeToString()


def _open_graph(content: bytes) -> Runtime:
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    stored = tf.compat.v1.MetaGraphDef.FromString(content)
    graph, ends = stored.graph_def, stored.signature_def["serve"]
    inner = (node for function in graph.library.function for node in function.node_def)
    # A graph is a program, and a saved file must stay safe to open.
    for op in {node.op for node in (*graph.node, *inner)} - _HARMLESS_STATE:
        has_state = getattr(op_def_registry.get(op), "is_stateful", False)
        if has_state or any(word in op for word in _REACHING_OUTSIDE):
            raise ValueError(
                f"its graph has the op {op}, which is random or does more than compute"
            )
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    given = imported.graph.get_tensor_by_name(ends.inputs["images"].name)
    serve = imported.prune(given, {name: end.name for name, end in ends.outputs.items()})

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        outputs = serve(tf.constant(_cast(images, given.dtype.as_numpy_dtype)))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    if not (given.dtype.is_floating or given.dtype.is_integer):
        raise ValueError(f"its input is of type {given.dtype.name}, and not pixels")
    return Runtime(tuple(given.shape), run)
