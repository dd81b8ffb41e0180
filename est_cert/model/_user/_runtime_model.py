"""A SavedModel, ONNX or LiteRT classifier, run by its own runtime."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._keras.chunks import Images
from est_cert._keras.inference import conform
from est_cert._keras.runtimes import TITLES, content_of, open_runtime
from est_cert.methods import Predictor

_BATCH_SIZE = 32


class RuntimeModel(Predictor):
    """A predictor of one sample. It takes images with their channels last, as all others do."""

    key, saved_fields = "runtime_model", ("content", "format", "from_logits")

    def __init__(self, content: np.ndarray, format: str, from_logits: bool) -> None:
        self.content, self.format = content, format
        try:
            self._runtime = open_runtime(content.tobytes(), format)
        except ImportError:
            raise
        except Exception as error:  # the runtimes' errors share no narrower base
            raise ValueError(f"The {TITLES[format]} model can't be run: {_cause(error)}") from error
        self._fixed_batch, *shape = self._runtime.input_shape
        self._is_channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)
        shape = [*shape[1:], shape[0]] if self._is_channels_first else shape
        super().__init__(tuple(shape), 1, from_logits, self._fixed_batch or _BATCH_SIZE)

    @classmethod
    def open(cls, path: Path, format: str, from_logits: bool) -> Self:
        try:
            return cls(np.frombuffer(content_of(path, format), np.uint8), format, from_logits)
        except ImportError:
            raise
        except Exception as error:
            cause = _cause(error.__cause__ or error)
            raise ValueError(f"{path} can't be run as {TITLES[format]}: {cause}") from error

    def predict_unchanged(self, x: Images) -> np.ndarray:
        """The file's own outputs. A detour through probabilities would round large logits."""
        return np.concatenate(self._map(self._run, x))

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        yield self._run(images)[None]

    def _run(self, images: np.ndarray) -> np.ndarray:
        images = conform(images, self.image_shape)
        images = np.moveaxis(images, -1, 1) if self._is_channels_first else images
        blocks = row_blocks(len(images), 1, self._fixed_batch or _BATCH_SIZE)
        return np.concatenate([self._run_batch(images[rows]) for rows in blocks])

    def _run_batch(self, images: np.ndarray) -> np.ndarray:
        filled = np.resize(images, (self._fixed_batch or len(images), *images.shape[1:]))
        outputs = self._runtime.run(filled)
        if len(outputs) > 1:
            outputs = {
                k: v for k, v in outputs.items() if k in ("probabilities", "logits")
            } or outputs
        scores = np.asarray(next(iter(outputs.values())), np.float32)
        if len(outputs) > 1 or sum(side > 1 for side in scores.shape[1:]) > 1:
            shapes = {name: values.shape[1:] for name, values in outputs.items()}
            raise ValueError(f"The model must give one row of scores for each image; got {shapes}.")
        return scores.reshape(len(filled), -1)[: len(images)]


def _cause(error: BaseException) -> str:
    return f"{' '.join(str(error).split())[:200].rstrip('.')}."
