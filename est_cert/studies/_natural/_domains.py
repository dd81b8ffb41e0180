"""A family's domains, and their features, which are computed once and kept."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keras
import numpy as np

from est_cert._base.archives import read_npy
from est_cert._base.files import PathLike, atomic_path
from est_cert._base.pixels import BYTE_RANGE, ImageShape
from est_cert._base.progress import progress_bar
from est_cert._base.scored import ShiftKey
from est_cert._keras.backbones import open_backbone
from est_cert._keras.inference import Inference
from est_cert.corruptions import corrupt
from est_cert.data import ImageSet, open_images

_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Domain:
    path: Path
    images: ImageSet

    @property
    def labels(self) -> np.ndarray:
        return np.asarray(self.images.labels)


def open_family(folder: PathLike) -> list[Domain]:
    """A class that one domain lacks keeps its number."""
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder} is not a folder.")
    paths = _subfolders(Path(folder))
    if len(paths) < 2 or not all(map(_subfolders, paths)):
        raise ValueError(
            f"{folder} must hold two domains or more, each with a subfolder for each class: "
            "<domain>/<class>/<image>."
        )
    names = sorted({one.name for path in paths for one in _subfolders(path)})
    return [Domain(path, open_images(path, class_names=names)) for path in paths]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(one for one in folder.iterdir() if one.is_dir() and one.name[0] not in "._")


@dataclass
class Embedder:
    name: str
    shape: ImageShape
    cache: Path
    progress: bool

    @cached_property
    def _network(self) -> keras.Model:
        return Inference([open_backbone(self.name, self.shape)])

    def features(self, domain: Domain) -> np.ndarray:
        return self._kept(domain, np.arange(len(domain.images)), "", np.asarray)

    def corrupted(self, domain: Domain, rows: np.ndarray, shift: ShiftKey, seed: int) -> np.ndarray:
        rng = np.random.default_rng([seed, round(shift[1]), *shift[0].encode()])

        def change(pixels: np.ndarray) -> np.ndarray:
            return corrupt(pixels, *shift, value_range=BYTE_RANGE, seed=int(rng.integers(2**31)))

        return self._kept(domain, rows, f"{shift[0]} {shift[1]:g}, seed {seed}", change)

    def _kept(self, domain: Domain, rows: np.ndarray, how: str, change: Callable) -> np.ndarray:
        files = [Path(self.name), *(domain.path / domain.images.names[row] for row in rows)]
        key = repr((self.name, self.shape, how, _stamps(files))).encode(errors="replace")
        if (path := self.cache / f"{hashlib.sha256(key).hexdigest()[:24]}.npy").is_file():
            return read_npy(path)
        parts = []
        with progress_bar(f"{domain.path.name} {how}", len(rows), shown=self.progress) as advance:
            for some in np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE)):
                pixels = change(domain.images.read(self.shape, some))
                parts.append(self._network.run(pixels, _BATCH_SIZE))
                advance(len(some))
        with atomic_path(path) as draft:
            np.save(draft, features := np.concatenate(parts))
        return features


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    found = [(file.resolve(), file.stat()) for file in files if file.is_file()]
    return [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in found]
