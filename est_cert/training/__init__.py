"""Seeded training of networks, ensembles and SWAG, and calibration metrics for ``compile``."""

from est_cert.training._ensemble import train_ensemble
from est_cert.training._fitter import train, train_swag
from est_cert.training._keras_metrics import BrierScore, ExpectedCalibrationError
from est_cert.training._recipe import Recipe

__all__ = [
    "BrierScore",
    "ExpectedCalibrationError",
    "Recipe",
    "train",
    "train_ensemble",
    "train_swag",
]
