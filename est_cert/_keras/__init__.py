"""Shared and private: inference, graph surgery and model files."""

from est_cert._keras._loading import keras_files  # lets saved files hold Keras models

__all__ = ["keras_files"]
