"""A SavedModel, ONNX or LiteRT classifier, run by its own runtime."""

from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._keras._loading.formats import RUNTIMES
from est_cert._keras._loading.runtimes import cause_of
from est_cert._keras._running.inference import conform
from est_cert._keras.device import is_out_of_memory
from est_cert.methods import Predictor

_BATCH_SIZE = 32
_CHANNELS = (1, 3, None)
_SCALED_STEP = 0.1  # bytes with finer steps than this stand for scaled pixels
_SCORE_NAMES = {False: ("probabilities", "logits"), True: ("logits", "probabilities")}
_NAME_PARTS = ("*prob*", "*softmax*", "*logit*", "*score*")


class RuntimeModel(Predictor):
    """A predictor of one sample. It takes images with their channels last, as all others do.

    With ``takes_bytes``, raw pixels go into a quantised uint8 input as they are.
    """

    key, saved_fields = "runtime_model", ("content", "format", "from_logits", "takes_bytes")
    is_average = False
    _why_no_graph = (
        "it came as a SavedModel, ONNX or LiteRT file, which has no Keras layers to add to"
    )

    def __init__(
        self, content: np.ndarray, format: str, from_logits: bool, takes_bytes: bool = False
    ) -> None:
        self.content, self.format, self.takes_bytes = content, format, takes_bytes
        self._title = RUNTIMES[format].title
        try:
            self._runtime = RUNTIMES[format].start(content.tobytes())
        except ImportError:
            raise
        except Exception as error:  # the runtimes' errors share no narrower base
            raise ValueError(f"The {self._title} model can't be run: {cause_of(error)}.") from error
        self._fixed_batch, *shape = self._runtime.input_shape
        # The axes of a batch at which its channels may lie. A free side leaves both open.
        self._channel_axes = [-1]
        if len(shape) == 3 and shape[0] in _CHANNELS and shape[2] not in (1, 3):
            self._channel_axes = [-1, 1] if shape[0] is None and shape[2] is None else [1]
            shape = shape if -1 in self._channel_axes else [*shape[1:], shape[0]]
        super().__init__(tuple(shape), 1, from_logits, self._fixed_batch or _BATCH_SIZE)

    @classmethod
    def open(cls, path: Path, format: str, from_logits: bool, pixel_scale: str | None) -> Self:
        try:
            model = cls(np.frombuffer(RUNTIMES[format].read(path), np.uint8), format, from_logits)
        except ImportError:
            raise
        except Exception as error:
            title, cause = RUNTIMES[format].title, cause_of(error.__cause__ or error)
            raise ValueError(f"{path} can't be run as {title}: {cause}.") from error
        # Its bytes span the range that it was trained on, whatever that was, as raw pixels do.
        step, _ = model._runtime.byte_scale
        model.takes_bytes = pixel_scale in (None, "0-255") and 0 < step < _SCALED_STEP
        return model

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        images, scores = conform(images, self.image_shape), []
        step, zero = self._runtime.byte_scale
        for rows in row_blocks(len(images), 1, self.batch_size or _BATCH_SIZE):
            batch = images[rows]
            filled = np.resize(batch, (self._fixed_batch or len(batch), *batch.shape[1:]))
            if self.takes_bytes and step:
                filled = (np.rint(filled.astype(np.float64)) - zero) * step
            scores.append(self._scores_among(self._outputs(filled), len(filled))[: len(batch)])
        yield np.concatenate(scores)[None]

    def _outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Where the file leaves its channels open, only running it shows how it takes them."""
        is_open = images.shape[3:] == (1,) and (self.image_shape or (0,))[-1] is None
        errors = []
        for version in [images, images.repeat(3, axis=3)] if is_open else [images]:
            for axis in self._channel_axes:
                try:
                    return self._runtime.run(np.moveaxis(version, -1, axis))
                except Exception as error:  # the runtimes' errors share no narrower base
                    if isinstance(error, MemoryError) or is_out_of_memory(error):
                        raise
                    errors.append(error)
        raise ValueError(
            f"The {self._title} model can't be run on images of shape {images.shape[1:]}: "
            f"{cause_of(errors[-1])}."
        ) from errors[-1]

    def _scores_among(self, outputs: dict[str, np.ndarray], n_images: int) -> np.ndarray:
        """A label beside them is left out. Among several rows, the name must tell."""
        found = {k: v for k, v in outputs.items() if v.dtype.kind == "f" or v.size > n_images}
        # Whole numbers in rows are the classes of a top k, whose scores are in no fixed order.
        has_only_floats = all(values.dtype.kind == "f" for values in found.values())
        patterns = [*_SCORE_NAMES[self.from_logits], *(_NAME_PARTS if has_only_floats else ())]
        named = ({k: v for k, v in found.items() if fnmatch(k.lower(), p)} for p in patterns)
        found = next(filter(None, named), found)
        scores = next(iter(found.values()), None)
        if scores is None or len(found) > 1 or sum(side > 1 for side in scores.shape[1:]) > 1:
            kinds = ", ".join(f"{k} ({v.dtype}, {v.shape[1:]})" for k, v in outputs.items())
            raise ValueError(
                f"The model must give one row of scores for each image, but gives {kinds}. Export "
                "it with that output alone, or name it 'probabilities' or 'logits'."
            )
        return scores.astype(np.float32).reshape(n_images, -1)
