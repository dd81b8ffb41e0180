"""Signs of a shift that leaves the confidence as it was, which the accuracy's interval heeds."""

from dataclasses import replace

import numpy as np

from est_cert._base.features import TINY
from est_cert._base.outputs import Outputs
from est_cert.calibration import AccuracyEstimate, Calibrator, ForeignDetector

_BY_CHANCE = 2.5  # standard errors; at one more, the signs count in full
_PER_FOREIGNNESS = 0.1  # the accuracy that may be lost for each standard deviation of it
_WITHOUT_FEATURES = 1.5  # the other sign then counts for more


def class_shares(calibrator: Calibrator, outputs: Outputs) -> np.ndarray:
    """(K,), of each predicted class; or (L,), of each label of a multi-label head."""
    predicted = calibrator.predict(outputs)
    if outputs.multi_label:
        return predicted.mean(axis=0)
    return np.bincount(predicted, minlength=outputs.n_classes) / len(predicted)


def widened(
    estimate: AccuracyEstimate,
    outputs: Outputs,
    calibrator: Calibrator,
    shares: np.ndarray,
    detector: ForeignDetector | None,
) -> AccuracyEstimate:
    """Each sign is a change of accuracy that the mean confidence may have missed, and its noise."""
    new, sizes = class_shares(calibrator, outputs), np.array([calibrator.n_rows_, len(outputs)])
    pooled = np.average([shares, new], axis=0, weights=sizes)
    spreads = np.sqrt(pooled * (1 - pooled) * np.sum(1 / sizes))
    # Every answer that went to another class may be a mistake. By chance, a class's share moves by
    # a half-normal amount; and the variance doubles, since what one class gains another loses.
    moved = max(0.0, np.sum(np.abs(new - shares) - np.sqrt(2 / np.pi) * spreads))
    noise = np.sqrt(2 * (1 - 2 / np.pi) * spreads @ spreads)
    signs = [np.array([moved, noise]) / (len(shares) if outputs.multi_label else 2)]
    if detector is None or outputs.foreignness is None:
        signs[0] *= _WITHOUT_FEATURES
    else:
        usual = detector.ordinary_
        move = abs(outputs.foreignness.mean() - usual.mean()) / (usual.std() + TINY)
        signs += [_PER_FOREIGNNESS * np.array([move, np.sqrt(1 / len(usual) + 1 / len(outputs))])]
    changes, noises = np.transpose(signs)
    reach = float(np.clip(np.max(changes / (noises + TINY)) - _BY_CHANCE, 0, 1) * changes.sum())
    return replace(
        estimate, low=max(0.0, estimate.low - reach), high=min(1.0, estimate.high + reach)
    )
