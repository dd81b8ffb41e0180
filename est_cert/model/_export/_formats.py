"""Files for other runtimes. Each is run there, and compared with ``predict``, before it is kept."""

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
from joblib.externals.loky import ProcessPoolExecutor

from est_cert._base.arguments import check_choice
from est_cert._base.choices import EXPORT_SUFFIXES
from est_cert._base.files import PathLike, atomic_path, scratch_folder
from est_cert._keras._graph.layers import Shape, own_objects
from est_cert._keras._loading import litert_files, onnx_files
from est_cert._keras._loading.formats import FORMATS
from est_cert._keras._loading.model_entries import save_and_reopen
from est_cert._keras._loading.saved_models import GRAPH_FILE
from est_cert._keras._running.inference import conform
from est_cert.model._export._checks import Run, check_export, trial_images
from est_cert.model._export._portable import needs_fixed_size, portable

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel

_OUTPUT_NAMES = ("probabilities", "confidence")
_CLASS_NAMES_FILE = "class_names.json"

Converter = Callable[[keras.Model, Shape, Path], None]


def export_model(
    calibrated: "CalibratedModel", path: PathLike, format: str, with_confidence: bool
) -> None:
    _check_target(Path(path), format)
    model = calibrated.to_keras(with_confidence=with_confidence)
    images = trial_images(calibrated.image_shape_, calibrated.pixel_range_)
    outputs = calibrated.observe(images)
    confidence = [calibrated.predict_confidence(outputs)] if with_confidence else []
    expected = named([calibrated.predict(outputs), *confidence])
    images = conform(images, model.input.shape[1:])
    names = calibrated.class_names and json.dumps(calibrated.class_names, ensure_ascii=False)
    title, write = FORMATS[format].title, _WRITERS[format]
    with atomic_path(path, folder=format == "saved_model") as draft:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # the converters print despite verbose
                run = write(model, images.shape[1:], draft, names or None)
            check_export(run, images, expected, model, calibrated.multi_label)
        except (OSError, ImportError, MemoryError):
            raise
        except Exception as error:  # the converters' and runtimes' errors share no narrower base
            cause = " ".join(str(error).split("failed:")[-1].split())[:300]
            raise ValueError(f"The model can't be exported to {title}: {cause}") from error


def _check_target(target: Path, format: str) -> None:
    check_choice("format", format, EXPORT_SUFFIXES)
    if (suffix := EXPORT_SUFFIXES[format]) and target.suffix != suffix:
        raise ValueError(f"The name of a {format} file must end in {suffix}; got {target}.")
    if format == "onnx":
        onnx_files.require_onnx()
    is_taken = target.is_file() or any(target.glob("*"))
    if format == "saved_model" and is_taken and not (target / GRAPH_FILE).exists():
        raise FileExistsError(f"{target} exists and is not a SavedModel, so it is not replaced.")


def _append_names(path: Path, names: str | None) -> None:
    """A .keras file is a zip, and LiteRT's own convention is to put one behind the model."""
    if names is not None:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(_CLASS_NAMES_FILE, names)


def _write_keras(model: keras.Model, fitted: Shape, path: Path, names: str | None) -> Run:
    reopened = save_and_reopen(model, path)
    _append_names(path, names)
    return lambda images: named(reopened(images))


def _write_saved_model(model: keras.Model, fitted: Shape, folder: Path, names: str | None) -> Run:
    import tensorflow as tf

    write_endpoints(model, model.input.shape[1:], folder, serve=lambda x: model(x, training=False))
    if names is not None:
        (extras := folder / "assets.extra").mkdir()
        (extras / _CLASS_NAMES_FILE).write_text(names, encoding="utf-8")
    loaded = tf.saved_model.load(str(folder))
    return lambda images: loaded.signatures["serving_default"](images=tf.constant(images))


def _write_litert(model: keras.Model, fitted: Shape, path: Path, names: str | None) -> Run:
    convert(to_litert, model, fitted, path)
    _append_names(path, names)
    return litert_files.start(path.read_bytes()).run


def _write_onnx(model: keras.Model, fitted: Shape, path: Path, names: str | None) -> Run:
    import onnx

    convert(to_onnx, model, fitted, path)
    if names is not None:
        (whole := onnx.load(path)).metadata_props.add(key="class_names", value=names)
        onnx.save(whole, path)
    return onnx_files.start(path.read_bytes()).run  # the converter only logs an op that it lacks


# Each takes the model, the shape of the fit's images, the path, and the class names as JSON.
_WRITERS = {
    "keras": _write_keras,
    "saved_model": _write_saved_model,
    "litert": _write_litert,
    "onnx": _write_onnx,
}


def named(outputs: Any) -> dict[str, Any]:
    return dict(zip(_OUTPUT_NAMES, keras.tree.flatten(outputs)))


def convert(converter: Converter, model: keras.Model, fitted: Shape, path: Path) -> None:
    """On JAX, a process with the TensorFlow backend does it, so that the file is the same."""
    shape = fitted if needs_fixed_size(model) else model.input.shape[1:]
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
    """Beside these, the default signature gives the outputs by name."""
    import tensorflow as tf

    endpoints["serving_default"] = lambda x: named(model(x, training=False))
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
        write_endpoints(model, shape, folder)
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
    for output, name in zip(graph.output, _OUTPUT_NAMES):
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
