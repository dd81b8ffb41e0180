"""The one list of calibrators, from the simplest to the most involved.

It feeds `CalibratedModel`, the command line, the audit, saved files and the contract test.
"""

from pkgutil import resolve_name

from est_cert.calibration._base import Calibrator

_HOMES = (
    "_temperature:TemperatureScaling",
    "_histogram:IsotonicCalibration",
    "_histogram:HistogramBinning",
    "_temperature:PlattScaling",
    "_dirichlet:VectorScaling",
    "_dirichlet:DirichletCalibration",
    "_feature_aware._calibrator:FeatureAwareCalibration",
    "_histogram:SurrogateCalibration",
    "_shift_aware._calibrator:ShiftAwareCalibration",
)

CALIBRATORS: dict[str, type[Calibrator]] = {
    kind.key: kind for kind in (resolve_name(f"est_cert.calibration.{home}") for home in _HOMES)
}
"""Each calibrator's class, by the name that ``method`` and ``--calibration`` take."""
