"""What the files that run in a runtime of their own have in common."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from typing import Any, NamedTuple

import numpy as np

from est_cert._keras._graph.layers import Shape
from est_cert._keras.device import is_out_of_memory

_SCORE_NAMES = {False: ("probabilities", "logits"), True: ("logits", "probabilities")}
_NAME_PARTS = ("*prob*", "*softmax*", "*logit*", "*score*")


class Runtime(NamedTuple):
    input_shape: Shape  # with the batch axis, which is None if any size will do
    run: Callable[[np.ndarray], dict[str, np.ndarray]]
    byte_scale: tuple[float, int] = (0.0, 0)  # the step and the zero of a quantised uint8 input

    @property
    def image_shape(self) -> Shape:
        """With the channels last, wherever the file has them."""
        shape = self.input_shape[1:]
        return (*shape[1:], shape[0]) if self._channel_axes() == [1] else shape

    def scores(self, images: np.ndarray, from_logits: bool) -> np.ndarray:
        """Where the file leaves its channels open, only running it shows how it takes them."""
        filled = np.resize(images, (self.input_shape[0] or len(images), *images.shape[1:]))
        is_open = images.shape[3:] == (1,) and self.image_shape[-1] is None
        for version in [filled, filled.repeat(3, axis=3)] if is_open else [filled]:
            for axis in self._channel_axes():
                try:
                    with explained(f"The model can't be run on images of shape {images.shape[1:]}"):
                        outputs = self.run(np.moveaxis(version, -1, axis))
                except ValueError as error:
                    failure = error
                else:
                    return _scores_among(outputs, len(filled), from_logits)[: len(images)]
        raise failure

    def _channel_axes(self) -> list[int]:
        match self.input_shape[1:]:
            case (None, _, None):
                return [-1, 1]
            case (1 | 3 | None, _, last) if last not in (1, 3):
                return [1]
        return [-1]


def _scores_among(outputs: dict[str, np.ndarray], n_images: int, from_logits: bool) -> np.ndarray:
    """A label beside them is left out. Among several rows, the name must tell."""
    found = {k: v for k, v in outputs.items() if v.dtype.kind == "f" or v.size > n_images}
    # Whole numbers in rows are the classes of a top k, whose scores are in no fixed order.
    has_only_floats = all(values.dtype.kind == "f" for values in found.values())
    patterns = [*_SCORE_NAMES[from_logits], *(_NAME_PARTS if has_only_floats else ())]
    named = ([v for k, v in found.items() if fnmatch(k.lower(), one)] for one in patterns)
    match next(filter(None, named), list(found.values())):
        case [scores] if sum(side > 1 for side in scores.shape[1:]) <= 1:
            return scores.astype(np.float32).reshape(n_images, -1)
    kinds = ", ".join(f"{k} ({v.dtype}, {v.shape[1:]})" for k, v in outputs.items())
    raise ValueError(
        f"The model must give one row of scores for each image, but gives {kinds}. Export it with "
        "that output alone, or name it 'probabilities' or 'logits'."
    )


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """The errors of runtimes, hubs and converters share no narrower base, and run to pages."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError | MemoryError) or is_out_of_memory(error):
            raise
        raise ValueError(f"{failure}: {cause_of(error)}.") from error


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).split())[:200].rstrip(".")


def only(items: Iterable[Any], what: str) -> Any:
    if len(items := list(items)) != 1:
        raise ValueError(f"it has {len(items)} {what}, and one is needed")
    return items[0]


def cast(images: np.ndarray, dtype: Any) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        images = np.clip(np.rint(images), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(images, dtype)
