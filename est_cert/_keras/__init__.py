"""Shared and private: inference, graph surgery and model files."""

from est_cert._keras._loading import model_entries  # lets saved files hold Keras models

__all__ = ["model_entries"]
