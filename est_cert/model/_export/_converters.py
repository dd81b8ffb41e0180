"""From Keras to LiteRT and ONNX. Both converters read TensorFlow's graphs."""

import contextlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from joblib.externals.loky import ProcessPoolExecutor

from est_cert._base.files import scratch_folder
from est_cert._keras._graph.layers import Shape, own_objects
from est_cert.model._export._portable import portable

OUTPUT_NAMES = ("probabilities", "confidence")

Converter = Callable[[keras.Model, Shape, Path], None]


def named(outputs: Any) -> dict[str, Any]:
    return dict(zip(OUTPUT_NAMES, keras.tree.flatten(outputs)))


def convert(converter: Converter, model: keras.Model, shape: Shape, path: Path) -> None:
    """On JAX, a process with the TensorFlow backend does it, so that the file is the same."""
    if keras.backend.backend() == "tensorflow":
        return converter(portable(model), shape, path)
    settings = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}
    with scratch_folder(path.parent) as folder, ProcessPoolExecutor(1, env=settings) as process:
        model.save(source := folder / "model.keras")
        process.submit(_convert_file, converter, source, own_objects(model), shape, path).result()


def _convert_file(
    converter: Converter, source: Path, objects: dict[str, Any], shape: Shape, path: Path
) -> None:
    # Safe mode guards against strangers' files. This is the caller's own model.
    model = keras.saving.load_model(source, objects, compile=False, safe_mode=False)
    with contextlib.redirect_stdout(io.StringIO()):
        converter(portable(model), shape, path)


def write_endpoints(
    model: keras.Model, shape: Shape, folder: Path, **endpoints: Callable[..., Any]
) -> None:
    import tensorflow as tf

    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, function in endpoints.items():
        archive.add_endpoint(name, function, [tf.TensorSpec((None, *shape), name="images")])
    archive.write_out(str(folder), verbose=False)


def to_litert(model: keras.Model, shape: Shape, path: Path) -> None:
    """Keras's own export allows TensorFlow's ops, which the stock interpreter can't run."""
    import tensorflow as tf
    from tensorflow.lite.python.convert_phase import ConverterError

    with scratch_folder(path.parent) as folder:
        write_endpoints(
            model, shape, folder, serving_default=lambda x: named(model(x, training=False))
        )
        try:
            path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
        except ConverterError as error:
            lacking = dict.fromkeys(re.findall(r"'tf\.(\w+)' op is neither", str(error)))
            cause = str(error).split("\n")[0].rpartition("): ")[2]  # after the op's long address
            cause = f"its runtime has no {', '.join(lacking)}." if lacking else cause
            raise ValueError(cause) from error


def to_onnx(model: keras.Model, shape: Shape, path: Path) -> None:
    import onnx
    import tensorflow as tf

    signature = [tf.TensorSpec((None, *shape), name="images")]
    model.export(str(path), "onnx", input_signature=signature, verbose=False)
    graph = (whole := onnx.load(path)).graph
    nodes = [part for node in graph.node for part in _without_erfc(node)]
    for output, name in zip(graph.output, OUTPUT_NAMES):
        if output.name != name:
            nodes.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    onnx.save(whole, path)


def _without_erfc(node: Any) -> list[Any]:
    """TensorFlow spells GELU with erfc, which ONNX lacks. It is 1 - erf."""
    from onnx.helper import make_node

    if node.op_type != "Erfc":
        return [node]
    one, erf = (f"{node.output[0]}/{part}" for part in ("one", "erf"))
    return [
        make_node("Constant", [], [one], value_float=1.0),
        make_node("Erf", node.input, [erf]),
        make_node("Sub", [one, erf], node.output),
    ]
