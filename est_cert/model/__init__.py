"""The wrapper around a trained classifier, and the way in for users' models and files."""

from est_cert._base.saving import load
from est_cert.model._calibrated import CalibratedModel
from est_cert.model._passes import observe_files
from est_cert.model._user._job import UserJob

__all__ = ["CalibratedModel", "UserJob", "load", "observe_files"]
