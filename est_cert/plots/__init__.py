"""Matplotlib pictures. Each draws on the axes or figure that it is given, or on a new one."""

from est_cert.plots._decision import decision_curve_plot
from est_cert.plots._pictures import (
    confidence_histograms,
    confidence_under_shift,
    contact_sheet,
    reliability_diagram,
    risk_coverage_plot,
)

__all__ = [
    "confidence_histograms",
    "confidence_under_shift",
    "contact_sheet",
    "decision_curve_plot",
    "reliability_diagram",
    "risk_coverage_plot",
]
