"""A user's model file as a classifier. One for another runtime becomes a predictor."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.files import PathLike
from est_cert._keras._graph.layers import check_model
from est_cert._keras._loading.formats import FORMATS, RuntimeFile, open_model
from est_cert._keras._loading.runtimes import explained
from est_cert._keras._running.inference import conform
from est_cert.calibration import Calibrator
from est_cert.methods import Predictor

_BATCH_SIZE = 32
_SCALED_STEP = 0.1  # bytes with finer steps than this stand for scaled pixels


def load_user_model(
    path: PathLike, from_logits: bool = False, pixel_scale: str | None = None
) -> Any:
    """A Keras model, a predictor, or a calibrated model."""
    found = open_model(path)
    if isinstance(found, Calibrator):
        raise ValueError(f"{path} holds only a calibrator of scores. Pass the model itself.")
    if not isinstance(found, RuntimeFile):
        return check_model(found, str(path)) if isinstance(found, keras.Model) else found
    content = np.frombuffer(found.content, np.uint8)
    model = RuntimeModel(content, found.format, from_logits, name=path)
    # Its bytes span the range that it was trained on, whatever that was, as raw pixels do.
    step, _ = model._runtime.byte_scale
    model.takes_bytes = pixel_scale in (None, "0-255") and 0 < step < _SCALED_STEP
    return model


class RuntimeModel(Predictor):
    """A SavedModel, ONNX or LiteRT classifier, as a predictor of one sample.

    With ``takes_bytes``, raw pixels go into a quantised uint8 input as they are.
    """

    key, saved_fields = "runtime_model", ("content", "format", "from_logits", "takes_bytes")
    is_average = False
    _why_no_graph = "it came as a SavedModel, ONNX or LiteRT file, which has no Keras layers"

    def __init__(
        self,
        content: np.ndarray,
        format: str,
        from_logits: bool,
        takes_bytes: bool = False,
        name: PathLike = "The model",
    ) -> None:
        self.content, self.format, self.takes_bytes = content, format, takes_bytes
        title, _, _, start = FORMATS[format]
        with explained(f"{name} can't be run as {title}"):
            assert start is not None
            self._runtime = start(content.tobytes())
        super().__init__(self._runtime.image_shape, 1, from_logits, self._runtime.input_shape[0])

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        images, (step, zero) = conform(images, self.image_shape), self._runtime.byte_scale
        if self.takes_bytes and step:
            images = (np.rint(images.astype(np.float32)) - zero) * step
        blocks = row_blocks(len(images), 1, self.batch_size or _BATCH_SIZE)
        scores = [self._runtime.scores(images[rows], self.from_logits) for rows in blocks]
        yield np.concatenate(scores)[None]
