"""From a shifted batch's signs and evidence to a second opinion, which also serves later images."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from est_cert._base.features import TINY, sample_rows
from est_cert.calibration._feature_aware._batch import Batch
from est_cert.calibration._feature_aware._evidence import LEAST_ODDS, evidence_of, self_trained
from est_cert.calibration._feature_aware._geometry import Ridge, centred, level
from est_cert.calibration._feature_aware._guesses import beliefs_of, says_after, says_of
from est_cert.calibration._feature_aware._second_opinion import Head, SecondOpinion
from est_cert.calibration._feature_aware._signs import signs_of

_USELESS, _USEFUL = 0.3, 0.8  # the probe's reliance, from no trust in clusters to full trust
_LOGITS_SHARE = 0.5  # of the network's logits, which the head starts from
_HEAD_GAIN = 2.0  # which quarters the ridge's penalty
_ROWS_FOR_GAINS, _MOST_GAIN = 512, 3.0
_LEAST_SHARE, _MOST_SHARE = 0.01, 0.3  # of the belief in a later image, which its neighbours give
_COVERED = 0.3  # of a class's usual share: enough answers of it to speak for later ones
# What each worry, from 0 to 1, adds to the error of the mean confidence.
_ERRORS = {
    "constant": 0.03,
    "doubt": 0.1,
    "correction": 0.3,
    "few classes": 0.5,
    "weak features": 0.1,
}


def conclude(batch: Batch, labels: np.ndarray | None = None) -> tuple[SecondOpinion, float]:
    """And how far off its mean confidence may be, beyond chance, in 95% of batches."""
    rows, no_labels = np.arange(len(batch.top)), np.full(len(batch.top), -1)
    trained = self_trained(batch, no_labels)
    says = says_of(signs := signs_of(batch, trained))
    guesses = beliefs_of(evidence_of(batch, trained, no_labels), signs, batch.shares)
    if labels is not None:
        says, trained = says_after(says, guesses, labels), self_trained(batch, labels)
        guesses = beliefs_of(evidence_of(batch, trained, labels), signs, batch.shares)

    # With many classes and few images of each, neighbours are of other classes, and the features
    # only blur what the network knows. A mixed batch then just has its logits' mean put back.
    clustered = float(np.interp(batch.reliance, (_USELESS, _USEFUL), (0, 1)))
    guesses[0] = clustered * guesses[0]
    guesses[0] += (1 - clustered) * softmax(batch.logits + batch.recentring(), axis=1)
    beliefs = np.asarray(sum(float(say) * one for say, one in zip(says, guesses)))
    del guesses, trained  # with many classes, each is large

    plain = softmax(batch.logits, axis=1).max(axis=1)
    worries = {
        "constant": 1,
        "doubt": 1 - beliefs.max(axis=1).mean(),
        "correction": abs(np.mean(beliefs[rows, batch.top] - plain)),
        "few classes": 1 - says[0],
        "weak features": 1 - batch.first.skill,
    }
    error = float(sum(_ERRORS[name] * worry for name, worry in worries.items()))
    return _lasting(batch, beliefs, is_mixed=float(says[0])), error


def _lasting(batch: Batch, beliefs: np.ndarray, is_mixed: float) -> SecondOpinion:
    """These beliefs, with a linear head that carries them over to later images."""
    points, shares, rows = batch.points, batch.shares, sample_rows(len(beliefs), _ROWS_FOR_GAINS)
    rest = level(np.log(beliefs + LEAST_ODDS * shares)) - _LOGITS_SHARE * batch.logits
    mean, ridge = rest.mean(axis=0), Ridge(_HEAD_GAIN * centred(points))
    rest -= mean
    logits, recentring = batch.logits[rows], batch.recentring()
    # A ridge shrinks, and the more so with many classes. Each image stands in for a later one.
    gain, plain_gain, neighbours_share = _best_blend(
        ridge.left_out(rest, rows) + mean + _LOGITS_SHARE * logits,
        logits + recentring,
        batch.graph[rows] @ beliefs,
        beliefs[rows],
    )
    weights = gain * _HEAD_GAIN * ridge.coefficients(rest)
    offsets = gain * mean + plain_gain * recentring - points.mean(axis=0) @ weights
    logit_weights = np.full_like(offsets, (gain * _LOGITS_SHARE + plain_gain) / batch.temperature)
    found = np.bincount(batch.top, minlength=len(shares)) / len(points)
    # A batch of few classes may hold only mistaken answers of a class, and none of its images.
    believed = np.minimum(found, beliefs.mean(axis=0))
    answered, seen = (np.minimum(one / (_COVERED * shares), 1) for one in (found, believed))
    return SecondOpinion(
        batch.projection,
        [Head(1.0, weights, logit_weights, offsets)],
        points,
        beliefs.astype(np.float16),
        n_neighbours=batch.n_neighbours + 2,
        neighbours_share=neighbours_share,
        covered=(seen + is_mixed * (answered - seen)).astype(np.float32),
    )


def _best_blend(
    learnt: np.ndarray, plain: np.ndarray, around: np.ndarray, beliefs: np.ndarray
) -> list[float]:
    """A gain for each of two logits, and the neighbours' share, that best foretell the beliefs."""

    def loss(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        gain, plain_gain, share = numbers.tolist()
        own = softmax(gain * learnt + plain_gain * plain, axis=1)
        foretold = own + share * (around - own) + TINY
        ratios = beliefs / foretold
        pull = (1 - share) * own * (ratios - np.einsum("nk,nk->n", ratios, own)[:, None])
        slopes = np.vdot(pull, learnt), np.vdot(pull, plain), np.vdot(ratios, around - own)
        return -float(np.vdot(beliefs, np.log(foretold))) / len(own), -np.array(slopes) / len(own)

    limits = (0, _MOST_GAIN), (0, 1), (_LEAST_SHARE, _MOST_SHARE)
    return minimize(loss, (1, 0, _MOST_SHARE), jac=True, bounds=limits, tol=1e-3).x.tolist()
