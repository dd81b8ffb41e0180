"""A new head on a pretrained backbone."""

from typing import Any

import keras
from keras import layers

from est_cert._base.arguments import option
from est_cert._base.pixels import ImageShape
from est_cert._keras._graph.layers import all_layers, has_graph, with_xla_of
from est_cert._keras.backbones import open_backbone
from est_cert._keras.pixel_scales import preprocessing_for
from est_cert._keras.seeding import seeded
from est_cert.networks import FlipoutDense


def pretrained_classifier(
    source: str,
    image_shape: ImageShape,
    num_classes: int,
    *,
    whole: bool,
    pixel_scale: str | None,
    dropout_rate: float,
    variational_rows: int | None,
    seed: int,
) -> keras.Model:
    """With ``variational_rows``, the number of training images, the head is variational."""
    backbone = open_backbone(source, image_shape)
    with seeded(seed):
        # Each layer is told, since Keras skips those inside a model that already has the flag.
        for layer in all_layers(backbone):
            layer.trainable = whole
        if whole:
            _refuse_quantised(backbone, source)
            _hold_what_must_not_train(backbone)
        elif any(isinstance(part, layers.Dropout) and part.rate for part in all_layers(backbone)):
            backbone = with_xla_of(backbone, _without_dropout(backbone))
        x = pixels = keras.Input(image_shape, name="pixels")
        if (scaling := preprocessing_for(None, pixel_scale or "0-255", image_shape)) is not None:
            x = scaling(x)
        x = backbone(x)
        if dropout_rate:
            x = layers.Dropout(dropout_rate)(x)
        # float32 even under mixed precision: calibration needs exact logits.
        head: dict[str, Any] = {
            "activation": "softmax",
            "dtype": "float32",
            "name": "probabilities",
        }
        if variational_rows:
            x = FlipoutDense(num_classes, train_size=variational_rows, **head)(x)
        else:
            x = layers.Dense(num_classes, **head)(x)
        return with_xla_of(backbone, keras.Model(pixels, x, name="fine_tuned"))


def _refuse_quantised(backbone: keras.Model, source: str) -> None:
    if any(layer.quantization_mode not in (None, "float8") for layer in all_layers(backbone)):
        raise ValueError(
            f"{source} is quantised, so its kernels can't train. Use the model from before "
            f"quantising, or {option('fine_tune', 'head')}."
        )


def _hold_what_must_not_train(model: keras.Model) -> None:
    """Small batches would spoil batch norm, and KerasHub can't save DINOv2's trained positions.

    Only layers of the graph are held, since a file forgets the flags of those inside others.
    """
    for layer in model.layers:
        if has_graph(layer):
            _hold_what_must_not_train(layer)
        elif isinstance(layer, layers.BatchNormalization) or hasattr(layer, "position_embeddings"):
            layer.trainable = False


def _without_dropout(backbone: keras.Model) -> keras.Model:
    """A frozen backbone gains nothing from it, and without it the features can be kept."""

    def quiet(layer: Any) -> Any:
        return layers.Identity(name=layer.name) if isinstance(layer, layers.Dropout) else layer

    return keras.models.clone_model(backbone, clone_function=quiet, recursive=True)
