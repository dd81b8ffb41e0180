"""Images that have been found, and are decoded on demand."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.class_names import outputs_of
from est_cert._base.pixels import ImageShape
from est_cert.data._images._files import Decoder, ImageFile, fit_pixels, read_image

_CHECKED_AT_ONCE = 64
_TINY_SIDE = 64  # such images decode so fast that threads would only queue for the interpreter


@dataclass(eq=False)
class ImageSet:
    """Images that have been found and checked, but not yet decoded.

    Attributes
    ----------
    names : list of str
        Each file's path within the folder, or each row's number.
    labels : array of shape (N,), or None
    class_names : list of str, or None
    own_shape : (height, width, channels) of the first image
    is_unit_scale : bool
        Whether an .npz file held floats from 0 to 1.
    resize : str
        As given to `open_images`.
    unreadable : dict of int to str, or None
        With ``skip_unreadable``: the rows that have failed to decode so far, each with the cause.
    is_deep : bool
        Whether the pixels have more than 8 bits. ``read`` keeps them if not ``rounded``.
    is_order_assumed : bool
        Whether ``class_names`` are in alphabetical order only because no other was given.
    other_columns : dict of str to array of shape (N,)
        The text of each column that was asked for.

    Examples
    --------
    >>> from est_cert.data import open_images
    >>> images = open_images((np.zeros((2, 8, 8), np.uint8), [0, 1]))
    >>> images.own_shape, images.read((16, 16, 3), rows=[1]).shape
    ((8, 8, 1), (1, 16, 16, 3))
    """

    names: list[str]
    labels: np.ndarray | None
    class_names: list[str] | None
    own_shape: ImageShape
    is_unit_scale: bool
    _items: Sequence[ImageFile] | np.ndarray
    _notes: list[str]
    _changes: dict[int, list[str]] = field(default_factory=dict)
    resize: str = "bilinear"
    unreadable: dict[int, str] | None = None
    is_deep: bool = False
    is_order_assumed: bool = False
    other_columns: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def renumber(self, class_names: Sequence[str]) -> None:
        """Number the labels by a model's classes.

        Parameters
        ----------
        class_names : list of str
            They must include the images' own.
        """
        self.labels = outputs_of(self.class_names or [], class_names, "the images")[self.labels]
        self.class_names, self.is_order_assumed = list(class_names), False

    def read(
        self,
        shape: ImageShape | None = None,
        rows: Sequence[int] | np.ndarray | None = None,
        *,
        rounded: bool = True,
        decoder: Decoder | None = None,
    ) -> np.ndarray:
        """Decode images on all cores, converted and resized to fit.

        Parameters
        ----------
        shape : (height, width, channels) or None, default=None
            None means ``own_shape``.
        rows : array of int or None, default=None
            None reads all.
        rounded : bool, default=True
            If False, resized pixels keep their fractions, as in Keras's loader, and deep ones too.
        decoder : callable or None, default=None
            ``decoder(content, channels)`` gives the pixels of a JPEG or PNG file in place of
            Pillow, unless the resizing is Pillow's too ("antialiased" or "nearest").

        Returns
        -------
        array of shape (rows, height, width, channels)
            From 0 to 255: uint8, or float32 if not ``rounded`` and some pixels have fractions.
        """
        shape = shape or self.own_shape
        wanted = np.arange(len(self)) if rows is None else np.asarray(rows)
        if isinstance(self._items, np.ndarray) and self._items.shape[1:] == shape:
            own = self._items[wanted]
            return np.rint(own).astype(np.uint8) if rounded and self.is_deep else own
        are_bytes = rounded or all(
            _stays_as_it_is(self._items[row], shape) for row in wanted.tolist()
        )
        pixels = np.empty((len(wanted), *shape), np.uint8 if are_bytes else np.float32)

        def fill(place: slice) -> bool:
            image = self._read_one(int(wanted[place.start]), shape, decoder)
            has_fractions = image.dtype != np.uint8
            pixels[place] = np.rint(image).clip(0, 255) if has_fractions and rounded else image
            return has_fractions

        places = row_blocks(len(wanted), 1, 1)
        is_tiny = max(*self.own_shape, *shape) <= _TINY_SIDE
        interpolated = [*map(fill, places)] if is_tiny else map_blocks(fill, places)
        return pixels if any(interpolated) else pixels.astype(np.uint8, copy=False)

    def _read_one(self, row: int, shape: ImageShape, decoder: Decoder | None) -> np.ndarray:
        item = self._items[row]
        if not isinstance(item, ImageFile):
            pixels, self._changes[row] = fit_pixels(item, shape, self.resize)
            return pixels
        try:
            pixels, self._changes[row] = read_image(item, shape, self.resize, decoder)
        except ValueError as error:
            if self.unreadable is None:
                raise
            self.unreadable[row] = str(error)
            return np.zeros(shape, np.uint8)
        return pixels

    def check(self, shape: ImageShape, rows: Sequence[int] | np.ndarray) -> None:
        """Decode these images and drop them, so that a broken one stops a job early.

        Parameters
        ----------
        shape : (height, width, channels)
            The size at which the images are read.
        rows : array of int
            Positions among the images.
        """
        for some in row_blocks(len(rows), 1, _CHECKED_AT_ONCE):
            self.read(shape, rows[some])

    @property
    def notes(self) -> list[str]:
        """What was skipped, and what was done to the images read so far."""
        counts = Counter(change for row in sorted(self._changes) for change in self._changes[row])
        done = ", ".join(f"{count:,} {change}" for change, count in counts.most_common())
        return self._notes + [f"Images: {done}."] * bool(done)


def _stays_as_it_is(item: ImageFile | np.ndarray, shape: ImageShape) -> bool:
    return isinstance(item, ImageFile) and item.is_plain and item.shape == tuple(shape)
