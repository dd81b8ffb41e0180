"""The ``est-cert`` command."""

from est_cert.cli._main import main

__all__ = ["main"]
