"""How far one network's training has come, and the file from which it resumes."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from est_cert._base.files import PathLike, atomic_path, writable_folder
from est_cert._keras.seeding import resolve_seed

Values = list[np.ndarray]


@dataclass
class Progress:
    epoch: int = 0  # the next to run
    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    latest: Values = field(default_factory=list)  # the network's variables, then the optimizer's
    best: Values = field(default_factory=list)  # the network's, at the lowest validation loss
    swag: Values = field(default_factory=list)

    @property
    def epochs_since_best(self) -> int:
        return len(self.validation_losses) - 1 - int(np.argmin(self.validation_losses))

    def write(self, path: Path) -> None:
        arrays = {name: np.array(getattr(self, name)) for name in _RECORDS} | {
            f"{name}/{index}": value
            for name in _LISTS
            for index, value in enumerate(getattr(self, name))
        }
        with atomic_path(path) as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]

    @classmethod
    def read(cls, path: Path) -> "Progress":
        with np.load(path) as file:
            records = {name: file[name].tolist() for name in _RECORDS}
            lists = {
                name: [file[key] for key in file.files if key.startswith(f"{name}/")]
                for name in _LISTS
            }
        return cls(**records, **lists)  # type: ignore[arg-type]


_RECORDS, _LISTS = ("epoch", "losses", "validation_losses"), ("latest", "best", "swag")


def lasting_seed(checkpoint_dir: PathLike | None, seed: int | None) -> int:
    """An unseeded run must draw the same seed when it resumes."""
    if checkpoint_dir is None:
        return resolve_seed(seed)
    record = writable_folder(checkpoint_dir) / "seed.txt"
    if seed is None and not record.exists():
        with atomic_path(record) as draft:
            draft.write_text(str(resolve_seed(None)))
    return int(record.read_text()) if seed is None else resolve_seed(seed)
