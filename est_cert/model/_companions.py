"""What a fit makes beside the calibrator: prediction sets, and the detector of foreign images."""

from dataclasses import replace

import numpy as np
from sklearn.base import clone

from est_cert._base.arguments import option
from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import ConformalSets, ForeignDetector

_FEWEST_IMAGES = 5
_CAUSES = "the head is multi-label, the images had weights, or est_cert 0.1 saved the model"


class FeatureSample:
    """Takes the features out of a pass, and holds those of a bounded random sample of its rows.

    The detector's threshold is cross-validated, so its summary can't be added up row by row.
    """

    def __init__(self, detector: ForeignDetector, keeps_features: bool) -> None:
        self.detector, self.keeps_features = detector, keeps_features
        self.outputs: Outputs | None = None
        self.rows, self._lots, self._n_seen = np.empty(0, int), np.empty(0), 0
        self._rng = np.random.default_rng(0)

    def __call__(self, outputs: Outputs) -> Outputs:
        if not outputs.features:
            return outputs
        rows = np.append(self.rows, self._n_seen + np.arange(len(outputs)))
        lots = np.append(self._lots, self._rng.random(len(outputs)))
        won = np.sort(np.argsort(lots)[: self.detector._sample_size(outputs.n_classes)])
        both = outputs if self.outputs is None else Outputs.joined([self.outputs, outputs])
        self.outputs, self.rows, self._lots = both[won], rows[won], lots[won]
        self._n_seen += len(outputs)
        return outputs if self.keeps_features else replace(outputs, features=())

    def fitted_detector(self, scored: Scored) -> ForeignDetector | None:
        if self.outputs is None or len(self.rows) < _FEWEST_IMAGES or not _is_plain(scored):
            return None
        return self.detector.fit(self.outputs, scored.labels[self.rows])


def fit_sets(scored: Scored, settings: ConformalSets | None) -> ConformalSets | None:
    if not _is_plain(scored):
        return None
    sets = ConformalSets() if settings is None else clone(settings)
    return sets.set_params(from_logits=scored.clean.are_logits).fit(scored.clean, scored.labels)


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
