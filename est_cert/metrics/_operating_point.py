"""A threshold that flags one class, with a promise about new rows."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_fraction, check_number, option
from est_cert._base.events import against_the_rest
from est_cert._base.groups import Groups, check_groups, groups_of, highest_rate, worth_of
from est_cert._base.saving import Saved
from est_cert.metrics._clinical import summarize_binary

if TYPE_CHECKING:
    import pandas as pd

_MARGIN = 1e-5  # as a share of a score: a runtime's rounding must not move a tie across
_N_STARTS, _STEPS_PER_START = 5, 30
# By how many of a rate's value and its interval's two ends reach the target.
_VERDICTS = (
    ("broken", "missed, by more than chance. Calibrate again, on images from this source"),
    ("unsettled", "missed here, but by no more than chance explains"),
    ("unsettled", "reached here, though the interval extends below it"),
    ("kept", "reached, by more than chance"),
)


@dataclass(frozen=True)
class OperatingPoint(Saved):
    """Flag a row when its score for the class ``positive`` is >= ``threshold``.

    Attributes
    ----------
    threshold : float
    sensitivity, specificity, precision, flagged : float
        As seen on the given rows, at ``prevalence``. ``flagged`` is a share of all rows; if it is
        0, the precision is NaN.
    positive : int
    prevalence : float
        As given, or else that of the rows.
    aim : "sensitivity", "specificity", "precision" or "costs"
    target : float, or the pair of costs
    level : float
        The chance that new rows reach the target. It is 0 where nothing is promised: for costs,
        and in a calibrator that was then adapted to a shift.
    """

    key = "operating_point"

    threshold: float
    sensitivity: float
    specificity: float
    precision: float
    flagged: float
    positive: int
    prevalence: float
    aim: str
    target: float | tuple[float, ...]
    level: float

    def _judged(
        self, labels: np.ndarray, flags: np.ndarray, groups: Groups, prevalence: float
    ) -> tuple["pd.DataFrame", float, tuple[str, str] | None]:
        """On new rows: its rates, their prevalence, and any promise's fate, short and in full."""
        if self.aim == "precision":  # it was promised at that prevalence alone
            prevalence = self.prevalence
        pair = labels == self.positive, flags.astype(np.float64)
        rates = summarize_binary(*pair, prevalence=prevalence, groups=groups).loc[:"npv"]
        if not self.level or isinstance(self.target, tuple):
            return rates, prevalence, None
        rate = rates.loc["ppv" if self.aim == "precision" else self.aim]
        if rate.isna().any():
            return (
                rates,
                prevalence,
                ("unsettled", "Nothing was flagged, so there is no precision."),
            )
        word, fate = _VERDICTS[np.sum(rate >= self.target)]
        sentence = f"The promised {self.aim} of {100 * self.target:g}% was {fate}."
        return rates, prevalence, (word, sentence)


def operating_point(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    precision: float | None = None,
    costs: Sequence[float] | None = None,
    positive: int | str = 1,
    prevalence: float | None = None,
    groups: ArrayLike | None = None,
    level: float = 0.95,
) -> OperatingPoint:
    """The best threshold that reaches one aim on new rows, with probability ``level``.

    The promise rests on exact binomial bounds, and holds for new rows from the same source. It
    needs no calibration. Pass rows that the network was not trained on.

    Parameters
    ----------
    y_true, y_proba : arrays of N rows
        The true classes, and a probability for each class or for class 1.
    sensitivity, specificity, precision : float, optional
        The least acceptable value. The first two hold at any prevalence.
    costs : (float, float), optional
        Those of a false alarm and of a miss. The threshold is the cheapest on these rows.
    positive : int or str, default=1
        The class to flag, against all others. A name must be a column of ``y_proba``.
    prevalence : float, optional
        That class's share where the model will be used. None means its share here.
    groups : array of shape (N,), optional
        Each row's patient or other unit. Groups are then counted, and the promise holds both for
        all images together and for the average group. The bound is then a close approximation.
    level : float, default=0.95

    Returns
    -------
    OperatingPoint
        If no threshold can be promised, a ValueError says how many rows that needs.

    Examples
    --------
    >>> scores = np.linspace(0, 1, 1000)
    >>> point = operating_point(scores > 0.7, scores, sensitivity=0.95)
    >>> round(point.threshold, 2), round(point.sensitivity, 2)
    (0.71, 0.97)
    """
    aims = {"sensitivity": sensitivity, "specificity": specificity, "precision": precision}
    given = [name for name, value in (aims | {"costs": costs}).items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            "Give exactly one aim: sensitivity, specificity, precision or costs; got "
            f"{' and '.join(map(option, given)) or 'none'}."
        )
    is_positive, scores, positive = against_the_rest(y_true, y_proba, positive)
    units, aim = check_groups(groups, len(scores)), given[0]
    miss_chance, share = 1 - check_fraction("level", level), float(is_positive.mean())
    prevalence = share if prevalence is None else check_fraction("prevalence", prevalence)
    weights = np.where(is_positive, prevalence / share, (1 - prevalence) / (1 - share))
    target: float | tuple[float, ...]
    if costs is not None:
        target, level = _checked_costs(costs), 0.0
        threshold = _cheapest(scores, weights * np.where(is_positive, -target[1], target[0]))
    elif aim == "precision":
        target = check_fraction(aim, precision)
        # The share of false alarms among these rows which means that precision at the prevalence.
        odds = target / (1 - target) * weights[~is_positive][0] / weights[is_positive][0]
        lowest = _lowest_precise(is_positive, scores, units, 1 / (1 + odds), miss_chance, target)
        threshold = _beside(lowest, scores, -1)
    else:
        target, sign = check_fraction(aim, aims[aim]), 1 if aim == "sensitivity" else -1
        own = is_positive == (sign > 0)
        edge = _highest_kept(sign * scores[own], groups_of(own, units), aim, target, miss_chance)
        threshold = _beside(sign * edge, scores, -sign)
    is_flagged = scores >= threshold
    found, flagged = is_flagged[is_positive].mean(), np.mean(weights * is_flagged)
    right = found * prevalence / flagged if flagged else math.nan
    figures = map(float, (threshold, found, 1 - is_flagged[~is_positive].mean(), right, flagged))
    return OperatingPoint(*figures, positive, prevalence, aim, target, level)  # type: ignore[call-arg, arg-type]


