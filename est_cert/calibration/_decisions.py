"""The calls that lead from a confidence to a decision, which every calibrator takes."""

import copy
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, logsumexp
from sklearn.utils.validation import check_is_fitted

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.class_mix import Shares, check_shares, weights_for_mix
from est_cert._base.class_names import class_indices, in_class_order, positive_class
from est_cert._base.features import sample_rows
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.groups import check_groups, groups_of
from est_cert._base.outputs import Outputs, Scores
from est_cert.calibration._hooks import Hooks
from est_cert.metrics import OperatingPoint, operating_point

if TYPE_CHECKING:
    from est_cert.calibration import ConformalSets

_WIDEST_LOG_ODDS = 10  # probabilities within this never round to a tie
_MOST_VALUES = 2**22  # that a batch's class mix is read from
_LEFT_OUT = 1e30  # a logit this far below the others adds nothing to their sum


class Decisions(Hooks):
    """`Calibrator` describes the attributes."""

    conformal_sets_: "ConformalSets | None" = None
    operating_point_: OperatingPoint | None = None
    flag_log_odds_: float  # its threshold, in a form that can't round to 1

    @property
    def stated_shares(self) -> np.ndarray | None:
        """What was given to `for_class_mix`, with a share for each class or label; or None."""
        return self.class_mix_.shares if self.class_mix_ else None

    def for_class_mix(self, shares: Shares) -> Self:
        """A new calibrator for a place where the classes have these shares.

        It corrects each class's bias, and then applies Bayes' rule, so the class may change.

        Parameters
        ----------
        shares : K numbers that sum to 1, or a dict of them by class name
            For two classes, that of class 1 is enough. For `PerLabel`, each label's prevalence.

        Returns
        -------
        Calibrator
            The original is left as it was.
        """
        check_is_fitted(self, "n_classes_")
        if self.balance_ is None:
            raise ValueError(
                "This calibrator doesn't know its classes' bias: it was saved by an older "
                "est_cert, or is adapted to a batch. Fit it again, or use the one before adapting."
            )
        at_any_mix = ("sensitivity", "specificity") if self.n_classes_ == 2 else ("sensitivity",)
        if (point := self.operating_point_) and point.aim not in at_any_mix:
            raise ValueError(
                f"The threshold was set for {point.aim}, and is wrong at another class mix. Give "
                "the class mix first, and then set the threshold."
            )
        mix = check_shares(shares, self.n_classes_, self.class_names_)
        mixed = self._at_mix(mix)
        mixed.profile_ = self.profile_ and self.profile_.at(mix)
        mixed.conformal_sets_ = self.conformal_sets_ and self.conformal_sets_.for_class_mix(mix)
        return mixed

    def with_operating_point(
        self,
        scores: Scores,
        y: ArrayLike,
        *,
        positive: int | str | None = None,
        groups: ArrayLike | None = None,
        **aim: Any,
    ) -> Self:
        """A new calibrator that also gives `predict_flag`, for one aim, at any stated class mix.

        The threshold is set on the network's own scores, which no fit touched. So the rows of the
        fit may serve again, and no later change of the confidence changes a flag.

        Parameters
        ----------
        scores, y : arrays of N rows
            As in `fit`.
        positive : int or str, optional
            The class to flag. Of two, the default is class 1.
        groups, **aim : options
            As in `est_cert.metrics.operating_point`, such as ``sensitivity=0.95``.

        Returns
        -------
        Calibrator
            The original is left as it was.
        """
        outputs = self._read_own(scores)
        labels = outputs.checked_labels(class_indices(y, self.class_names_))
        positive = positive_class(positive, self.n_classes_, self.class_names_)
        odds, units = _log_odds(outputs, positive), check_groups(groups, len(labels))
        if self.class_mix_:
            rows = _rows_for_mix(labels, positive, self.class_mix_.shares)
            odds, labels, units = odds[rows], labels[rows], groups_of(rows, units)
            aim.setdefault("prevalence", self.class_mix_.shares[positive])
        scale = max(np.abs(odds).max() / _WIDEST_LOG_ODDS, 1)
        point = operating_point(labels == positive, expit(odds / scale), groups=units, **aim)
        if point.level and not (point.sensitivity and point.specificity):
            warnings.warn(
                f"This threshold is of no use: to promise that {point.aim}, it must flag "
                f"{'every negative' if point.sensitivity else 'no positive'}. If the scores are "
                "rounded, or many are exactly 0 or 1, give the logits. Else aim lower.",
                stacklevel=2,
            )
        flagging, cut = copy.copy(self), float(scale * logit(point.threshold))
        flagging.operating_point_ = replace(point, threshold=float(expit(cut)), positive=positive)
        flagging.flag_log_odds_ = cut
        return flagging

    def predict_flag(self, scores: Scores) -> np.ndarray:
        """Which rows reach the threshold of `with_operating_point`.

        Parameters
        ----------
        scores : array

        Returns
        -------
        booleans of shape (N,)
        """
        positive = self._flagged_class()
        return _log_odds(self._read_own(scores), positive) >= self.flag_log_odds_

    def flag_graph(self, outputs: GraphOutputs) -> Tensor:
        """`predict_flag` in stock ops, beside `to_graph`.

        Parameters
        ----------
        outputs : the network's symbolic outputs

        Returns
        -------
        tensor of shape (N, 1)
            1.0 or 0.0.
        """
        ops, positive = outputs.ops, self._flagged_class()
        others = outputs.logits - outputs.constant(_LEFT_OUT * np.eye(1, self.n_classes_, positive))
        largest = ops.max(others, axis=-1, keepdims=True)
        lead = outputs.logits[:, positive : positive + 1] - largest
        odds = lead - ops.log(outputs.row_sum(ops.exp(others - largest)))
        return ops.cast(ops.greater_equal(odds, self.flag_log_odds_), "float32")

    def _at_mix(self, shares: np.ndarray) -> Self:
        """A copy in which only the probabilities have moved."""
        assert self.balance_ is not None
        mixed = copy.copy(self)
        mixed.class_mix_, mixed.keeps_class, mixed.misfit_ = self.balance_.at(shares), False, 0.0
        return mixed

    def _unstated(self, outputs: Outputs) -> Self:
        """A copy that believes this batch rather than the stated mix, to judge the answers by."""
        assert self.balance_ is not None and self.class_mix_ is not None
        if self.detects_shift and (adapted := self._adapted(outputs)).is_shifted_:
            adapted.class_mix_, adapted.keeps_class = None, True
            return adapted
        sample = outputs[sample_rows(len(outputs), _MOST_VALUES // self.n_classes_)]
        proba = self._proba(self._remapped(sample))
        return self._at_mix(self.balance_.shares_in(proba, self.class_mix_.shares))

    def _read_own(self, scores: Scores) -> Outputs:
        check_is_fitted(self, "n_classes_")
        outputs = self._read(in_class_order(scores, self.class_names_))
        outputs.require_one_label()
        outputs.require_classes(self.n_classes_)
        return outputs

    def _flagged_class(self) -> int:
        if self.operating_point_ is None:
            raise ValueError("There is no threshold. Set one with with_operating_point.")
        return self.operating_point_.positive


def _log_odds(outputs: Outputs, positive: int) -> np.ndarray:
    def of_block(rows: slice) -> np.ndarray:
        logits = outputs[rows].logits.astype(np.float64)
        return logits[:, positive] - logsumexp(np.delete(logits, positive, axis=1), axis=1)

    return np.concatenate(map_blocks(of_block, row_blocks(*outputs.values.shape)))


def _rows_for_mix(labels: np.ndarray, positive: int, shares: np.ndarray) -> np.ndarray:
    """The positives, and a draw of the others in the mix's proportions: some alarm more often."""
    weights = weights_for_mix(shares, np.bincount(labels, minlength=len(shares)))
    lots = np.random.default_rng(0).random(len(labels)) * np.delete(weights, positive).max()
    return (labels == positive) | (lots <= weights[labels])
