"""The training job's folder, which holds one whole run and never a mix of two."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from est_cert._base.files import PathLike, writable_file, writable_folder
from est_cert._base.progress import say

_ONLY_OF_SOME_RUNS = ("network.keras", "network.estcert", "model.estcert", "split.csv")


@contextmanager
def staged_run(out: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield a folder whose files move to ``out`` if the block succeeds, and one for checkpoints."""
    folder = writable_folder(out)
    checkpoints = folder / ".checkpoints"
    shutil.rmtree(stage := checkpoints / "run", ignore_errors=True)
    try:
        yield stage, checkpoints
        _publish(stage, folder)
    except BaseException:
        for network in stage.glob("network.*"):
            say(f"The trained network is kept as {network}.")
        with suppress(OSError):
            checkpoints.rmdir()  # if it is empty
        raise
    shutil.rmtree(checkpoints, ignore_errors=True)


def _publish(stage: Path, folder: Path) -> None:
    # Every target is checked before the first file moves.
    made = [file for file in stage.rglob("*") if file.is_file()]
    moves = {file: writable_file(folder / file.relative_to(stage)) for file in made}
    stale = [n for n in _ONLY_OF_SOME_RUNS if (folder / n).is_file() and not (stage / n).exists()]
    moves |= {folder / name: writable_file(folder / "earlier" / name) for name in stale}
    for source, target in moves.items():
        source.replace(target)
    if stale:
        say(f"Moved an earlier run's {', '.join(stale)} to {folder / 'earlier'}.")
