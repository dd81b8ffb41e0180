"""What a job leaves in its folder: results.json, report.html, CSV tables and pictures."""

from est_cert.report._parts import Number, Picture, Section, Table, Thumbnail
from est_cert.report._report import Report

__all__ = ["Number", "Picture", "Report", "Section", "Table", "Thumbnail"]
