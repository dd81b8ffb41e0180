"""Looking inside a Keras model. The uses of Keras's private attributes all live here.

A KerasHub task applies its preprocessor in ``predict``, outside its graph. This moves it in.
"""

import hashlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from est_cert._base.blocks import row_blocks
from est_cert._keras.seeding import seeded

Shape = tuple[int | None, ...]

_LIBRARIES = ("keras.", "keras_hub.", "tensorflow.", "est_cert.")


def check_model(model: object, name: str = "model") -> keras.Model:
    """The model to run: itself, unless it is a fast twin or keeps its preprocessor apart."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"{name} must be a Keras 3 model; got {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"{name} is not built yet. Train it, load it, or call it on a batch.")
    if has_graph(model):
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise ValueError(
                f"{name} must have one input and one output; it has {len(model.inputs)} and "
                f"{len(model.outputs)}. Make a keras.Model from the image to the class scores."
            )
        if len(shape := model.outputs[0].shape) > 2:
            raise ValueError(
                f"{name} must give one row of scores for each image; it gives {shape}."
            )
        if has_preprocessor(model):
            return with_xla_of(model, with_preprocessor(model))
    return model.original_of_twin() if hasattr(model, "original_of_twin") else model


def has_graph(layer: object) -> bool:
    """Whether this is a Sequential or functional model, whose graph says all that it does."""
    return (
        isinstance(layer, keras.Model)
        and hasattr(layer, "outputs")
        and type(layer).call.__module__.startswith("keras.")
    )


def has_simple_graph(layer: Any) -> bool:
    return has_graph(layer) and len(layer.inputs) == len(layer.outputs) == 1


def image_shape_of(model: keras.Model) -> Shape | None:
    return tuple(model.inputs[0].shape[1:]) if has_graph(model) else None


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and every layer inside it, however deep, in the order in which they run."""
    inner = layer.layers if has_graph(layer) else layer._flatten_layers(False, recursive=False)
    found = [layer, *(deep for child in inner for deep in all_layers(child))]
    return list({id(item): item for item in found}.values())


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    inner = {id(weight) for part in all_layers(layer)[1:] for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def producer_of(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The operation that made a tensor, and that call's input tensors."""
    operation, node_index, _ = tensor._keras_history
    return operation, operation._inbound_nodes[node_index].input_tensors


def final_chain(model: keras.Model) -> Iterator[Any]:
    """The operations that everything passes through last, from the output backwards."""
    if not has_graph(model):
        return
    tensor = model.outputs[0]
    while len((step := producer_of(tensor))[1]) == 1:
        operation, (tensor,) = step
        if not has_graph(operation):
            yield operation
            continue
        inner = list(final_chain(operation))
        yield from inner
        if len(inner) != sum(not isinstance(op, keras.layers.InputLayer) for op in _ops(operation)):
            return  # it branches inside


def _ops(model: keras.Model) -> Iterator[Any]:
    for operation in getattr(model, "operations", None) or model.layers:
        yield from _ops(operation) if has_graph(operation) else [operation]


def copy_of(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """A built copy with the same weights, which shares nothing with the original."""
    twin = type(layer).from_config(layer.get_config() | changes)
    if build_config := layer.get_build_config():
        twin.build_from_config(build_config)
    copy_weights(layer, twin)
    return twin


def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    """By name, since LoRA and quantising leave the weights in another order than building."""

    def by_name(layer: keras.Layer) -> list[keras.Variable]:
        return sorted(layer.weights, key=lambda weight: weight.name.rstrip("_0123456789"))

    for given, taking in zip(by_name(source), by_name(target), strict=True):
        taking.assign(given.numpy())
    for layer, twin in zip(all_layers(source), all_layers(target)):
        if getattr(layer, "lora_enabled", False):
            twin.lora_alpha = layer.lora_alpha  # Keras 3.13 forgets it while it builds
    finalize_weights(target)


def linear_weights_of(layer: keras.Layer, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A linear layer's kernel and bias, read from its answers, since LoRA and int8 store others."""
    blocks = row_blocks(width + 1, width)  # each unit vector, and then zeros
    units = (np.eye(b.stop - b.start, width, b.start, np.float32)[:, None, None] for b in blocks)
    answers = np.concatenate([layer(some) for some in units], dtype=np.float32)[:, 0, 0]
    return answers[:-1] - answers[-1], answers[-1]


def finalize_weights(model: keras.Layer) -> None:
    for layer in all_layers(model):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()  # Normalization goes on using its old statistics otherwise


def own_objects(model: keras.Layer) -> dict[str, Any]:
    """The classes and functions in a model that are not Keras's, as its ``custom_objects``."""
    found = {}
    for layer in all_layers(model):
        for value in (layer, *vars(layer).values()):
            if inspect.isfunction(value) or hasattr(type(value), "get_config"):
                code = value if inspect.isfunction(value) else type(value)
                if not str(code.__module__).startswith(_LIBRARIES):
                    found[keras.saving.get_registered_name(code)] = code
    return found


def allows_xla(model: keras.Layer) -> bool:
    """False if a part has ``jit_compile=False``, or resizes in a way that XLA lacks."""
    parts = all_layers(model)
    if keras.backend.backend() == "tensorflow" and any(map(is_unusual_resizing, parts)):
        return False
    # The public property would settle a model's "auto" for good.
    return all(getattr(part, "_jit_compile", None) is not False for part in parts)


def is_unusual_resizing(layer: Any) -> bool:
    """XLA, LiteRT and ONNX have only plain bilinear and nearest resizing in common."""
    return isinstance(layer, keras.layers.Resizing) and (
        layer.antialias or layer.interpolation not in ("bilinear", "nearest")
    )


def with_xla_of(source: keras.Layer, view: keras.Model) -> keras.Model:
    """``view`` runs ``source``'s layers, so it stays off XLA if ``source`` does."""
    if view is not source and not allows_xla(source):
        view.jit_compile = False
    return view


def leading_layers(model: keras.Layer) -> list[keras.Layer]:
    """The layers before the first that has weights: the model's own preprocessing."""
    parts = (part for part in all_layers(model) if not isinstance(part, keras.Model))
    return list(itertools.takewhile(lambda part: not part.weights, parts))


def weights_digest(model: keras.Layer) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


def has_preprocessor(model: keras.Model) -> bool:
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def bare_graph(task: keras.Model) -> keras.Model:
    return keras.Model(task.inputs[0], task.outputs[0], name=task.name)


def with_preprocessor(task: keras.Model) -> keras.Model:
    """A plain model from raw images to scores, which shares the task's weights."""
    if not isinstance(task.preprocessor, keras.Layer):
        raise ValueError(
            f"The preprocessor of {task.name!r} is not a Keras layer, so it can't be saved. Set it "
            "to None, and pass layers that do the same as `preprocess`."
        )
    with seeded(0):
        steps, shape = _steps_of(task.preprocessor), task.inputs[0].shape[1:]
        if any(isinstance(step, layers.Resizing) for step in steps):
            shape = (None, None, shape[-1])
        x = images = keras.Input(shape)
        for step in (*steps, bare_graph(task)):
            x = step(x)
        whole = keras.Model(images, x, name=f"{task.name}_with_preprocessor")
    whole.own_predict = task.predict  # for a fit to check this model against
    return whole


def _steps_of(preprocessor: keras.Layer) -> list[keras.Layer]:
    """Stock layers for KerasHub's usual preprocessing, since those survive every export."""
    converter: Any = preprocessor
    if _runs_as(preprocessor, "ImageClassifierPreprocessor"):
        converter = preprocessor.image_converter
    if converter is None:
        return []
    if not _runs_as(converter, "ImageConverter") or converter.data_format != "channels_last":
        return [preprocessor]
    steps = []
    if converter.image_size is not None:
        steps.append(layers.Resizing.from_config(converter.resizing.get_config()))
    scale = 1.0 if converter.scale is None else np.asarray(converter.scale).tolist()
    offset = 0.0 if converter.offset is None else np.asarray(converter.offset).tolist()
    return [*steps, layers.Rescaling(scale, offset, dtype=converter.dtype_policy)]


def _runs_as(layer: keras.Layer, name: str) -> bool:
    """Whether its ``call`` is that of this KerasHub class, and not a subclass's own."""
    owner = next(kind for kind in type(layer).__mro__ if "call" in vars(kind))
    return owner.__name__ == name and owner.__module__.startswith("keras_hub.")
