"""Matplotlib pictures. Each draws on the axes or figure that it is given, or on a new one."""

from est_cert.plots._curves import reliability_diagram, risk_coverage_plot
from est_cert.plots._shift import confidence_histograms, confidence_under_shift, contact_sheet

__all__ = [
    "confidence_histograms",
    "confidence_under_shift",
    "contact_sheet",
    "reliability_diagram",
    "risk_coverage_plot",
]
