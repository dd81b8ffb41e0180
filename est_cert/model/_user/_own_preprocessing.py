"""What a user's model does to its pixels by itself, as far as its graph shows."""

from itertools import takewhile

from keras import layers

from est_cert._keras.graph import all_layers, leading_layers
from est_cert._keras.scorer import Classifier, input_shape_of, networks_of


def doubt_about_raw_pixels(model: Classifier) -> str | None:
    """Why the model may not take pixels from 0 to 255, as the start of a sentence."""
    if not (networks := networks_of(model)):
        return "The model doesn't show its pixel scale"
    if any(map(_scales, all_layers(networks[0]))):
        return None
    # preprocess_input leaves plain operations, or sits in a Lambda.
    steps = getattr(networks[0], "operations", None) or networks[0].layers
    for step in takewhile(lambda step: not getattr(step, "weights", None), steps):
        if isinstance(step, layers.Lambda) or not isinstance(step, layers.Layer):
            return None
    return "The model has no Rescaling or Normalization layer"


def _scales(layer: layers.Layer) -> bool:
    is_converter = type(layer).__name__.endswith("ImageConverter")  # KerasHub's
    return is_converter or isinstance(layer, layers.Rescaling | layers.Normalization)


def size_it_resizes_to(model: Classifier) -> tuple[int, int] | None:
    """For a model that takes any size. Files of this size pass its own resizing unchanged."""
    if None in (input_shape_of(model) or ())[:2]:
        for network in networks_of(model)[:1]:
            for layer in leading_layers(network):
                if isinstance(layer, layers.Resizing):
                    return layer.height, layer.width
    return None
