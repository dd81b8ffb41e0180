"""LiteRT files, which may be quantised at either end."""

import importlib.util
import warnings

import numpy as np

from est_cert._keras._loading.runtimes import Runtime, cast, only


def start(content: bytes) -> Runtime:
    if importlib.util.find_spec("ai_edge_litert"):
        from ai_edge_litert.interpreter import Interpreter
    else:  # its older copy inside TensorFlow
        from tensorflow.lite.python.interpreter import Interpreter

    with warnings.catch_warnings(action="ignore"):  # that copy says that it is deprecated
        interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    given = only(interpreter.get_input_details(), "inputs")
    step, zero = given["quantization"]
    outputs = {output["name"]: output for output in interpreter.get_output_details()}
    for key in list(interpreter.get_signature_list())[:1]:
        outputs = interpreter.get_signature_runner(key).get_output_details()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        if images.shape != tuple(interpreter.get_input_details()[0]["shape"]):
            interpreter.resize_tensor_input(given["index"], images.shape)
            interpreter.allocate_tensors()
        images = images / step + zero if step else images
        interpreter.set_tensor(given["index"], cast(images, given["dtype"]))
        interpreter.invoke()
        return {
            name: _dequantized(interpreter.get_tensor(output["index"]), *output["quantization"])
            for name, output in outputs.items()
        }

    shape = tuple(int(n) if n > 0 else None for n in given["shape_signature"])
    return Runtime(shape, run, (step, zero) if given["dtype"] == np.uint8 else (0.0, 0))


def _dequantized(values: np.ndarray, step: float, zero: int) -> np.ndarray:
    return (values.astype(np.float32) - zero) * np.float32(step) if step else values
