"""Pretrained networks, from raw pixels to one row of features for each image."""

import inspect
import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from est_cert._base.files import PathLike
from est_cert._base.model_files import SUFFIXES
from est_cert._base.pixels import ImageShape
from est_cert._keras._graph.fast_cpu import with_depthwise_layers
from est_cert._keras._graph.layers import (
    has_graph,
    has_preprocessor,
    has_simple_graph,
    producer_of,
    with_preprocessor,
    with_xla_of,
)
from est_cert._keras._loading.formats import open_model
from est_cert._keras._loading.runtimes import explained
from est_cert._keras.seeding import seeded

_CLASS_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
_CLASS_TOKENS = ("cls_token", "class_token")
_RESHAPES = (layers.Flatten, layers.Reshape, layers.Identity)


def open_backbone(name_or_file: PathLike, image_shape: ImageShape) -> keras.Model:
    """A model from pixels of this shape, from 0 to 255, to features of shape (N, D).

    It opens a saved Keras model, which must take such pixels itself; a name in
    ``keras.applications``, with its ImageNet weights; or a KerasHub preset.
    """
    name = str(name_or_file)
    with seeded(0):
        images = keras.Input(tuple(image_shape), name="images")
        if Path(name).is_file() or name.lower().endswith(SUFFIXES["keras"]):
            saved = open_model(name)
            features = _pooled(_called(_headless(saved, name), images))
            return with_xla_of(saved, keras.Model(images, features, name="backbone"))
        is_application = inspect.isfunction(getattr(keras.applications, name, None))
        features = (_application if is_application else _preset)(name, _in_colour(images))
        return keras.Model(images, features, name="backbone")


def _in_colour(x: KerasTensor) -> KerasTensor:
    return layers.Concatenate()([x] * 3) if x.shape[-1] == 1 else x


def _called(network: keras.Model, x: KerasTensor) -> KerasTensor:
    """The network's output, on images that are first given the shape that it takes."""
    expected = tuple(network.inputs[0].shape[1:])
    channels = (*expected, 1)[2] if len(expected) in (2, 3) else 0
    if channels not in (None, 3, x.shape[-1]):
        raise ValueError(
            f"The backbone takes inputs of shape {expected}, which doesn't suit images of shape "
            f"{tuple(x.shape[1:])}."
        )
    size = tuple(side or own for side, own in zip(expected[:2], x.shape[1:3]))
    if size != tuple(x.shape[1:3]):
        x = layers.Resizing(*size)(x)
    if len(expected) == 2:
        return network(layers.Reshape(size)(x))
    return network(_in_colour(x) if channels == 3 else x)


def _pooled(x: KerasTensor) -> KerasTensor:
    if len(x.shape) == 2:
        return x
    pool = layers.GlobalAveragePooling2D if len(x.shape) == 4 else layers.GlobalAveragePooling1D
    return pool()(x)


def _headless(model: Any, name: str) -> keras.Model:
    if not has_simple_graph(model):
        raise ValueError(
            f"{name} must be a Sequential or functional Keras model with one input and one output."
        )
    if has_preprocessor(model):
        model = with_preprocessor(model)
    features = _before_head(model.outputs[0], is_classifier=False)
    if features is None:
        return keras.Model(model.inputs[0], model.outputs[0], name="pretrained")
    while isinstance((step := producer_of(features))[0], layers.Dropout):
        (features,) = step[1]
    if features is model.inputs[0]:
        raise ValueError(f"{name} has no layers before its head, so it gives no features.")
    return keras.Model(model.inputs[0], features, name="pretrained")


