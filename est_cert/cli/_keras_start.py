"""Loading Keras without TensorFlow's notices, and with the layers that ``--import`` names."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any


def start_keras() -> None:
    """TensorFlow prints notices as it loads, which no setting turns off. Show them on failure."""
    from est_cert._base.files import scratch_folder

    with scratch_folder() as folder, (folder / "notices").open("w+b") as notices:
        sys.stderr.flush()
        standard_error = os.dup(2)
        os.dup2(notices.fileno(), 2)
        try:
            import keras

            keras.ops.add(keras.ops.zeros(1), 1)  # the first op loads more libraries
        except BaseException:
            notices.seek(0)
            os.write(standard_error, notices.read())
            raise
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)


@contextmanager
def own_layers(modules: Sequence[str]) -> Iterator[None]:
    """Run these modules. Inside the block, Keras finds what they define, registered or not."""
    if not modules:
        yield
        return
    start_keras()
    import keras

    objects = {name: value for one in modules for name, value in _defined_in(_imported(one))}
    with keras.saving.custom_object_scope(objects):
        yield


def _imported(given: str) -> ModuleType:
    path, is_file = Path(given).resolve(), given.endswith(".py")
    if is_file and not path.is_file():
        raise FileNotFoundError(f"{given} does not exist.")
    # As `python FILE` and `python -m MODULE` do, so that the module finds its neighbours.
    sys.path.insert(0, folder := str(path.parent if is_file else Path.cwd()))
    try:
        module = importlib.import_module(path.stem if is_file else given)
    except Exception as error:  # the user's code can raise anything
        raise ImportError(f"--import {given} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if is_file and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ImportError(f"Another module is named {path.stem!r} already. Rename {given}.")
    return module


def _defined_in(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Its classes and functions, but none that would replace Keras's own of the same name."""
    import keras

    package = module.__name__.partition(".")[0]
    for value in vars(module).values():
        if inspect.isclass(value) or inspect.isfunction(value):
            is_own = str(value.__module__).partition(".")[0] == package
            is_layer = inspect.isclass(value) and issubclass(value, keras.Operation)
            stock = (keras, keras.layers, keras.activations, keras.initializers, keras.regularizers)
            if (is_own or is_layer) and not any(hasattr(part, value.__name__) for part in stock):
                yield value.__name__, value
