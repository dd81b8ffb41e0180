"""The calibrated model as stock Keras, and as files for other runtimes."""

import contextlib
import importlib.util
import io
from pathlib import Path

import keras
from keras import KerasTensor, layers, ops

from est_cert._base.arguments import check_choice
from est_cert._base.choices import EXPORT_SUFFIXES
from est_cert._base.files import PathLike, atomic_path
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.pixel_statistics import statistics_with
from est_cert._base.pixels import BYTE_RANGE, ValueRange
from est_cert._keras.graph import all_layers
from est_cert._keras.inference import call_for_inference
from est_cert._keras.model_files import require_safe_to_load
from est_cert._keras.scorer import Scorer
from est_cert._keras.seeding import seeded
from est_cert.calibration import Calibrator
from est_cert.methods import DeepEnsemble

_SMALLEST_NORMAL = 1.2e-38  # runtimes flush smaller float32 values to 0


def deployable_model(
    scorer: Scorer,
    calibrator: Calibrator,
    fitted_shape: tuple[int, ...],
    value_range: ValueRange | None,
    with_confidence: bool,
) -> keras.Model:
    scorer.refresh()
    own_shape = scorer.image_shape if scorer.preprocess is None else None
    reads_pixels = calibrator.needs.pixel_statistics
    if own_shape and reads_pixels:  # pixel statistics hold only at the size of the fit
        own_shape = tuple(own or fitted for own, fitted in zip(own_shape, (*fitted_shape, 1)))
    with seeded(0):
        images = keras.Input(own_shape or fitted_shape, name="images")
        x = images
        if scorer.preprocess is not None:
            x = _run(scorer.preprocess, x, "preprocess")
        scores = _network_scores(scorer, x)
        is_sigmoid = scores.shape[-1] == 1
        if is_sigmoid:
            negative = 0 * scores if scorer.gives_logits else 1 - scores
            scores = ops.concatenate([negative, scores], axis=-1)
        logits = scores if scorer.gives_logits else ops.log(ops.maximum(scores, _SMALLEST_NORMAL))
        statistics = (
            statistics_with(ops, images, value_range or BYTE_RANGE) if reads_pixels else None
        )
        proba, confidence = calibrator.to_graph(GraphOutputs(keras, logits, statistics))
        proba = layers.Identity(name="probabilities", dtype="float32")(
            proba[:, 1:] if is_sigmoid else proba
        )
        confidence = layers.Identity(name="confidence", dtype="float32")(confidence[:, 0])
        outputs = [proba, confidence] if with_confidence else proba
        model = keras.Model(images, outputs, name="calibrated")
    for layer in all_layers(model):
        if type(layer).__module__.startswith("est_cert."):
            raise ValueError(
                f"The model can't be exported: {type(layer).__name__} is not a stock Keras layer."
            )
    return model


def _network_scores(scorer: Scorer, x: KerasTensor) -> KerasTensor:
    if scorer.network is not None:
        return _as_rows(_run(scorer.network, x, "network"))
    if not isinstance(ensemble := scorer.model, DeepEnsemble):
        raise ValueError(
            f"{type(scorer.model).__name__} can't be exported: it draws its samples while it "
            "predicts, which stock layers can't repeat. Use est_cert.load, or a DeepEnsemble."
        )
    members = [_as_rows(_run(m, x, f"member_{i}")) for i, m in enumerate(ensemble.models)]
    if ensemble.from_logits:
        members = [ops.sigmoid(m) if m.shape[-1] == 1 else ops.softmax(m) for m in members]
    return sum(members[1:], members[0]) / len(members)


def _run(layer: keras.Layer, x: KerasTensor, name: str) -> KerasTensor:
    """Call a layer inside a model of the given name: its own may clash with another's.

    Inference mode is fixed in the graph, or a SavedModel would keep augmentation on.
    """
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    return keras.Model(inputs, call_for_inference(layer, inputs), name=name)(x, training=False)


def _as_rows(scores: KerasTensor) -> KerasTensor:
    scores = scores if scores.dtype == "float32" else ops.cast(scores, "float32")
    return ops.expand_dims(scores, -1) if len(scores.shape) == 1 else scores


def export_model(model: keras.Model, path: PathLike, format: str) -> None:
    check_choice("format", format, EXPORT_SUFFIXES)
    target, suffix = Path(path), EXPORT_SUFFIXES[format]
    if suffix and target.suffix != suffix:
        raise ValueError(f"The name of a {format} file must end in {suffix}; got {target}.")
    if format == "onnx" and not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise ImportError(
            "ONNX export needs more packages. Install est_cert with its 'onnx' extra."
        )
    is_folder = format == "saved_model"
    if is_folder and target.exists():
        is_replaceable = target.is_dir() and (
            (target / "saved_model.pb").exists() or not any(target.iterdir())
        )
        if not is_replaceable:
            raise FileExistsError(
                f"{target} exists and is not a SavedModel, so it is not replaced."
            )
    with atomic_path(target, folder=is_folder) as draft:
        if format == "keras":
            require_safe_to_load(model)
            model.save(draft)
            return
        model(ops.zeros((1, *(side or 64 for side in model.input.shape[1:]))))  # ONNX needs a call
        with contextlib.redirect_stdout(io.StringIO()):  # the converters print despite verbose
            model.export(str(draft), "tf_saved_model" if is_folder else format, verbose=False)
        if format == "onnx":
            _require_runnable(draft)


def _require_runnable(path: Path) -> None:
    """The converter only logs an op that it can't translate, and writes a broken file."""
    import onnxruntime

    try:
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base
        cause = str(error).split("failed:")[-1].strip()
        raise ValueError(f"The model can't be exported to ONNX: {cause}") from error
