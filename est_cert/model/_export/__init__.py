"""Every format goes out here: see the table in _formats.py."""

from est_cert.model._export._deployment import deployable_model
from est_cert.model._export._formats import export_model

__all__ = ["deployable_model", "export_model"]
