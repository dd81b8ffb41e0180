"""What a clinical reader expects: a binary model's figures, and results by site."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_fraction, check_number
from est_cert._base.events import against_the_rest, checked, checked_outcomes, events
from est_cert._base.groups import (
    Groups,
    check_groups,
    groups_of,
    numbered_groups,
    rate_bounds,
    sums_of,
    tally,
    worth_of,
)
from est_cert._base.inputs import COARSEST_STEP, smallest_positive
from est_cert._base.logistic import fit_line

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = np.full(3, np.nan)


def calibration_line(y_true: ArrayLike, y_proba: ArrayLike) -> tuple[float, float]:
    """The logistic regression of the outcome on the stated log odds (Cox's calibration line).

    Parameters
    ----------
    y_true, y_proba : arrays of N rows
        Two classes are judged on class 1, and more on the top label. A probability of exactly 0
        or 1 is taken to lie halfway to the nearest other one.

    Returns
    -------
    slope, intercept : float
        1 and 0 if calibrated. A slope under 1 is overconfident.

    Examples
    --------
    >>> np.round(calibration_line([0, 1] + [0, 1, 1, 1], [0.5] * 2 + [0.9] * 4), 2) + 0
    array([0.5, 0. ])
    """
    labels, proba = checked(y_true, y_proba)
    happened, stated = events(labels, proba[:, 1] if proba.shape[1:] == (2,) else proba)
    if not _overlap(happened, odds := _log_odds(stated)):
        raise ValueError(
            "The calibration line has no finite slope: it needs both outcomes, with probabilities "
            "that overlap. Give more rows."
        )
    return fit_line(odds, happened)


def summarize_binary(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    threshold: float = 0.5,
    positive: int | str = 1,
    prevalence: float | None = None,
    groups: ArrayLike | None = None,
    level: float = 0.95,
) -> "pd.DataFrame":
    """Sensitivity, specificity, predictive values, AUROC and `calibration_line`, with intervals.

    The intervals are exact binomial ones for the rates, DeLong's on the log odds for the AUROC, and
    Wald's for the line.

    Parameters
    ----------
    y_true, y_proba, positive, groups : arrays and options
        As in `operating_point`.
    threshold : float, default=0.5
        A row is flagged from this score on. Choose it on other rows.
    prevalence : float, optional
        For the predictive values. None means that of these rows.
    level : float, default=0.95

    Returns
    -------
    DataFrame
        Rows sensitivity, specificity, ppv, npv, auroc, slope and intercept; columns value, low and
        high. What the rows leave undefined is NaN.

    Examples
    --------
    >>> summarize_binary([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9]).loc["auroc", "value"].item()
    0.75
    """
    import pandas as pd

    is_positive, scores, _ = against_the_rest(y_true, y_proba, positive)
    units, tail = check_groups(groups, len(scores)), (1 - check_fraction("level", level)) / 2
    is_flagged = scores >= check_number("threshold", threshold)
    is_right, figures = is_flagged == is_positive, {}
    among = (is_positive, ~is_positive, is_flagged, ~is_flagged)
    for name, rows in zip(("sensitivity", "specificity", "ppv", "npv"), among):
        sums = tally(is_right[rows], groups_of(rows, units))
        figures[name] = np.r_[sums[0] / sums[1], rate_bounds(sums, tail)] if sums[1] else _UNKNOWN
    if prevalence is not None:
        odds = check_fraction("prevalence", prevalence) / (1 - prevalence)
        odds *= np.sum(~is_positive) / np.sum(is_positive)
        for name, factor in (("ppv", odds), ("npv", 1 / odds)):
            figures[name] = figures[name] * factor / (1 + figures[name] * (factor - 1))
    figures["auroc"] = _auroc(is_positive, scores, units, tail)
    figures["slope"], figures["intercept"] = _line(is_positive, _log_odds(scores), units, tail)
    return pd.DataFrame(figures, ["value", "low", "high"]).T


def summarize_sites(
    correct: ArrayLike,
    confidence: ArrayLike,
    sites: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    level: float = 0.95,
) -> "pd.DataFrame":
    """Each site's accuracy, and whether it falls short by more than chance.

    Parameters
    ----------
    correct, confidence : arrays of shape (N,)
        As in `risk_coverage_curve`.
    sites : array of shape (N,)
        Each row's hospital, camera or other source.
    groups : array of shape (N,), optional
        Each row's patient or other unit. Groups are then counted.
    level : float, default=0.95
        Of each interval; and the chance of no false alarm at all, however many sites there are.

    Returns
    -------
    DataFrame
        A row for each site: those with an alarm first, and then from the lowest accuracy. Columns
        rows, accuracy, low, high, confidence (the mean), and the alarms: worse (than the other
        sites together) and overconfident.

    Examples
    --------
    >>> correct, sites = [1] * 130 + [0] * 70, ["north"] * 100 + ["south"] * 100
    >>> summarize_sites(correct, [0.9] * 200, sites)["worse"].to_dict()
    {'south': True, 'north': False}
    """
    import pandas as pd

    right, stated = checked_outcomes(correct, confidence)
    site, names = numbered_groups(sites, len(right), "sites")
    units, miss_chance = check_groups(groups, len(right)), 1 - check_fraction("level", level)
    keys = (np.arange(len(right)) if units is None else units) * len(names) + site
    keys, cell = np.unique(keys, return_inverse=True)
    terms = sums_of(np.bincount(cell, right), np.bincount(cell))
    own = np.stack([np.bincount(keys % len(names), term) for term in terms])
    rest = own.sum(axis=1, keepdims=True) - own
    accuracy, others, mean = own[0] / own[1], rest[0] / rest[1], np.bincount(site, stated) / own[1]
    low, high = rate_bounds(own, miss_chance / 2)
    each_chance = miss_chance / (2 * len(names))
    at_best, others_at_worst = rate_bounds(own, each_chance)[1], rate_bounds(rest, each_chance)[0]
    worse = others - accuracy > np.hypot(at_best - accuracy, others - others_at_worst)
    table = {"rows": own[1].astype(int), "accuracy": accuracy, "low": low, "high": high}
    table |= {"confidence": mean, "worse": worse, "overconfident": mean > at_best}
    return pd.DataFrame(table, names).iloc[np.lexsort((accuracy, ~(worse | (mean > at_best))))]


def _log_odds(proba: np.ndarray) -> np.ndarray:
    yes, no = (
        np.maximum(side, min(smallest_positive(side), COARSEST_STEP) / 2)
        for side in (proba, 1 - proba)
    )
    return np.log(yes) - np.log(no)


def _overlap(happened: np.ndarray, scores: np.ndarray) -> bool:
    yes, no = scores[happened], scores[~happened]
    return bool(len(yes) and len(no) and yes.min() < no.max() and no.min() < yes.max())


def _reach(influence: np.ndarray, groups: Groups, n_units: float, tail: float) -> float:
    """Half an interval, from each row's influence on the estimate. Groups never narrow it."""
    from scipy.special import stdtrit

    totals = influence if groups is None else np.bincount(groups, influence)
    if groups is not None and totals.any():  # a few hard groups may carry most of the variance
        n_units = min(n_units, 1 + np.sum(totals**2) ** 2 / np.sum(totals**4))
    freedom = max(n_units - 1, 1)
    variance = max(totals @ totals, influence @ influence) * (1 + 1 / freedom)
    return float(stdtrit(freedom, 1 - tail) * np.sqrt(variance))


def _n_units(is_positive: np.ndarray, groups: Groups) -> float:
    """What the rarer class's groups are worth."""
    return min(
        worth_of(rows.sum(), groups_of(rows, groups)) for rows in (is_positive, ~is_positive)
    )


def _auroc(is_positive: np.ndarray, scores: np.ndarray, groups: Groups, tail: float) -> np.ndarray:
    from scipy.special import expit, logit

    places, influence = np.unique(scores, return_inverse=True)[1], np.empty(len(scores))
    for rows, sign in ((~is_positive, -1), (is_positive, 1)):
        others = np.bincount(places, ~rows) / np.sum(~rows)
        beaten = (others.cumsum() - others / 2)[places[rows]]
        influence[rows] = sign * (beaten - beaten.mean()) / rows.sum()
    area, n_units = round(beaten.mean(), 12), _n_units(is_positive, groups)
    if area in (0, 1):  # no spread shows, but so many separate pairs are all in one order
        return np.r_[area, np.sort([area, abs(1 - area - tail ** (1 / n_units))])]
    reach = _reach(influence, groups, n_units, tail) / (area * (1 - area))
    return np.r_[area, expit(logit(area) + np.array([-reach, reach]))]


def _line(
    is_positive: np.ndarray, odds: np.ndarray, groups: Groups, tail: float
) -> list[np.ndarray]:
    from scipy.special import expit

    if not _overlap(is_positive, odds):
        return [_UNKNOWN, _UNKNOWN]
    line, terms = fit_line(odds, is_positive), np.stack([odds, np.ones(len(odds))])
    fitted, n_units = expit(line @ terms), _n_units(is_positive, groups)
    levers = np.linalg.solve((terms * (fitted * (1 - fitted))) @ terms.T, terms)
    # By the residuals that the line expects, or by those seen, whichever is wider.
    residuals = ((np.sqrt(fitted * (1 - fitted)), None), (is_positive - fitted, groups))
    reaches = [max(_reach(one * r, by, n_units, tail) for r, by in residuals) for one in levers]
    return [value + np.array([0, -reach, reach]) for value, reach in zip(line, reaches)]