def _before_head(tensor: KerasTensor, is_classifier: bool) -> KerasTensor | None:
    """What the head takes. A head gives logits, or is followed by a softmax or a sigmoid."""
    operation, inputs = producer_of(tensor)
    if len(inputs) == 1:
        if has_graph(operation):
            inner = _before_head(operation.outputs[0], is_classifier)
            if inner is None or inner is operation.inputs[0]:
                return None if inner is None else inputs[0]
            return keras.Model(operation.inputs[0], inner, name=operation.name)(inputs[0])
        activation = getattr(getattr(operation, "activation", None), "__name__", "")
        is_classifier |= activation in _CLASS_ACTIVATIONS or "Softmax" in type(operation).__name__
        if hasattr(operation, "kernel"):
            return inputs[0] if is_classifier or activation == "linear" else None
        if is_classifier or activation == "linear" or isinstance(operation, _RESHAPES):
            return _before_head(inputs[0], is_classifier)
    elif is_classifier:
        raise ValueError(
            "The classifier's head can't be found: it must be one weighted layer that everything "
            "passes through. Save a model that ends in its features instead."
        )
    return None


def _application(name: str, images: KerasTensor) -> KerasTensor:
    build = getattr(keras.applications, name)
    with explained(f"keras.applications.{name} can't be opened"):
        network = build(include_top=False, input_shape=tuple(images.shape[1:]), pooling="avg")
    # Each family's preprocess_input is affine in a pixel, so four colours reveal it.
    colours = np.vstack([np.zeros(3), 255 * np.eye(3)]).astype(np.float32)[None, None]
    black, *primaries = np.asarray(sys.modules[build.__module__].preprocess_input(colours))[0, 0]
    gains = (np.array(primaries) - black) / 255
    if not gains[0, 0]:  # it takes BGR
        images, gains = ops.flip(images, -1), gains[::-1]
    return network(layers.Rescaling(np.diag(gains).tolist(), black.tolist())(images))


def _preset(name: str, images: KerasTensor) -> KerasTensor:
    try:
        import keras_hub
    except ImportError as error:
        raise ValueError(
            f"{name} is not one of est_cert's networks, a file, or a name in keras.applications. "
            "If it is a KerasHub preset, install est_cert with its 'hub' extra."
        ) from error
    with explained(f"The KerasHub preset {name} can't be opened"):
        with redirect_stdout(None):  # some converters print every weight's name
            network = keras_hub.models.Backbone.from_preset(name)
        if isinstance(network, keras_hub.models.DINOV2Backbone):  # it would run at 518 px
            patches = max(1, round(math.sqrt(math.prod(images.shape[1:3])) / network.patch_size))
            shape = (patches * network.patch_size,) * 2 + (3,)
            network = keras_hub.models.Backbone.from_preset(name, image_shape=shape)
        scaling = _scaling_of(name, keras_hub.layers.ImageConverter.from_preset(name))
    if len(network.inputs) != 1 or len(network.outputs) != 1:
        raise ValueError(f"The preset {name} is not a backbone from images to features.")
    # As a plain graph, it keeps each layer's settings in files and clones.
    plain = keras.Model(network.inputs[0], network.outputs[0], name="pretrained")
    plain = with_depthwise_layers(plain)
    features = _called(plain, scaling(images))
    if len(features.shape) == 3 and any(w.name in _CLASS_TOKENS for w in plain.weights):
        return features[:, 0]
    return _pooled(features)


def _scaling_of(preset: str, converter: Any) -> layers.Rescaling:
    if converter is not None:
        scale = 1.0 if converter.scale is None else converter.scale
        offset = 0.0 if converter.offset is None else converter.offset
        return layers.Rescaling(np.asarray(scale).tolist(), np.asarray(offset).tolist())
    # KerasHub converts the weights of a Transformers model, but not its normalisation.
    file = Path(preset, "preprocessor_config.json")
    if preset.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        file = Path(hf_hub_download(preset.removeprefix("hf://"), file.name))
    settings = json.loads(file.read_text())
    mean, deviation = np.array(settings["image_mean"]), np.array(settings["image_std"])
    return layers.Rescaling((1 / (255 * deviation)).tolist(), (-mean / deviation).tolist())
