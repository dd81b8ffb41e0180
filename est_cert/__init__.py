"""Trustworthy confidence for Keras image classifiers, also when the images change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from est_cert._base.version import VERSION as __version__

if TYPE_CHECKING:
    from est_cert._base.saving import load
    from est_cert.model import CalibratedModel
    from est_cert.studies import audit, monitor

__all__ = ["CalibratedModel", "__version__", "audit", "load", "monitor"]

# Resolved on first use, so that the array modules and `est-cert --help` never load Keras.
_HOMES = {
    "CalibratedModel": "model",
    "load": "_base.saving",
    "audit": "studies",
    "monitor": "studies",
}
_SUBPACKAGES = (
    *("metrics", "calibration", "corruptions", "data", "plots"),
    *("networks", "methods", "training", "model", "report", "studies", "cli"),
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"est_cert.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"est_cert.{name}")
    raise AttributeError(f"module 'est_cert' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
