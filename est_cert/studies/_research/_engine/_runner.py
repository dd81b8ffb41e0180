"""Runs tasks here or on Dask, and keeps each result the moment it is done."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.archives import read_npz
from est_cert._base.files import PathLike, atomic_path, writable_folder
from est_cert._base.process import configure_process
from est_cert._base.progress import say
from est_cert._keras.device import device_name
from est_cert.studies._research._engine._tasks import Arrays, Data, Task, execute

Finished = tuple[Task, Callable[[], Arrays]]  # calling the second gives the result, or raises


class Runner:
    """``failures`` maps the label of each task that failed, or lost an input, to the reason."""

    def __init__(
        self, cache: PathLike, scheduler: str | None = None, progress: bool = True
    ) -> None:
        self.scheduler, self.progress = scheduler, progress
        self.failures: dict[str, str] = {}
        writable_folder(cache)
        with self._pool() as pool:  # a GPU's results and times must not pass for a CPU's
            self.cache = writable_folder(Path(cache, pool.device()))

    def is_done(self, source: Task | Data) -> bool:
        return isinstance(source, Data) or self._path(source).exists()

    def result(self, source: Task | Data) -> Arrays:
        return source.arrays if isinstance(source, Data) else read_npz(self._path(source))

    def field(self, task: Task, name: str) -> np.ndarray:
        """One array of a result, without reading the others."""
        with np.load(self._path(task)) as arrays:
            return arrays[name]

    def run(self, wanted: Iterable[Task]) -> None:
        waiting: dict[str, Task] = {}
        for task in wanted:
            self._add_with_inputs(task, waiting)
        n_tasks, n_finished, started = len(waiting), 0, time.monotonic()
        if not waiting:
            return
        with self._pool() as pool:
            while True:
                ready = [
                    one for one in waiting.values() if all(map(self.is_done, one.inputs.values()))
                ]
                pool.submit([waiting.pop(task.key) for task in ready])
                if (finished := pool.next_finished()) is None:
                    break
                outcome = self._keep(*finished)
                n_finished += 1
                if self.progress:
                    minutes = (time.monotonic() - started) / 60
                    say(f"[{n_finished}/{n_tasks}, {minutes:.1f} min] {finished[0].label}{outcome}")
        self.failures.update(
            {task.label: "a task that it needs failed" for task in waiting.values()}
        )

    def _path(self, task: Task) -> Path:
        return self.cache / f"{task.key}.npz"

    def _add_with_inputs(self, source: Task | Data, waiting: dict[str, Task]) -> None:
        if isinstance(source, Task) and not self.is_done(source) and source.key not in waiting:
            for needed in source.inputs.values():
                self._add_with_inputs(needed, waiting)
            waiting[source.key] = source

    def _keep(self, task: Task, get_result: Callable[[], Arrays]) -> str:
        if self.is_done(task):
            return " (done meanwhile, by another run in this folder)"
        try:
            arrays = get_result()
        except Exception as error:  # whatever it was, the other tasks go on
            self.failures[task.label] = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            return f" FAILED: {self.failures[task.label]}"
        with atomic_path(self._path(task)) as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]
        return ""

    @contextmanager
    def _pool(self) -> Iterator["_LocalPool | _DaskPool"]:
        if self.scheduler is None:
            yield _LocalPool(self.result)
            return
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError(
                "A scheduler needs Dask. Install est_cert with its 'dask' extra."
            ) from error
        with Client(self.scheduler, set_as_default=False) as client, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            client.register_worker_callbacks(configure_process)  # before they import TensorFlow
            yield _DaskPool(client, self.result)


class _LocalPool:
    def __init__(self, load: Callable[[Task | Data], Arrays]) -> None:
        self.load = load
        self.ready: list[Task] = []

    def device(self) -> str:
        return device_name()

    def submit(self, tasks: list[Task]) -> None:
        """Newly possible tasks go first, so that one network is finished before the next starts."""
        self.ready[:0] = tasks

    def next_finished(self) -> Finished | None:
        if not self.ready:
            return None
        task = self.ready.pop(0)
        inputs = {name: self.load(source) for name, source in task.inputs.items()}
        return task, partial(execute, task.function_name, task.settings, inputs)


class _DaskPool:
    """Inputs and results travel through the scheduler, so workers need no shared disk."""

    def __init__(self, client: Any, load: Callable[[Task | Data], Arrays]) -> None:
        from distributed import as_completed

        self.client, self.load = client, load
        self.running = as_completed(loop=client.loop)
        self.tasks: dict[str, Task] = {}
        self.sent: dict[str, Any] = {}

    def device(self) -> str:
        return self.client.submit(execute, f"{__name__}:_device", {}, {}).result()["name"].item()

    def submit(self, tasks: list[Task]) -> None:
        for task in tasks:
            inputs = {name: self._sent(source) for name, source in task.inputs.items()}
            arguments = task.function_name, task.settings, inputs
            self.tasks[task.key] = task
            self.running.add(self.client.submit(execute, *arguments, key=task.key))

    def _sent(self, source: Task | Data) -> Any:
        if (key := source.key) not in self.sent:
            # A task, and not scattered data, so that it outlives the worker that holds it.
            self.sent[key] = self.client.submit(dict, self.load(source), key=f"sent-{key}")
        return self.sent[key]

    def next_finished(self) -> Finished | None:
        future = next(self.running, None)
        if future is None:
            return None
        return self.tasks.pop(future.key), partial(_collect, future)


def _device(inputs: object) -> Arrays:
    return {"name": np.array(device_name())}


def _collect(future: Any) -> Arrays:
    try:
        return future.result()
    finally:
        future.release()  # or the cluster would compute it again if its worker died
