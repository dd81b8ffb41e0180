"""Cached tasks: the unit of work in a study."""

import hashlib
import importlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.files import to_json
from est_cert._base.version import VERSION

Arrays = dict[str, np.ndarray]

# Keras's dtype policy is global, and a task fills its device, so a process runs one at a time.
_ONE_AT_A_TIME = threading.Lock()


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

    @property
    def function_name(self) -> str:
        return f"{self.function.__module__}:{self.function.__name__}"

    @cached_property
    def key(self) -> str:
        import keras

        libraries = [VERSION, metadata.version("keras"), keras.backend.backend()]
        libraries += [_digest_of(pattern) for pattern in self.code]
        inputs = {name: source.key for name, source in self.inputs.items()}
        description = json.dumps(
            [self.function.__name__, self.settings, inputs, libraries], sort_keys=True
        )
        return f"{self.function.__name__}-{hashlib.sha256(description.encode()).hexdigest()[:24]}"


@cache
def _digest_of(pattern: str) -> str:
    files = sorted(Path(__file__).parents[3].glob(pattern))
    assert files, f"{pattern} matches no source file, so its edits would go unnoticed"
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def execute(function_name: str, settings: Mapping[str, Any], inputs: dict[str, Arrays]) -> Arrays:
    module, name = function_name.split(":")
    with _ONE_AT_A_TIME:
        return getattr(importlib.import_module(module), name)(inputs, **settings)


def as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def pack(figures: Any) -> Arrays:
    return {"json": as_array(to_json(figures).encode())}


def unpack(arrays: Arrays) -> Any:
    return json.loads(arrays["json"].tobytes())
