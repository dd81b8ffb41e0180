"""Files for other runtimes. Each is run there, and compared with ``predict``, before it is kept."""

import contextlib
import io
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from est_cert._base.blocks import row_blocks
from est_cert._base.files import PathLike, atomic_path, scratch_folder, to_json
from est_cert._base.model_files import check_export_path
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import BYTE_RANGE, ValueRange
from est_cert._keras._graph.layers import Shape, own_objects
from est_cert._keras._loading import runtimes
from est_cert._keras._loading.formats import FORMATS
from est_cert._keras._loading.keras_files import save_and_reopen
from est_cert._keras._running.inference import conform
from est_cert._keras.device import device_name
from est_cert.data import open_images
from est_cert.model._export._deployment import has_low_precision, needs_fixed_size, portable
from est_cert.model._export._preparation import preprocessing_of, with_resizing_first
from est_cert.model._passes import observe_files

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel

_OF_A_FLAG = ("positive", "aim", "target", "level", "prevalence")
_N_IMAGES, _N_VALUES = (48, 256), 2**22  # small images are cheap, so there are more of them
_BATCH_SIZE, _N_ALONE = 16, 3
# The largest gap, and the share of images that rounding may move to a calibrator's next bin.
_FINE, _COARSE = (2e-3, 0.025), (0.1, 0.1)

Converter = Callable[[keras.Model, Shape, Path], None]
Metadata = dict[str, str]  # JSON, by its name
Named = dict[str, np.ndarray]
Run = Callable[[np.ndarray], Named]


def export_model(
    calibrated: "CalibratedModel",
    path: PathLike,
    format: str,
    with_confidence: bool,
    with_resizing: bool = False,
) -> None:
    check_export_path(Path(path), format)
    if format == "onnx":
        runtimes.require_onnx()

    model = calibrated.to_keras(with_confidence=with_confidence)
    model = with_resizing_first(calibrated, model) if with_resizing else model
    images, outputs = _trial(calibrated, with_resizing)
    confidence = [calibrated.predict_confidence(outputs)] if with_confidence else []
    flag = [calibrated.predict_flag(outputs)] if "flag" in model.output_names else []
    expected = named(model, [calibrated.predict(outputs), *confidence, *flag])
    images = conform(images, model.input.shape[1:])
    shape = model.input.shape[1:] if with_resizing else images.shape[1:]
    point = calibrated.calibrator_.operating_point_
    facts = {
        "class_names": calibrated.class_names,
        "flag": point and {name: getattr(point, name) for name in _OF_A_FLAG},
        "preprocessing": preprocessing_of(calibrated, model, with_resizing),
    }
    metadata = {name: to_json(value) for name, value in facts.items() if value}
    title, write = FORMATS[format].title, _WRITERS[format]
    with atomic_path(path, folder=format == "saved_model") as draft:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # the converters print despite verbose
                run = write(model, shape, draft, metadata)
            check_export(run, images, expected, model, calibrated.multi_label)
        except (OSError, ImportError, MemoryError):
            raise
        except Exception as error:  # the converters' and runtimes' errors share no narrower base
            cause = " ".join(str(error).split("failed:")[-1].split())[:300]
            raise ValueError(f"The model can't be exported to {title}: {cause}") from error


def _trial(calibrated: "CalibratedModel", with_resizing: bool) -> tuple[np.ndarray, Outputs]:
    """Images for the export to answer, and what the calibrated model makes of them."""
    if not with_resizing:
        images = trial_images(calibrated.image_shape_, calibrated.pixel_range_)
        return images, calibrated.observe(images)
    height, width, channels = (*calibrated.image_shape_, 1)[:3]
    # At most other sizes Pillow's rounding has ties, which float32 settles in its own way.
    images = trial_images((2 * height, width, channels), BYTE_RANGE).round()
    files = open_images((images.astype(np.uint8), ()), labelled=False)
    return images, observe_files(calibrated, files)


def _append(path: Path, metadata: Metadata) -> None:
    """A .keras file is a zip, and LiteRT's own convention is to put one behind the model."""
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in metadata.items():
            archive.writestr(f"{name}.json", text)


def _write_keras(model: keras.Model, fitted: Shape, path: Path, metadata: Metadata) -> Run:
    reopened = save_and_reopen(model, path)
    _append(path, metadata)
    return lambda images: named(model, reopened(images))


