"""What a job leaves in its folder: results.json, report.html, CSV tables and pictures."""

from est_cert.report._report import Commands, Number, Picture, Report, Section, Table, Thumbnail

__all__ = ["Commands", "Number", "Picture", "Report", "Section", "Table", "Thumbnail"]
