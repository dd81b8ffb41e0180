"""Trustworthy confidence for Keras image classifiers, also when the images change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from est_cert._version import VERSION as __version__

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel, load
    from est_cert.studies._audit import audit

__all__ = ["CalibratedModel", "__version__", "audit", "load"]

# Resolved on first use, so that the array modules and `est-cert --help` never load Keras.
_HOMES = {"CalibratedModel": "model", "load": "model", "audit": "studies._audit"}
_SUBPACKAGES = (
    "metrics calibration corruptions data plots networks methods training model studies".split()  # noqa: SIM905
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"est_cert.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"est_cert.{name}")
    raise AttributeError(f"module 'est_cert' has no attribute {name!r}")