def _rows_needed(rate: float, miss_chance: float) -> int:
    """So many, all without a mistake, show that mistakes are rarer than this."""
    return math.ceil(math.log(miss_chance) / math.log1p(-rate) - 1e-9)


def _highest_kept(
    scores: np.ndarray, groups: Groups, aim: str, target: float, miss_chance: float
) -> float:
    """The highest of one class's scores that the target share of new ones will reach."""

    def loses_too_many(edge: float) -> bool:
        return highest_rate(scores < edge, groups, miss_chance) > 1 - target

    edges = np.unique(scores)
    if not loses_too_many(edges[0]):
        return float(edges[bisect_left(edges, True, lo=1, key=loses_too_many) - 1])
    kind, found = "positives" if aim == "sensitivity" else "negatives", f"{len(scores):,}"
    if groups is not None:
        kind, n_groups = f"groups with {kind}", len(np.unique(groups))
        worth = int(worth_of(len(scores), groups) + 1e-9)
        found = f"{n_groups:,}" + f", whose unequal sizes make them worth {worth:,}" * (
            worth < n_groups
        )
    raise ValueError(
        f"To promise a {aim} of {100 * target:g}% needs at least "
        f"{_rows_needed(1 - target, miss_chance):,} {kind}, but there are {found}. Label more, or "
        f"lower {option(aim)}."
    )


def _lowest_precise(
    is_positive: np.ndarray,
    scores: np.ndarray,
    groups: Groups,
    most_false: float,
    miss_chance: float,
    target: float,
) -> float:
    """The lowest score from which false alarms are shown to be rare enough.

    Precision may rise and fall, so thresholds are tested in turn from the top, as in Angelopoulos
    et al., "Learn then Test". A few starts each add a part of the chance; a failure spends it.
    """
    order, part = np.argsort(-scores), miss_chance / _N_STARTS
    descending, is_false, groups = scores[order], ~is_positive[order], groups_of(order, groups)
    needed = _rows_needed(most_false, part)
    first = min(len(order), needed * len(order) / worth_of(len(order), groups))
    counts = np.geomspace(first, len(order), _N_STARTS * _STEPS_PER_START).round().astype(int)
    lowest, chance = None, 0.0
    for step, end in enumerate(np.searchsorted(-descending, -descending[counts - 1], "right")):
        chance += part * (step % _STEPS_PER_START == 0)
        if chance and highest_rate(is_false, groups, chance, slice(end)) <= most_false:
            lowest = float(descending[end - 1])
        else:
            chance = 0.0
    if lowest is None:
        n_highest = np.sum(descending >= descending[counts[0] - 1])  # with all that tie
        raise ValueError(
            f"No threshold can promise a precision of {100 * target:g}%. That needs at least "
            f"{needed:,} {'positives' if groups is None else 'groups with positives'} above every "
            f"negative, or more with a few false alarms; the highest {n_highest:,} rows hold "
            f"{np.sum(~is_false[:n_highest]):,} positives. Label more, or lower "
            f"{option('precision')}."
        )
    return lowest


def _checked_costs(costs: Sequence[float]) -> tuple[float, ...]:
    if np.shape(costs) != (2,) or not all(check_number("Each cost", cost) for cost in costs):
        raise ValueError(
            f"{option('costs')} must be a false alarm's and a miss's, both above 0; got {costs!r}."
        )
    return tuple(map(float, costs))


def _cheapest(scores: np.ndarray, cost_if_flagged: np.ndarray) -> float:
    distinct, places = np.unique(-scores, return_inverse=True)
    n_flagged = np.r_[0, np.bincount(places, cost_if_flagged).cumsum()].argmin()
    ends = np.r_[1 + _MARGIN, -distinct, 0]
    return float(ends[n_flagged : n_flagged + 2].mean())


def _beside(score: float, scores: np.ndarray, side: int) -> float:
    """A threshold just below (-1) or above (1) this score, which passes no other."""
    gaps = side * (scores - score)
    return score + side * min(gaps.min(where=gaps > 0, initial=1) / 2, _MARGIN * max(score, 1e-30))
