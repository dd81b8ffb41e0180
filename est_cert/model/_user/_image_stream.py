"""Training needs these too, so they live in ``_keras``."""

from est_cert._keras.image_stream import ImageStream

__all__ = ["ImageStream"]
