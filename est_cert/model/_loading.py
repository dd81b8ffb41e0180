"""Opening saved files."""

from collections.abc import Mapping
from typing import Any

from est_cert._files import PathLike
from est_cert.calibration import CALIBRATORS
from est_cert.calibration._batch_reading import ExpectedBatch
from est_cert.calibration._histogram import DoubtHistogram
from est_cert.calibration._regime_gate import RegimeGate
from est_cert.calibration._shift_evidence import CleanReference
from est_cert.calibration._shift_experts import Adaptation, Experts
from est_cert.methods import DeepEnsemble, MCDropout, SWAGModel, SWAGPosterior, VariationalModel
from est_cert.methods._archive import read_archive
from est_cert.model._calibrated import CalibratedModel
from est_cert.model._image_temperature import ImageTemperature

_PREDICTORS = (DeepEnsemble, MCDropout, SWAGModel, VariationalModel)
_SHIFT_AWARE = (CleanReference, ExpectedBatch, Experts, RegimeGate, Adaptation, ImageTemperature)
_PARTS = (SWAGPosterior, DoubtHistogram, *_SHIFT_AWARE, *CALIBRATORS.values())
_CLASSES = {kind.__name__: kind for kind in (CalibratedModel, *_PREDICTORS, *_PARTS)}


def load(path: PathLike, *, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Open what a `CalibratedModel` or a predictor of `est_cert.methods` saved.

    Nothing is unpickled, and Keras's safe mode stays on. ``custom_objects`` names any layers
    of your own, as in ``keras.saving.load_model``.
    """
    return read_archive(path, _CLASSES, custom_objects)
