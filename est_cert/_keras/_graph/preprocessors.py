"""A KerasHub task applies its preprocessor in ``predict``, outside its graph. This moves it in."""

from typing import Any

import keras
import numpy as np
from keras import layers

from est_cert._keras.seeding import seeded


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
