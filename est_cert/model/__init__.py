"""The wrapper around a trained classifier: fit, predict, save and deploy."""

from est_cert.model._calibrated import CalibratedModel
from est_cert.model._loading import load

__all__ = ["CalibratedModel", "load"]
