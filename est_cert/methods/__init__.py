"""Predictors that average many versions of a network. None alters the models that it is given."""

from est_cert.methods._ensemble import DeepEnsemble
from est_cert.methods._laplace import LastLayerLaplace
from est_cert.methods._layer_sampling import MCDropout, VariationalModel
from est_cert.methods._predictor import Predictor
from est_cert.methods._swag import SWAG, SWAGPosterior, SWAGSchedule
from est_cert.methods._swag_model import SWAGModel

__all__ = [
    "SWAG",
    "DeepEnsemble",
    "LastLayerLaplace",
    "MCDropout",
    "Predictor",
    "SWAGModel",
    "SWAGPosterior",
    "SWAGSchedule",
    "VariationalModel",
]
