"""Prediction sets with a guarantee, by split conformal prediction: scores, and their threshold."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from est_cert._base.arguments import check_choice, check_count, check_fraction, option
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.class_mix import check_shares, weights_for_mix
from est_cert._base.features import Features
from est_cert._base.groups import check_groups, sizes_of
from est_cert._base.outputs import Outputs, Scores
from est_cert._base.saving import SavedEstimator
from est_cert.calibration._base import Calibrator

_DRAWN_LABELS = 4096  # from a calibrator's beliefs about a batch
_TUNING_ROWS = 500  # RAPS sets these aside,
_MIN_ROWS_TO_TUNE = 1500  # if it has this many

Ranked = tuple[np.ndarray, np.ndarray]  # the true classes' ascending scores, and those classes

SCORES = ("lac", "aps", "raps")
# The draws go round once as the doubt changes by 1%, and hardly move with a network's rounding.
_TURNS = 100
_LEAST = 1e-280  # stands for a probability of 0, so that such classes still have an order
_TIE_BREAK = 1e-12

RankPenalty = tuple[int, float]  # RAPS's free ranks, and its cost of each later one
NO_PENALTY: RankPenalty = (1, 0.0)
UNTUNED_PENALTY: RankPenalty = (1, 0.1)
_FREE_RANKS, _COSTS = (1, 2, 3, 5, 8, 13, 21), (0.001, 0.01, 0.1, 0.3, 1.0)
_TUNED_COVERAGE = 0.9


class ConformalSets(SavedEstimator, BaseEstimator):
    """Sets of classes that hold the true one with a chosen chance: split conformal prediction.

    The guarantee is for new rows from the source of the fit, on average over both. So fit on
    scores that nothing was tuned to: a network's own, and not those of a calibrator fitted on the
    same rows. It takes no weights.

    Parameters
    ----------
    score : "lac", "aps" or "raps", default="aps"
        "lac" gives the smallest sets (Sadinle et al., "Least Ambiguous Set-Valued Classifiers with
        Bounded Error Levels"). "aps" covers hard and easy rows more evenly (Romano et al.,
        "Classification with Valid and Adaptive Coverage"). "raps" adds a cost for late ranks, which
        trims long sets (Angelopoulos et al., "Uncertainty Sets for Image Classifiers using
        Conformal Prediction"). Given 1,500 rows, and unless ``per_class``, it spends 500 on
        choosing that cost. Only "lac" can give an empty set: the others always hold the top class.
    per_class : bool, default=False
        Give the guarantee for each true class. Every class then needs enough rows of its own.
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.
    seed : int, default=0
        "aps" and "raps" draw whether a set gets its last class, from this and the row alone.

    Attributes
    ----------
    scores_, labels_ : arrays of shape (N,)
        The nonconformity of each fitted row's true class, from low to high, and that class.
    group_sizes_ : array of shape (N,), or None
        How many rows each of those shares its group with; within its class, if ``per_class``.
    class_weights_ : array of shape (K,), or None
        After `for_class_mix`: how much a row of each class counts.
    rank_penalty_ : (int, float)
        How many ranks are free, and the cost of each later one.
    drawn_, labelled_ : tuple or None
        Those two for the batch of `adapted_to`: with drawn labels, and with the given ones.
    n_classes_ : int

    Examples
    --------
    >>> sets = ConformalSets(score="lac").fit([[0.6, 0.3, 0.1]] * 10, [0] * 7 + [1] * 3)
    >>> sets.predict_set([[0.5, 0.4, 0.1], [0.1, 0.1, 0.8]], coverage=0.9)
    array([[ True,  True, False],
           [False, False,  True]])
    """

    key = "conformal_sets"
    saved_fields = (
        *("score", "per_class", "from_logits", "seed"),
        *("scores_", "labels_", "rank_penalty_", "n_classes_", "drawn_", "labelled_"),
        *("as_in_format_2_", "group_sizes_", "class_weights_"),
    )

    def __init__(
        self,
        *,
        score: str = "aps",
        per_class: bool = False,
        from_logits: bool = False,
        seed: int = 0,
    ) -> None:
        self.score = score
        self.per_class = per_class
        self.from_logits = from_logits
        self.seed = seed

    def fit(self, scores: Scores, y: ArrayLike, *, groups: ArrayLike | None = None) -> Self:
        """Fit on held-out scores. One fit serves every coverage.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)
            The network's outputs.
        y : array of shape (N,), or one-hot
            The true classes.
        groups : array of shape (N,), optional
            Each row's patient or other unit. Groups are then counted, the guarantee is for the
            images of new groups, and "raps" is not tuned.

        Returns
        -------
        self
        """
        check_choice("score", self.score, SCORES)
        check_count("seed", self.seed, minimum=0)
        outputs = Outputs.of_user(scores, self.from_logits)
        outputs.require_one_label()
        labels = outputs.checked_labels(y)
        units = check_groups(groups, len(labels))
        if units is not None and self.per_class:
            units = np.unique(units * outputs.n_classes + labels, return_inverse=True)[1]
        self.as_in_format_2_, self.group_sizes_ = False, None if units is None else sizes_of(units)
        self.rank_penalty_ = UNTUNED_PENALTY if self.score == "raps" else NO_PENALTY
        if self._would_tune(len(labels)):
            shuffled = np.random.default_rng(self.seed).permutation(len(labels))
            tuning, rest = shuffled[:_TUNING_ROWS], shuffled[_TUNING_ROWS:]
            self.rank_penalty_ = best_penalty(outputs[tuning], labels[tuning], self.seed)
            outputs, labels = outputs[rest], labels[rest]

        order = np.argsort(found := self._true_scores(outputs, labels))
        self.scores_, self.labels_ = found[order], labels[order]
        if self.group_sizes_ is not None:
            self.group_sizes_ = self.group_sizes_[order]
        self.class_weights_: np.ndarray | None = None
        self.drawn_: Ranked | None = None
        self.labelled_: Ranked | None = None
        self.n_classes_ = outputs.n_classes
        return self

    def predict_set(self, scores: Scores, coverage: float = 0.9) -> np.ndarray:
        """Which classes are in each row's set.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)
            The network's outputs.
        coverage : float, default=0.9
            The chance that a set holds the true class. It needs coverage / (1 - coverage) rows.

        Returns
        -------
        booleans of shape (N, K), or (N, 2) for a sigmoid
        """
        outputs = self._read_new(scores)
        limits = self._thresholds(check_fraction("coverage", coverage))
        blocks = row_blocks(*outputs.values.shape)
        return np.vstack(map_blocks(lambda rows: self._scores(outputs[rows]) <= limits, blocks))

    def adapted_to(
        self,
        scores: Scores,
        calibrator: Calibrator,
        y: ArrayLike | None = None,
        *,
        features: Features | None = None,
    ) -> Self:
        """New sets for a shifted batch, and for later images from its source.

        With enough labels for a coverage, these alone are fitted on, and the guarantee returns.
        With fewer or none, there is no guarantee: the sets widen until they would reach the
        coverage if the calibrator were right.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,), or the result of `CalibratedModel.observe`
        calibrator : Calibrator
            Already adapted to these scores.
        y : array of shape (N,), optional
            The classes of some rows that were picked at random, and -1 for the others.
        features : array of shape (N, D), or a list of them
            For a calibrator that needs them.

        Returns
        -------
        ConformalSets
            The original is left as it was.
        """
        outputs, adapted = self._read_new(scores).with_features(features), copy.copy(self)
        rng = np.random.default_rng(self.seed)
        rows = np.resize(rng.permutation(len(outputs)), _DRAWN_LABELS)
        some = calibrator._read_rows(outputs[rows[: len(outputs)]], None)
        beliefs = calibrator._final_beliefs(some).cumsum(axis=1)
        beliefs = np.resize(beliefs[:, :-1], (len(rows), self.n_classes_ - 1))
        drawn = (beliefs < rng.random((len(rows), 1))).sum(axis=1)
        outputs = replace(outputs, features=())
        adapted.drawn_, adapted.labelled_ = self._ranked(outputs[rows], drawn), None
        if (labels := outputs.partial_labels(y)) is not None:
            adapted.labelled_ = self._ranked(outputs[labels >= 0], labels[labels >= 0])
        return adapted

    def for_class_mix(self, shares: ArrayLike) -> Self:
        """New sets that keep their coverage where the classes have these shares.

        From Podkopaev and Ramdas, "Distribution-Free Uncertainty Quantification for Classification
        under Label Shift".

        Parameters
        ----------
        shares : K numbers that sum to 1

        Returns
        -------
        ConformalSets
            The original is left as it was.
        """
        check_is_fitted(self, "n_classes_")
        mixed, counts = copy.copy(self), np.bincount(self.labels_, minlength=self.n_classes_)
        mixed.class_weights_ = weights_for_mix(check_shares(shares, self.n_classes_), counts)
        return mixed

    def _would_tune(self, n_rows: int) -> bool:
        is_plain = not self.per_class and self.group_sizes_ is None
        return self.score == "raps" and is_plain and n_rows >= _MIN_ROWS_TO_TUNE

    def _scores(self, outputs: Outputs) -> np.ndarray:
        """(N, K): how badly each class fits each row. A set holds the classes up to a threshold.

        These are the papers' scores less 1. Near 1, rounding would tie all the unlikely classes of
        a confident network, and a set that needs one of them would get them all.
        """
        proba = outputs.proba()
        if self.score == "lac" and self.as_in_format_2_:
            return 1 - proba
        if self.score == "lac":
            return np.maximum(proba, _LEAST) * (_TIE_BREAK * np.arange(outputs.n_classes) - 1)
        order, ranked = _ranked_scores(outputs, proba, self.seed)
        scores = np.empty(proba.shape)
        scores.ravel()[order] = ranked + _rank_costs(self.rank_penalty_, outputs.n_classes)
        if self.as_in_format_2_:
            return scores + 1
        # Or else the draw would empty some sets, and only those of the surest rows.
        scores[np.arange(len(scores)), outputs.top] = -1
        return scores

    def _true_scores(self, outputs: Outputs, labels: np.ndarray) -> np.ndarray:
        def of_true_class(rows: slice) -> np.ndarray:
            block = self._scores(outputs[rows])
            return block[np.arange(len(block)), labels[rows]]

        return np.concatenate(map_blocks(of_true_class, row_blocks(*outputs.values.shape)))

    def _ranked(self, outputs: Outputs, labels: np.ndarray) -> Ranked:
        order = np.argsort(found := self._true_scores(outputs, labels))
        return found[order], labels[order]

    def _worth(self, rows: slice | np.ndarray) -> list[np.ndarray]:
        """For `threshold`. What is new may be a whole group, and of the class that weighs most.

        It keeps both the rows' coverage and the groups' mean (Lee et al., "Distribution-Free
        Inference with Hierarchical Data").
        """
        weights = np.ones(len(self.labels_[rows]))
        if self.class_weights_ is not None and not self.per_class:
            weights = self.class_weights_[self.labels_] / self.class_weights_.max()
        if self.group_sizes_ is None or not len(weights):
            return [weights]
        return [weights / self.group_sizes_[rows], weights / self.group_sizes_[rows].mean()]

    def _limits(self, ranked: Ranked | None, coverage: float, is_fit: bool = False) -> np.ndarray:
        """One for all classes, or one for each. Infinite where the rows are too few."""
        scores, labels = ranked or (np.empty(0), np.empty(0, int))
        parts: list = [slice(None)]
        if self.per_class:
            ends = np.bincount(labels, minlength=self.n_classes_).cumsum()
            parts = np.split(np.argsort(labels, kind="stable"), ends[:-1])
        return np.array(
            [threshold(scores[one], coverage, self._worth(one) if is_fit else ()) for one in parts]
        )

    def _thresholds(self, coverage: float) -> np.ndarray:
        own = self._limits((self.scores_, self.labels_), coverage, is_fit=True)
        drawn, labelled = (self._limits(one, coverage) for one in (self.drawn_, self.labelled_))
        widened = np.where(np.isinf(drawn), own, np.maximum(own, drawn))
        limits = np.where(np.isinf(labelled), widened, labelled)
        if np.isfinite(limits).all():
            return limits
        needed, short = rows_needed(coverage), int(limits.argmax())
        rows = (self.labels_ == short) | (not self.per_class)
        worth = int(min(map(np.sum, self._worth(rows))) + 1e-9)
        unit = "images" if self.group_sizes_ is None else "groups"
        had = f"{worth:,}" if worth == rows.sum() else f"the worth of {worth:,}"
        whose = f" of each class, but class {short}" if self.per_class else ", but the fit"
        whose += f" had {had}"
        if self._would_tune(needed + _TUNING_ROWS):
            whose = f" beside the {_TUNING_ROWS} that tune RAPS{whose}"
        raise ValueError(
            f"A coverage of {100 * coverage:g}% needs at least {needed:,} held-out {unit}{whose}. "
            f"Fit on more, or lower {option('coverage')}."
        )

    def is_guaranteed(self, coverage: float) -> bool:
        """Whether the coverage is promised: on the source of the fit, or else of the adapting.

        Parameters
        ----------
        coverage : float

        Returns
        -------
        bool
        """
        is_adapted = bool(self.drawn_ or self.labelled_)
        return not is_adapted or bool(np.isfinite(self._limits(self.labelled_, coverage)).all())

    def _read_new(self, scores: Scores) -> Outputs:
        check_is_fitted(self, "n_classes_")
        outputs = Outputs.of_user(scores, self.from_logits)
        outputs.require_classes(self.n_classes_)
        return outputs


def best_penalty(outputs: Outputs, labels: np.ndarray, seed: int) -> RankPenalty:
    """The one whose sets are smallest on these rows, which must then not set the threshold."""
    order, ranked = _ranked_scores(outputs, outputs.proba(), seed)
    ranked[:, 0] = -1
    true_ranks = (order % outputs.n_classes == labels[:, None]).argmax(axis=1)
    true_scores = ranked[np.arange(len(labels)), true_ranks]

    def total_size(penalty: RankPenalty) -> int:
        costs = _rank_costs(penalty, outputs.n_classes)
        limit = threshold(np.sort(true_scores + costs[true_ranks]), _TUNED_COVERAGE)
        return int(np.count_nonzero(ranked + costs <= limit))

    free_ranks = [one for one in _FREE_RANKS if one < outputs.n_classes]
    return min(product(free_ranks, _COSTS), key=total_size)


def _ranked_scores(outputs: Outputs, proba: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices from likely to unlikely, and minus the mass beyond a drawn point in each."""
    order = np.argsort(-outputs.values, axis=1) + proba.shape[1] * np.arange(len(proba))[:, None]
    descending = proba.take(order)
    # A number from 0 to 1 for each row, evenly spread, and a function of that row alone.
    doubt = np.maximum(descending[:, 1:].sum(axis=1, keepdims=True), 1e-300)
    draws = (_TURNS * np.log(doubt) + np.random.default_rng(seed).random()) % 1
    np.maximum(descending, _LEAST, out=descending)
    return order, (1 - draws) * descending - descending[:, ::-1].cumsum(axis=1)[:, ::-1]


def _rank_costs(penalty: RankPenalty, n_classes: int) -> np.ndarray:
    n_free, cost = penalty
    return cost * np.maximum(np.arange(1, n_classes + 1) - n_free, 0)


def rows_needed(coverage: float) -> int:
    return max(1, math.ceil(coverage / (1 - coverage) * (1 - 1e-12)))


def threshold(ascending: np.ndarray, coverage: float, worth: Sequence[np.ndarray] = ()) -> float:
    """What a new row's score stays within, with at least this chance. Infinite for too few rows.

    Each of ``worth`` says what share of a new unit each row counts as. The chance holds for all.
    """
    rank = 0
    for totals in map(np.cumsum, worth or [np.ones(len(ascending))]):
        wanted = (totals[-1:].sum() + 1) * coverage * (1 - 1e-10)
        rank = max(rank, int(np.searchsorted(totals, wanted)))
    return float(ascending[rank]) if rank < len(ascending) else math.inf
