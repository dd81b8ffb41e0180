"""A study's tasks. They run here or on Dask, and each result is kept the moment it is done."""

import hashlib
import json
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.archives import read_npz
from est_cert._base.files import PathLike, atomic_path, to_json, writable_folder
from est_cert._base.process import configure_process
from est_cert._base.progress import say
from est_cert._base.version import VERSION
from est_cert._keras.device import device_name

Arrays = dict[str, np.ndarray]

# Keras's dtype policy is global, and a task fills its device, so a process runs one at a time.
_ONE_AT_A_TIME = threading.Lock()
Finished = tuple["Task", Callable[[], Arrays]]  # calling the second gives the result, or raises


@dataclass(frozen=True, eq=False)
class Data:
    """Arrays that tasks take as an input. They are known by their content, or by ``identity``."""

    arrays: Arrays
    identity: str | None = None

    @cached_property
    def key(self) -> str:
        if self.identity:
            return f"data-{self.identity[:24]}"
        digest = hashlib.sha256()
        for name, array in sorted(self.arrays.items()):
            digest.update(repr((name, array.dtype.str, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return f"data-{digest.hexdigest()[:24]}"


@dataclass(frozen=True, eq=False)
class Task:
    """``function(inputs, **settings)`` gives arrays, and may depend on nothing else."""

    label: str
    function: Callable[..., Arrays]
    settings: Mapping[str, Any] = field(default_factory=dict)  # must fit in JSON
    inputs: Mapping[str, "Task | Data"] = field(default_factory=dict)
    code: Sequence[str] = ()  # patterns of source files, whose edits make the result stale

    @cached_property
    def key(self) -> str:
        libraries = [VERSION, metadata.version("keras"), keras.backend.backend()]
        libraries += [_digest_of(pattern) for pattern in self.code]
        inputs = {name: source.key for name, source in self.inputs.items()}
        description = json.dumps(
            [self.function.__name__, self.settings, inputs, libraries], sort_keys=True
        )
        return f"{self.function.__name__}-{hashlib.sha256(description.encode()).hexdigest()[:24]}"


@cache
def _digest_of(pattern: str) -> str:
    files = sorted(Path(__file__).parents[2].glob(pattern))
    assert files, f"{pattern} matches no source file, so its edits would go unnoticed"
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _execute(
    function: Callable[..., Arrays], settings: Mapping[str, Any], inputs: dict[str, Arrays]
) -> Arrays:
    with _ONE_AT_A_TIME:
        return function(inputs, **settings)


def pack(figures: Any) -> Arrays:
    return {"json": np.frombuffer(to_json(figures).encode(), np.uint8)}


def unpack(arrays: Arrays) -> Any:
    return json.loads(arrays["json"].tobytes())


class Runner:
    """``failures`` maps the label of each task that failed, or lost an input, to the reason."""

    def __init__(
        self, cache: PathLike, scheduler: str | None = None, progress: bool = True
    ) -> None:
        self.scheduler, self.progress = scheduler, progress
        self.failures: dict[str, str] = {}
        writable_folder(cache)
        if scheduler is None:
            device = device_name()
        else:
            with _client_of(scheduler) as client:
                device = client.submit(device_name).result()
        self.cache = writable_folder(Path(cache, device))  # a GPU's times must not pass for a CPU's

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
        n_tasks, started = len(waiting), time.monotonic()
        run_all = self._run_here if self.scheduler is None else self._run_on_dask
        for count, (task, get_result) in enumerate(run_all(waiting), 1):
            outcome = self._keep(task, get_result)
            if self.progress:
                minutes = (time.monotonic() - started) / 60
                say(f"[{count}/{n_tasks}, {minutes:.1f} min] {task.label}{outcome}")
        self.failures |= {task.label: "a task that it needs failed" for task in waiting.values()}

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

    def _take_ready(self, waiting: dict[str, Task]) -> list[Task]:
        ready = [key for key, one in waiting.items() if all(map(self.is_done, one.inputs.values()))]
        return [waiting.pop(key) for key in ready]

    def _run_here(self, waiting: dict[str, Task]) -> Iterator[Finished]:
        """Newly possible tasks go first, so that one network is finished before the next starts."""
        ready: list[Task] = []
        while ready := self._take_ready(waiting) + ready:
            task = ready.pop(0)
            inputs = {name: self.result(source) for name, source in task.inputs.items()}
            yield task, partial(_execute, task.function, task.settings, inputs)

    def _run_on_dask(self, waiting: dict[str, Task]) -> Iterator[Finished]:
        """Inputs and results travel through the scheduler, so workers need no shared disk."""
        with _client_of(str(self.scheduler)) as client:
            from distributed import as_completed

            running, tasks, sent = as_completed(loop=client.loop), dict(waiting), {}
            while (ready := self._take_ready(waiting)) or not running.is_empty():
                for task in ready:
                    for source in task.inputs.values():
                        # A task, and not scattered data, outlives the worker that holds it.
                        if (key := source.key) not in sent:
                            sent[key] = client.submit(dict, self.result(source), key=f"sent-{key}")
                    inputs = {name: sent[source.key] for name, source in task.inputs.items()}
                    arguments = task.function, task.settings, inputs
                    running.add(client.submit(_execute, *arguments, key=task.key))
                future = next(running)
                yield tasks[future.key], future.result
                future.release()  # or the cluster would compute it again if its worker died


@contextmanager
def _client_of(scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        advice = "Install est_cert with its 'dask' extra."
        raise ImportError(f"A scheduler needs Dask. {advice}") from error
    with Client(scheduler, set_as_default=False) as client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        client.register_worker_callbacks(configure_process)  # before they import TensorFlow
        yield client