def _write_saved_model(model: keras.Model, fitted: Shape, folder: Path, metadata: Metadata) -> Run:
    import tensorflow as tf

    shape = model.input.shape[1:]
    write_endpoints(model, shape, folder, serve=lambda images: model(images, training=False))
    (extras := folder / "assets.extra").mkdir()
    for name, text in metadata.items():
        (extras / f"{name}.json").write_text(text, encoding="utf-8")
    loaded = tf.saved_model.load(str(folder))
    return lambda images: loaded.signatures["serving_default"](images=tf.constant(images))


def _write_litert(model: keras.Model, fitted: Shape, path: Path, metadata: Metadata) -> Run:
    convert(to_litert, model, fitted, path)
    _append(path, metadata)
    return runtimes.start_litert(path.read_bytes()).run


def _write_onnx(model: keras.Model, fitted: Shape, path: Path, metadata: Metadata) -> Run:
    import onnx

    convert(to_onnx, model, fitted, path)
    onnx.helper.set_model_props(whole := onnx.load(path), metadata)
    onnx.save(whole, path)
    return runtimes.start_onnx(path.read_bytes()).run  # the converter only logs an op that it lacks


# Each takes the model, the images' shape in case it can't be left open, the path and the metadata.
_WRITERS = {
    "keras": _write_keras,
    "saved_model": _write_saved_model,
    "litert": _write_litert,
    "onnx": _write_onnx,
}


def named(model: keras.Model, outputs: Any) -> dict[str, Any]:
    return dict(zip(model.output_names, keras.tree.flatten(outputs)))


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

    endpoints["serving_default"] = lambda images: named(model, model(images, training=False))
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
    for output, name in zip(graph.output, model.output_names):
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


def trial_images(shape: tuple[int, ...], pixel_range: ValueRange) -> np.ndarray:
    """A saved model holds none. From dark to bright, each with its own tint and noisiness."""
    rng, n_images = np.random.default_rng(0), np.clip(_N_VALUES // math.prod(shape), *_N_IMAGES)
    each = (n_images, *[1] * len(shape))
    brightness = rng.permutation(np.linspace(0, 1, n_images)).reshape(each)
    tint = rng.normal(0, 0.15, (*each[:-1], shape[-1]))
    noise = rng.random(each) ** 2 * rng.uniform(-1, 1, (n_images, *shape))
    return np.interp(brightness + tint + noise, (0, 1), pixel_range).astype(np.float32)


def check_export(
    run: Run, images: np.ndarray, expected: Named, model: keras.Model, multi_label: bool
) -> None:
    """``model`` has the layers that gave ``expected``, whose precision sets the tolerance."""
    tolerance, odd_share = _COARSE if device_name() != "cpu" or has_low_precision(model) else _FINE
    for size, n_images in ((_BATCH_SIZE, len(images)), (1, _N_ALONE)):
        batches = [run(images[rows]) for rows in row_blocks(n_images, 1, size)]
        found = {name: np.concatenate([batch[name] for batch in batches]) for name in expected}
        for name, values in found.items():
            wanted = expected[name][:n_images]
            if values.shape != wanted.shape:
                raise ValueError(f"its {name} have shape {values.shape}, and not {wanted.shape}.")
            gaps = np.abs(values - wanted).reshape(n_images, -1).max(axis=1)
            n_off = np.sum(gaps > tolerance)
            if n_off > math.ceil(odd_share * n_images) or not np.isfinite(gaps).all():
                raise ValueError(
                    f"in batches of {size}, its output {name!r} is up to {gaps.max():.2g} away "
                    f"from predict's, on {n_off} of {n_images} trial images."
                )
        proba = found["probabilities"], expected["probabilities"][:n_images]
        if n_changed := np.sum(_changes_class(*proba, multi_label, tolerance)):
            raise ValueError(
                f"in batches of {size}, it gives another class than predict for {n_changed} of "
                f"{n_images} trial images."
            )


def _changes_class(
    found: np.ndarray, wanted: np.ndarray, multi_label: bool, tolerance: float
) -> np.ndarray:
    """Whether both are clear about their class, and disagree."""
    if multi_label or found.shape[1] == 1:
        is_clear = np.minimum(np.abs(found - 0.5), np.abs(wanted - 0.5)) > tolerance
        return (is_clear & ((found > 0.5) != (wanted > 0.5))).any(axis=1)
    rows = np.arange(len(found))
    leads = [
        one.max(axis=1) - one[rows, other.argmax(axis=1)]
        for one, other in ((found, wanted), (wanted, found))
    ]
    return np.minimum(*leads) > 2 * tolerance
