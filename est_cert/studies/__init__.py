"""Whole jobs. Each returns a `est_cert.report.Report`, and writes it to the folder ``out``."""

from est_cert.studies._audit import audit
from est_cert.studies._certainty import certainty_study
from est_cert.studies._demo import demo
from est_cert.studies._shift import shift_study
from est_cert.studies._train_job import train_and_calibrate

__all__ = ["audit", "certainty_study", "demo", "shift_study", "train_and_calibrate"]
