"""Running one command, and turning a mistake into one line."""

import errno
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from est_cert._base.arguments import FLAGS
from est_cert._base.process import configure_process
from est_cert._base.progress import one_line, say
from est_cert.cli._keras_start import own_layers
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
    run, imports = options.pop("run"), options.pop("import_modules", ())
    configure_process()
    spelling = FLAGS.set(options.pop("parser").flags())
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            with own_layers(imports):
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
