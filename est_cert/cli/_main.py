"""Running one command, and turning a mistake into one line."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from est_cert._base.options import FLAGS
from est_cert._base.process import configure_process
from est_cert._base.progress import one_line, say
from est_cert.cli._parser import build_parser
from est_cert.cli._quiet_import import import_keras_quietly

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
    module, function = options.pop("run").split(":")
    configure_process()
    spelling = FLAGS.set(options.pop("parser").flags())
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            if module != "_evaluate":
                import_keras_quietly()
            return getattr(import_module(f"est_cert.cli.{module}"), function)(**options) or 0
        except BrokenPipeError:  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (ValueError, OSError, ImportError, MemoryError) as error:
            if os.environ.get("EST_CERT_DEBUG"):
                raise
            say(f"est-cert: error: {one_line(error)}")
            return _USER_MISTAKE
        except KeyboardInterrupt:
            say("est-cert: interrupted.")
            return _INTERRUPTED
        finally:
            FLAGS.reset(spelling)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"est-cert: warning: {one_line(message)}")
