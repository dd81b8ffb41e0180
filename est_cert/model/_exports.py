"""Files for other runtimes. Each is run there, and compared with ``predict``, before it is kept."""

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.arguments import check_choice
from est_cert._base.choices import EXPORT_SUFFIXES
from est_cert._base.files import PathLike, atomic_path, scratch_folder
from est_cert._keras.model_entries import save_and_reopen
from est_cert._keras.runtimes import TITLES, open_runtime, require_onnx

OUTPUT_NAMES = ("probabilities", "confidence")
CLASS_NAMES_FILE = "class_names.json"

Named = dict[str, np.ndarray]
Run = Callable[[np.ndarray], Named]


def check_target(path: PathLike, format: str) -> None:
    check_choice("format", format, EXPORT_SUFFIXES)
    target, suffix = Path(path), EXPORT_SUFFIXES[format]
    if suffix and target.suffix != suffix:
        raise ValueError(f"The name of a {format} file must end in {suffix}; got {target}.")
    if format == "onnx":
        require_onnx()
    if format == "saved_model" and target.exists():
        is_replaceable = target.is_dir() and (
            (target / "saved_model.pb").exists() or not any(target.iterdir())
        )
        if not is_replaceable:
            raise FileExistsError(
                f"{target} exists and is not a SavedModel, so it is not replaced."
            )


def export_model(
    model: keras.Model,
    path: PathLike,
    format: str,
    class_names: list[str] | None,
    check: Callable[[Run], None],
) -> None:
    """``check`` gets the written file as a function, and raises if it is wrong."""
    names = None if class_names is None else json.dumps(class_names, ensure_ascii=False)
    with atomic_path(path, folder=format == "saved_model") as draft:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # the converters print despite verbose
                check(_WRITERS[format](model, draft, names))
        except (OSError, ImportError, MemoryError):
            raise
        except Exception as error:  # the converters' and runtimes' errors share no narrower base
            title = TITLES.get(format, "Keras")
            raise ValueError(f"The model can't be exported to {title}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if lacking := dict.fromkeys(re.findall(r"'tf\.(\w+)' op is neither", str(error))):
        return f"its runtime has no {', '.join(lacking)}."
    return " ".join(str(error).split("failed:")[-1].split())[:300]


def _named(outputs: Any) -> dict[str, Any]:
    return dict(zip(OUTPUT_NAMES, keras.tree.flatten(outputs)))


def _append_names(path: Path, names: str | None) -> None:
    """A .keras file is a zip, and LiteRT's own convention is to put one behind the model."""
    if names is not None:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(CLASS_NAMES_FILE, names)


def _write_keras(model: keras.Model, path: Path, names: str | None) -> Run:
    reopened = save_and_reopen(model, path)
    _append_names(path, names)
    return lambda images: _named(reopened(images))


def _write_endpoints(model: keras.Model, folder: Path, **endpoints: Callable[..., Any]) -> None:
    import tensorflow as tf

    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, function in endpoints.items():
        archive.add_endpoint(name, function, [tf.TensorSpec(model.input.shape, name="images")])
    archive.write_out(str(folder), verbose=False)


def _write_saved_model(model: keras.Model, folder: Path, names: str | None) -> Run:
    import tensorflow as tf

    _write_endpoints(
        model,
        folder,
        serve=lambda images: model(images, training=False),
        serving_default=lambda images: _named(model(images, training=False)),
    )
    if names is not None:
        (extras := folder / "assets.extra").mkdir()
        (extras / CLASS_NAMES_FILE).write_text(names, encoding="utf-8")
    loaded = tf.saved_model.load(str(folder))
    return lambda images: loaded.signatures["serving_default"](images=tf.constant(images))


def _write_litert(model: keras.Model, path: Path, names: str | None) -> Run:
    """Keras's own export allows TensorFlow's ops, which the stock interpreter can't run."""
    import tensorflow as tf

    with scratch_folder(path.parent) as folder:
        _write_endpoints(model, folder, serving_default=lambda x: _named(model(x, training=False)))
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
    _append_names(path, names)
    return open_runtime(path.read_bytes(), "litert").run


def _write_onnx(model: keras.Model, path: Path, names: str | None) -> Run:
    import onnx

    model(keras.ops.zeros((1, *(side or 64 for side in model.input.shape[1:]))))  # Keras needs it
    model.export(str(path), "onnx", verbose=False)
    graph = (whole := onnx.load(path)).graph
    nodes = [part for node in graph.node for part in _without_erfc(node)]
    for output, name in zip(graph.output, OUTPUT_NAMES):
        if output.name != name:
            nodes.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    if names is not None:
        whole.metadata_props.add(key="class_names", value=names)
    path.write_bytes(content := whole.SerializeToString())
    return open_runtime(content, "onnx").run  # the converter only logs an op that it lacks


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


_WRITERS = {
    "keras": _write_keras,
    "saved_model": _write_saved_model,
    "litert": _write_litert,
    "onnx": _write_onnx,
}
