"""Whole jobs. Each returns a `est_cert.report.Report`, and writes it to the folder ``out``."""

from est_cert.studies._audit._job import audit
from est_cert.studies._demo import demo
from est_cert.studies._monitor._job import monitor
from est_cert.studies._research._certainty._job import certainty_study
from est_cert.studies._research._natural._job import natural_study
from est_cert.studies._research._shift._job import shift_study
from est_cert.studies._train._job import train_and_calibrate

__all__ = [
    "audit",
    "certainty_study",
    "demo",
    "monitor",
    "natural_study",
    "shift_study",
    "train_and_calibrate",
]
