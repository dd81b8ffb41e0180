"""What a fit makes beside the calibrator: prediction sets, and the detector of foreign images."""

from dataclasses import replace

import numpy as np
from sklearn.base import clone

from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import ConformalSets, ForeignDetector

_FEWEST_IMAGES = 5
_CAUSES = "the head is multi-label, the images had weights, or est_cert 0.1 saved the model"


def fit_sets(scored: Scored, settings: ConformalSets | None) -> ConformalSets | None:
    if not _is_plain(scored):
        return None
    sets = ConformalSets() if settings is None else clone(settings)
    return sets.set_params(from_logits=scored.clean.are_logits).fit(scored.clean, scored.labels)


def fit_detector(scored: Scored, false_alarms: float) -> ForeignDetector | None:
    if not (_is_plain(scored) and scored.clean.features and len(scored.labels) >= _FEWEST_IMAGES):
        return None
    return ForeignDetector(false_alarms=false_alarms).fit(scored.clean, scored.labels)


def _is_plain(scored: Scored) -> bool:
    return not scored.clean.multi_label and (scored.weights is None or not np.ptp(scored.weights))


def required_sets(sets: ConformalSets | None) -> ConformalSets:
    if sets is None:
        raise ValueError(f"This model has no prediction sets: {_CAUSES}.")
    return sets


def required_detector(detector: ForeignDetector | None) -> ForeignDetector:
    if detector is None:
        raise ValueError(
            f"This model can't tell foreign images: {_CAUSES}; or the fit had under "
            f"{_FEWEST_IMAGES} images; or the network's features can't be read, and it needs a "
            f"{option('witness')}."
        )
    return detector


def digest(outputs: Outputs, detector: ForeignDetector | None, keeps_features: bool) -> Outputs:
    """Features can be a thousand times the size of the scores, so they go once they are used."""
    if detector is not None:
        outputs = replace(outputs, foreignness=detector.foreignness(outputs))
    return outputs if keeps_features else replace(outputs, features=())
