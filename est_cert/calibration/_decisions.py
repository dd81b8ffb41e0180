"""The calls that lead from a confidence to a decision, which every calibrator takes."""

import copy
import math
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from est_cert._base.events import score_of
from est_cert._base.features import Features
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Scores
from est_cert.calibration._class_balance import Shares
from est_cert.calibration._hooks import Hooks
from est_cert.metrics import OperatingPoint

if TYPE_CHECKING:
    from est_cert.calibration import Calibrator


class Decisions(Hooks):
    """`Calibrator` describes the attributes."""

    operating_point_: OperatingPoint | None = None
    flagger_: "Calibrator | None" = None  # the earlier self, which the threshold was set on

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
            It flags the same rows as before. The original is left as it was.
        """
        check_is_fitted(self, "n_classes_")
        if self.balance_ is None:
            raise ValueError(
                "This calibrator doesn't know its classes' bias: it was saved by an older "
                "est_cert, or is adapted to a batch. Fit it again, or use the one before adapting."
            )
        mix, point = self.balance_.at(shares, self.class_names_), self.operating_point_
        needs_prevalence = point and point.aim in ("precision", "costs")
        if (
            point
            and needs_prevalence
            and not math.isclose(point.prevalence, mix.shares[point.positive])
        ):
            raise ValueError(
                f"The threshold was set for {point.aim} at a prevalence of {point.prevalence:.3g}, "
                "and is wrong at another. Give the class mix first, and then set the threshold."
            )
        mixed = copy.copy(self)
        mixed.class_mix_, mixed.keeps_class, mixed.misfit_ = mix, False, 0.0
        mixed.profile_ = self.profile_ and self.profile_.at(mix.shares)
        return self._with_same_flags(mixed)

    def with_operating_point(self, point: OperatingPoint) -> Self:
        """A new calibrator that carries this threshold, saves it, and gives `predict_flag`.

        Parameters
        ----------
        point : OperatingPoint
            From `est_cert.metrics.operating_point`, on this calibrator's `predict_proba`.

        Returns
        -------
        Calibrator
        """
        check_is_fitted(self, "n_classes_")
        if self.multi_label:
            raise ValueError("A threshold needs one class for each image, not a multi-label head.")
        score_of(np.empty((0, self.n_classes_)), point.positive)  # it refuses an unknown class
        flagging = copy.copy(self)
        flagging.operating_point_, flagging.flagger_ = point, None
        return flagging

    def predict_flag(self, scores: Scores, *, features: Features | None = None) -> np.ndarray:
        """Which rows reach the threshold of `with_operating_point`.

        The threshold belongs to the probabilities that it was set on, so this goes on using those
        after `for_class_mix` or `adapted_to`. Its promise does not hold under a shift.

        Parameters
        ----------
        scores : array
        features : array, or a list of them

        Returns
        -------
        booleans of shape (N,)
        """
        point, flagger = self._flagging()
        return point.flag(flagger.predict_proba(scores, features=features))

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
        (point, flagger), ops = self._flagging(), outputs.ops
        proba = flagger.to_graph(replace(outputs, prefix="flag_"))[0]
        is_own = outputs.constant(np.arange(self.n_classes_) == point.positive)
        if point.threshold <= 0.5:
            is_flagged = ops.greater_equal(outputs.row_sum(proba * is_own), point.threshold)
        else:  # float32 tells small values apart, but not those near 1
            is_flagged = ops.less_equal(outputs.row_sum(proba * (1 - is_own)), 1 - point.threshold)
        return ops.cast(is_flagged, "float32")

    def _flagging(self) -> tuple[OperatingPoint, "Calibrator"]:
        if self.operating_point_ is None:
            raise ValueError(
                "This calibrator has no threshold. Give one with with_operating_point."
            )
        return self.operating_point_, self.flagger_ or cast("Calibrator", self)

    def _with_same_flags(self, changed: Self) -> Self:
        if self.operating_point_ is None:
            return changed
        changed.flagger_ = flagger = self._flagging()[1]
        if flagger.needs != changed.needs or flagger.reads_features > changed.reads_features:
            warnings.warn(
                "The threshold was set on probabilities that the adapted calibrator can't give, so "
                "it has none. Set one on labelled images from the new source.",
                stacklevel=3,
            )
            changed.operating_point_ = changed.flagger_ = None
        return changed
