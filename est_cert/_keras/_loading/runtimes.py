"""Files that run in a runtime of their own: what they have in common, and LiteRT and ONNX."""

import importlib.util
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from est_cert._keras._graph.layers import Shape
from est_cert._keras.device import is_out_of_memory

_SCORE_NAMES = {False: ("probabilities", "logits"), True: ("logits", "probabilities")}
_NAME_PARTS = ("*prob*", "*softmax*", "*logit*", "*score*")


class Runtime(NamedTuple):
    input_shape: Shape  # with the batch axis, which is None if any size will do
    run: Callable[[np.ndarray], dict[str, np.ndarray]]
    byte_scale: tuple[float, int] = (0.0, 0)  # the step and the zero of a quantised uint8 input

    @property
    def image_shape(self) -> Shape:
        """With the channels last, wherever the file has them."""
        shape = self.input_shape[1:]
        return (*shape[1:], shape[0]) if self._channel_axes() == [1] else shape

    def scores(self, images: np.ndarray, from_logits: bool) -> np.ndarray:
        """Where the file leaves its channels open, only running it shows how it takes them."""
        filled = np.resize(images, (self.input_shape[0] or len(images), *images.shape[1:]))
        is_open = images.shape[3:] == (1,) and self.image_shape[-1] is None
        for version in [filled, filled.repeat(3, axis=3)] if is_open else [filled]:
            for axis in self._channel_axes():
                try:
                    with explained(f"The model can't be run on images of shape {images.shape[1:]}"):
                        outputs = self.run(np.moveaxis(version, -1, axis))
                except ValueError as error:
                    failure = error
                else:
                    return _scores_among(outputs, len(filled), from_logits)[: len(images)]
        raise failure

    def _channel_axes(self) -> list[int]:
        match self.input_shape[1:]:
            case (None, _, None):
                return [-1, 1]
            case (1 | 3 | None, _, last) if last not in (1, 3):
                return [1]
        return [-1]


def _scores_among(outputs: dict[str, np.ndarray], n_images: int, from_logits: bool) -> np.ndarray:
    """A label beside them is left out. Among several rows, the name must tell."""
    found = {k: v for k, v in outputs.items() if v.dtype.kind == "f" or v.size > n_images}
    # Whole numbers in rows are the classes of a top k, whose scores are in no fixed order.
    has_only_floats = all(values.dtype.kind == "f" for values in found.values())
    patterns = [*_SCORE_NAMES[from_logits], *(_NAME_PARTS if has_only_floats else ())]
    named = ([v for k, v in found.items() if fnmatch(k.lower(), one)] for one in patterns)
    match next(filter(None, named), list(found.values())):
        case [scores] if sum(side > 1 for side in scores.shape[1:]) <= 1:
            return scores.astype(np.float32).reshape(n_images, -1)
    kinds = ", ".join(f"{k} ({v.dtype}, {v.shape[1:]})" for k, v in outputs.items())
    raise ValueError(
        f"The model must give one row of scores for each image, but gives {kinds}. Export it with "
        "that output alone, or name it 'probabilities' or 'logits'."
    )


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """The errors of runtimes, hubs and converters share no narrower base, and run to pages."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError | MemoryError) or is_out_of_memory(error):
            raise
        raise ValueError(f"{failure}: {cause_of(error)}.") from error


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).split())[:200].rstrip(".")


def only(items: Iterable[Any], what: str) -> Any:
    if len(items := list(items)) != 1:
        raise ValueError(f"it has {len(items)} {what}, and one is needed")
    return items[0]


def cast(images: np.ndarray, dtype: Any) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        images = np.clip(np.rint(images), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(images, dtype)


def start_litert(content: bytes) -> Runtime:
    """The file may be quantised at either end."""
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

    def dequantized(output: dict[str, Any]) -> np.ndarray:
        values, (step, zero) = interpreter.get_tensor(output["index"]), output["quantization"]
        return (values.astype(np.float32) - zero) * np.float32(step) if step else values

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        if images.shape != tuple(interpreter.get_input_details()[0]["shape"]):
            interpreter.resize_tensor_input(given["index"], images.shape)
            interpreter.allocate_tensors()
        images = images / step + zero if step else images
        interpreter.set_tensor(given["index"], cast(images, given["dtype"]))
        interpreter.invoke()
        return {name: dequantized(output) for name, output in outputs.items()}

    shape = tuple(int(n) if n > 0 else None for n in given["shape_signature"])
    return Runtime(shape, run, (step, zero) if given["dtype"] == np.uint8 else (0.0, 0))


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise ImportError("ONNX needs more packages. Install est_cert with its 'onnx' extra.")


def read_onnx(path: Path) -> bytes:
    """The whole model, with any weights that lie in files beside it."""
    require_onnx()
    import onnx

    return onnx.load(path).SerializeToString()


def start_onnx(content: bytes) -> Runtime:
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
