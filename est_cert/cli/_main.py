"""Running one command, and turning a mistake into one line.

Keras is loaded without TensorFlow's notices, and with the layers that ``--import`` names.
"""

import errno
import importlib
import inspect
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from est_cert._base.arguments import FLAGS
from est_cert._base.commands import IMPORTS
from est_cert._base.process import configure_process
from est_cert._base.progress import one_line, say
from est_cert.cli._parser import build_parser

_USER_MISTAKE, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. EST_CERT_DEBUG=1 shows errors' tracebacks.

    Parameters
    ----------
    arguments : list of str, default those of the process

    Returns
    -------
    int
        The exit status, which is 2 after a user's mistake.

    Examples
    --------
    >>> main(["evaluate", "missing.csv"])
    2
    """
    options = vars(build_parser().parse_args(arguments))
    run, parser = options.pop("run"), options.pop("parser")
    configure_process()
    spelling = FLAGS.set(parser.flags())
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            if (command := parser.prog.split()[1]) != "evaluate" or "data" in options:
                # Only here, since it loads scikit-learn, which a table of predictions is spared.
                from est_cert.cli._checks import check_before_keras

                check_before_keras(command, options)
            with own_layers(options.pop("import_modules", ())):
                return resolve_name(run)(**options) or 0
        except BrokenPipeError:  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except Exception as error:
            message = _message_for(error)
            if os.environ.get("EST_CERT_DEBUG") or message is None:
                raise
            say(f"est-cert: error: {one_line(message)}")
            return _USER_MISTAKE
        except KeyboardInterrupt:
            say("est-cert: interrupted.")
            return _INTERRUPTED
        finally:
            FLAGS.reset(spelling)


def _message_for(error: Exception) -> str | None:
    """None for what is our fault, and so deserves its traceback."""
    # By name, since TensorFlow's and JAX's errors can't be imported cheaply.
    on_device = "ResourceExhausted" in type(error).__name__ or "RESOURCE_EXHAUSTED" in str(error)
    if isinstance(error, MemoryError) and "keras" not in sys.modules:
        return "Out of memory for this table. Close other programs, or give a part of its rows."
    if on_device or isinstance(error, MemoryError):
        has_batch_size = ("batch_size", None) in FLAGS.get()
        remedy = "Lower --batch-size" if has_batch_size else "Use smaller images or a smaller model"
        advice = " If the GPU is full, set CUDA_VISIBLE_DEVICES=-1 to run on the CPU." * on_device
        return f"Out of memory. {remedy}, or close other programs.{advice}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        place = error.filename or f"standard output, or to {tempfile.gettempdir()}"
        return f"There is no room to write to {place}: {error.strerror}."
    return str(error) if isinstance(error, ValueError | OSError | ImportError) else None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"est-cert: warning: {one_line(message)}")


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
    token = IMPORTS.set(modules)
    try:
        with keras.saving.custom_object_scope(objects):
            yield
    finally:
        IMPORTS.reset(token)


def _imported(given: str) -> ModuleType:
    path, is_file = Path(given).resolve(), given.endswith(".py")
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
