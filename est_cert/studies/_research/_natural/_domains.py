"""A family's images, and their features, which are computed once and kept."""

import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import keras
import numpy as np

from est_cert._base.archives import read_npy
from est_cert._base.files import PathLike, atomic_path
from est_cert._base.pixels import BYTE_RANGE, ImageShape
from est_cert._base.progress import progress_bar
from est_cert._base.scored import ShiftKey, shifts_of
from est_cert._keras._running.inference import Inference
from est_cert._keras.backbones import open_backbone
from est_cert.calibration import CALIBRATORS
from est_cert.corruptions import corrupt
from est_cert.data import ImageSet, open_images
from est_cert.studies._research._natural._protocol import blended
from est_cert.studies._study import in_half_precision

_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Folder:
    """One domain's images. ``rows`` are those in use, in a random order."""

    path: Path
    images: ImageSet
    rows: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return np.asarray(self.images.labels)[self.rows]


def open_family(root: PathLike, max_images: int | None, seed: int) -> dict[str, Folder]:
    """A class that one domain lacks keeps its number."""
    if not Path(root).is_dir():
        raise FileNotFoundError(f"{root} is not a folder.")
    paths = _subfolders(Path(root))
    if len(paths) < 2 or not all(map(_subfolders, paths)):
        raise ValueError(
            f"{root} must hold two domains or more, each with a subfolder for each class: "
            "<domain>/<class>/<image>."
        )
    classes, folders = sorted({one.name for path in paths for one in _subfolders(path)}), {}
    for path in paths:
        images = open_images(path, class_names=classes)
        # By name, so that an image keeps its place when others come or go.
        names = (f"{path.name}/{name}".encode(errors="replace") for name in images.names)
        order = np.argsort([zlib.crc32(name, seed) for name in names], kind="stable")
        folders[path.name] = Folder(path, images, order[:max_images])
    return folders


def _subfolders(folder: Path) -> list[Path]:
    return sorted(one for one in folder.iterdir() if one.is_dir() and one.name[0] not in "._@")


@dataclass
class Embedder:
    name: str
    shape: ImageShape
    cache: Path
    seed: int
    progress: bool

    @cached_property
    def _network(self) -> keras.Model:
        return Inference([open_backbone(self.name, self.shape)])

    def features(self, folder: Folder) -> np.ndarray:
        return self._kept(folder, folder.rows, "", partial(folder.images.read, self.shape))

    def blends(self, folder: Folder) -> np.ndarray:
        before = dict(zip(folder.rows, np.roll(folder.rows, 1)))

        def read(rows: np.ndarray) -> np.ndarray:
            pixels = folder.images.read(self.shape, [before[rows[0]], *rows])
            return blended(pixels[1:], pixels[:-1]).astype(np.float32)

        return self._kept(folder, folder.rows, "blended", read)

    def corrupted(self, folder: Folder, places: np.ndarray) -> dict[ShiftKey, np.ndarray]:
        """Under each corruption that some calibrator learns from."""

        def read(shift: ShiftKey, rows: np.ndarray) -> np.ndarray:
            seed = [self.seed, int(rows[0]), round(shift[1]), *shift[0].encode()]
            pixels = folder.images.read(self.shape, rows)
            return corrupt(pixels, *shift, value_range=BYTE_RANGE, seed=seed)

        needs, rows = [kind().needs for kind in CALIBRATORS.values()], folder.rows[places]
        return {
            key: self._kept(folder, rows, f"{key[0]} {key[1]:g}", partial(read, key))
            for one in needs
            for key in shifts_of(one.corruptions, one.severities)
        }

    def _kept(
        self, folder: Folder, rows: np.ndarray, how: str, read: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        files = [Path(self.name), *(folder.path / folder.images.names[row] for row in rows)]
        found = [(file.resolve(), file.stat()) for file in files if file.is_file()]
        stamps = [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in found]
        key = repr((self.name, self.shape, how, self.seed, stamps)).encode(errors="replace")
        if not (path := self.cache / f"{hashlib.sha256(key).hexdigest()[:24]}.npy").is_file():
            parts, label = [], f"{folder.path.name} {how}".strip()
            with progress_bar(label, len(rows), shown=self.progress) as advance:
                for some in np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE)):
                    parts.append(self._network.run(read(some), _BATCH_SIZE))
                    advance(len(some))
            with atomic_path(path) as draft:
                np.save(draft, in_half_precision(np.concatenate(parts)))
        return read_npy(path).astype(np.float32)
