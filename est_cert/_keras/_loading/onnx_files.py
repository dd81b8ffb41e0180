"""ONNX files, run by ONNX Runtime."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._keras._loading.runtimes import Runtime, cast, only


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise ImportError("ONNX needs more packages. Install est_cert with its 'onnx' extra.")


def read(path: Path) -> bytes:
    """The whole model, with any weights that lie in files beside it."""
    require_onnx()
    import onnx

    return onnx.load(path).SerializeToString()


def start(content: bytes) -> Runtime:
    require_onnx()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it would print each error that it also raises
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    given = only(session.get_inputs(), "inputs")
    kind = given.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype("float32" if kind == "float" else kind)
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        outputs = session.run(names, {given.name: cast(images, dtype)})
        return dict(zip(names, map(_as_array, outputs)))

    return Runtime(tuple(n if isinstance(n, int) and n > 0 else None for n in given.shape), run)


def _as_array(output: Any) -> np.ndarray:
    """A ZipMap gives each image a dictionary from class to score."""
    if isinstance(output, list) and isinstance(output[0], dict):
        return np.array([[row[label] for label in sorted(row)] for row in output], np.float32)
    return np.asarray(output)
