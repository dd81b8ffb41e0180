"""Training needs these too, so they live in ``_keras``."""

from est_cert._keras.pixel_scales import preprocessing_for, shape_to_read

__all__ = ["preprocessing_for", "shape_to_read"]
