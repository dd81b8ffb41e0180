"""How images must be prepared for an export: said in its metadata, or done inside it."""

from typing import TYPE_CHECKING, Any

import keras
from keras import layers

from est_cert._base.pixels import BYTE_RANGE, ImageShape
from est_cert._keras._graph.layers import with_xla_of
from est_cert._keras._running.pixel_scales import preprocessing_for, scale_of_fit
from est_cert._keras.seeding import seeded
from est_cert.model._export._resizing import resized_in_graph

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel

# Calls that give the same pixels as ours. Any other changes answers, Pillow's default most of all.
_CALLS = {
    "bilinear": [
        "tf.image.resize(pixels, ({0}, {1}))",
        "cv2.resize(pixels.astype('float32'), ({1}, {0}))",
    ],
    "antialiased": ["image.resize(({1}, {0}), PIL.Image.Resampling.BILINEAR)"],
    "nearest": ["image.resize(({1}, {0}), PIL.Image.Resampling.NEAREST)"],
    "bicubic": ["tf.image.resize(pixels, ({0}, {1}), 'bicubic')"],
    "crop": ["keras.preprocessing.image.smart_resize(pixels, ({0}, {1}))"],
    "pad": ["tf.image.resize_with_pad(pixels, {0}, {1})"],
}


def preprocessing_of(
    fitted: "CalibratedModel", model: keras.Model, resizes: bool
) -> dict[str, Any]:
    """What whoever serves ``model`` must do to an image."""
    shape, scale = _shape_of_files(fitted), "0-255" if resizes else _pixel_scale(fitted)
    stated = BYTE_RANGE if scale == "0-255" else fitted.value_range
    steps = {
        "input": "images",
        "dtype": "float32",
        "shape": model.input.shape,
        "pixel_range": stated or fitted.pixel_range_,
    }
    if shape is None:
        return steps
    is_pillows = fitted.resize in ("antialiased", "nearest")
    return steps | {
        "pixel_scale": scale,
        "channels": "RGB" if shape[2] == 3 else "grey",
        "decode_with": "Pillow" if is_pillows else "tf.io.decode_image",
        "size": shape[:2],
        "resize": fitted.resize,
        "resize_with": [] if resizes else [call.format(*shape) for call in _CALLS[fitted.resize]],
        "resizes_itself": resizes,
    }


def with_resizing_first(fitted: "CalibratedModel", model: keras.Model) -> keras.Model:
    """``model``, for raw pixels of any size."""
    if (shape := _shape_of_files(fitted)) is None:
        raise ValueError(
            "Only grey or RGB images with their channels last can be resized, but the model takes "
            f"inputs of shape {fitted.image_shape_}."
        )
    if (scale := _pixel_scale(fitted)) is None:
        low, high = fitted.pixel_range_
        raise ValueError(
            "An export that resizes takes raw pixels, but the model was fitted on pixels from "
            f"{low:.4g} to {high:.4g}. Fit it on raw ones, with the scaling as its preprocess."
        )
    with seeded(0):
        images = keras.Input((None, None, shape[2]), name="images")
        x = keras.ops.reshape(resized_in_graph(images, *shape[:2], fitted.resize), (-1, *shape))
        if (scaling := preprocessing_for(None, scale, shape)) is not None:
            x = scaling(x)
        outputs = model(x if len(model.input.shape) == 4 else x[..., 0], training=False)
        named = [
            layers.Identity(name=name, dtype=output.dtype)(output)
            for name, output in zip(model.output_names, keras.tree.flatten(outputs))
        ]
        whole = keras.Model(images, keras.tree.pack_sequence_as(outputs, named), name="resizing")
    return with_xla_of(model, whole)


def _shape_of_files(fitted: "CalibratedModel") -> ImageShape | None:
    match fitted.image_shape_:
        case (height, width):
            return height, width, 1
        case (height, width, 1 | 3 as channels):
            return height, width, channels
    return None


def _pixel_scale(fitted: "CalibratedModel") -> str | None:
    """None after a fit on scaled arrays, with no word on how they were scaled."""
    try:
        return scale_of_fit(fitted.value_range, fitted.pixel_range_, None)
    except ValueError:
        return None
