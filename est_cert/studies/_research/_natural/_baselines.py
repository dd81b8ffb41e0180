"""Published ways to allow for a shift without labels, from the network's scores alone."""

import numpy as np
from scipy.optimize import brentq, linear_sum_assignment
from scipy.special import expit, logit

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import TemperatureScaling

BLEND = 0.65  # an image's own share of a blend, as in PseudoCal's code
_MOST_TRANSPORTED = 2000  # at once, since the time grows with the cube
_MARGIN = 1e-6


class Thresholds:
    """Estimates of accuracy: the share of a batch that passes a threshold on some score.

    The threshold lets through as many held-out images as the network gets right. Both start from
    temperature scaling, as their papers do.
    """

    def __init__(self, held_out: Scored) -> None:
        outputs, self._labels = held_out.clean, np.sort(held_out.labels)
        self._scaling = TemperatureScaling(from_logits=True).fit(outputs, held_out.labels)
        error_rate = np.mean(outputs.top != held_out.labels)
        self._least_confidence = np.quantile(self._scaling.predict_confidence(outputs), error_rate)
        self._least_transported = np.quantile(self._transported(outputs), error_rate)

    def atc(self, batch: Outputs) -> float:
        """Garg et al., "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance"."""
        return float(np.mean(self._scaling.predict_confidence(batch) >= self._least_confidence))

    def cott(self, batch: Outputs) -> float:
        """Lu et al., "Characterizing Out-of-Distribution Error via Optimal Transport"."""
        return float(np.mean(self._transported(batch) >= self._least_transported))

    def confidence(self, batch: Outputs, accuracy: float) -> np.ndarray:
        """Neither paper gives one. This is temperature scaling's, with its odds scaled to agree."""
        log_odds = logit(self._scaling.predict_confidence(batch))
        wanted = np.clip(accuracy, _MARGIN, 1 - _MARGIN)
        return expit(log_odds + brentq(lambda by: expit(log_odds + by).mean() - wanted, -60, 60))

    def _transported(self, batch: Outputs) -> np.ndarray:
        """Each image's probability for the class that it gets under the held-out class shares.

        One minus that is the paper's cost of moving the image's row to that class's one-hot row.
        """
        proba, found = self._scaling.predict_proba(batch), []
        n_parts = -(-len(proba) // _MOST_TRANSPORTED)
        for part in (proba[first::n_parts] for first in range(n_parts)):
            places = (np.arange(len(part)) + 0.5) * len(self._labels) / len(part)
            gains = part[:, self._labels[places.astype(int)]]
            found.append(gains[linear_sum_assignment(gains, maximize=True)])
        return np.concatenate(found)


def blended(rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
    return BLEND * rows + (1 - BLEND) * partners


def pseudocal(batch: Outputs, blends: Outputs) -> np.ndarray:
    """The confidence at a temperature that is fitted to blends of each image and the one before.

    Hu et al., "Pseudo-Calibration: Improving Predictive Uncertainty Estimation in Domain
    Adaptation". A blend is labelled with its main image's predicted class, and counts only if the
    other's differs.
    """
    differ = batch.top != np.roll(batch.top, 1)
    if differ.sum() < 2:
        return 1 - batch.doubt()
    scaling = TemperatureScaling(from_logits=True).fit(blends[differ], batch.top[differ])
    return scaling.predict_confidence(batch)
