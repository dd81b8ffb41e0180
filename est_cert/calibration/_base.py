"""How every calibrator is fitted and adapted. What each one supplies is in _hooks.py."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin

from est_cert._base.class_names import class_indices, column_names, in_class_order, names_in
from est_cert._base.features import Features
from est_cert._base.groups import check_groups
from est_cert._base.inputs import check_weights
from est_cert._base.outputs import Scores
from est_cert._base.scored import ShiftKey
from est_cert.calibration._estimates import Estimates
from est_cert.calibration._hooks import OPTIONAL_FIELDS
from est_cert.calibration._hooks import Shifted as Shifted
from est_cert.calibration._zeros import Zeros

MIN_BATCH = 10  # with fewer, one odd image would pass for a shift


class Calibrator(Estimates, ClassifierMixin, BaseEstimator):
    """The calibrators' base: a scikit-learn classifier of scores, which treats each row alone.

    All take the same calls. Each declares what it supports, and is refused the rest by `require`.
    CONTRIBUTING.md shows how to add one.

    ``scores`` has shape (N, K), (N, 1) or (N,). ``features`` is an array of shape (N, D), which
    holds what the network's last layer takes; or a list of such arrays: the network's own first,
    then the embeddings of any witnesses.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    key : str
        Its name in `CALIBRATORS`, on the command line and in saved files.
    titles : dict
        Its name in results.json and its title in reports; if it adapts, a second pair for that.
    adapts, learns_from_labels, reclassifies : bool
        Whether it supports `adapted_to`; with ``y``; and with ``reclassify=True``.
    detects_shift : bool
        Whether adapting sets `is_shifted_`, and `estimate_accuracy` allows for a shift.
    takes_weights, gives_top_k : bool
        Whether it supports ``sample_weight`` in `fit`; and `predict_top_k_confidence`.
    multi_label : bool
        Whether it is for several sigmoids, rather than for a softmax or one sigmoid.
    keeps_class : bool
        Whether the predicted class is always the network's own. Reclassifying, or a stated class
        mix, turns it off.
    n_rows_, n_classes_ : int
        The size of the fit.
    group_size_ : float
        The size of the average row's group in the fit, or 1 without ``groups``.
    misfit_ : float
        The accuracy less the mean confidence, on the rows of the fit.
    class_names_ : list of str, or None
        From a DataFrame's columns, or text labels. Later tables and labels are matched to them, and
        results are in their order.
    shift_score_, shift_direction_ : float and array, or None
        Once adapted, if it `detects_shift`: how clearly the batch has moved; and, if it takes
        features, which way. The direction is not saved.
    conformal_sets_ : ConformalSets, or None
        What ``est-cert calibrate`` keeps with a calibrator of scores.
    class_mix_ : object or None
        After `for_class_mix`; its ``shares`` are the stated ones.
    operating_point_ : OperatingPoint, or None
        From `with_operating_point`. Its threshold is on the network's own probability.

    Examples
    --------
    >>> from est_cert.calibration import CALIBRATORS
    >>> CALIBRATORS["feature_aware"].adapts, CALIBRATORS["vector"].keeps_class
    (True, False)
    """

    shift_score_: float | None = None
    shift_direction_: np.ndarray | None = None

    def __init__(self, *, from_logits: bool = False) -> None:
        self.from_logits = from_logits

    @property
    def classes_(self) -> np.ndarray:
        """The class indices, from 0 to K - 1."""
        return np.arange(self.n_classes_)

    def fit(
        self,
        scores: Scores,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        features: Features | None = None,
        shifted: Mapping[ShiftKey, Scores] | None = None,
    ) -> Self:
        """Fit on the network's outputs for images that it was not trained on.

        Parameters
        ----------
        scores : array
        y : array of shape (N,), or one-hot
            The true classes.
        sample_weight : array of shape (N,), optional
            How many rows each row counts as.
        groups : array of shape (N,), optional
            Each row's patient or other unit. Cross-validation keeps one together, and intervals and
            tests of a shift take later batches to come in such groups too.
        features : array, or a list of them
        shifted : dict, optional
            Maps (corruption name, severity) to the scores of the corrupted images, row for row.

        Returns
        -------
        self
        """
        scores = in_class_order(scores, None)
        outputs, names = self._read(scores, features), column_names(scores) or names_in(y)
        if names and len(names) != outputs.n_classes:
            raise ValueError(
                f"y names {len(names)} classes, but scores has {outputs.n_classes}. "
                "Number the labels, or give the scores as a DataFrame with a named column for each."
            )
        labels = outputs.checked_labels(class_indices(y, names))
        weights = check_weights(sample_weight, len(outputs))
        outputs = replace(outputs, groups=check_groups(groups, len(outputs)))
        corrupted = self._read_shifted(shifted, outputs, names)
        if self.takes_features:
            self._require_features(outputs)
        if weights is not None and np.ptp(weights):
            self.require("takes_weights")
            if not (kept := weights > 0).all():
                outputs, labels, weights = outputs[kept], labels[kept], weights[kept]
        for name in OPTIONAL_FIELDS:
            self.__dict__.pop(name, None)
        self.class_names_ = names
        if not (outputs.are_logits or outputs.multi_label):
            self.zeros_ = Zeros.fit(outputs, labels, weights)
            outputs = self.zeros_.fill(outputs)
            corrupted = {key: self.zeros_.fill(one) for key, one in corrupted.items()}
        self._fit(outputs, labels, weights if self.takes_weights else None, corrupted)
        return self._fitted_on(outputs, labels, weights)

    def adapted_to(
        self,
        scores: Scores,
        *,
        features: Features | None = None,
        y: ArrayLike | None = None,
        reclassify: bool = False,
    ) -> Self:
        """A new calibrator for this batch, and for later images from its source.

        Parameters
        ----------
        scores : array
        features : array, or a list of them
        y : array of shape (N,), optional
            The classes of some rows that were picked at random, and -1 for the others.
        reclassify : bool
            Let `predict_proba` be the adapted belief, and its top class the answer.

        Returns
        -------
        Calibrator
            It always starts from the fitted state. The original is left as it was. A stated class
            mix stays unless the batch has shifted or has labels; then the batch's own is read.
            A threshold flags the same rows as before, but after a shift it promises nothing.
        """
        self.require("adapts")
        if reclassify:
            self.require("reclassifies")
        outputs = self._read_new(scores, features, self.takes_features)
        if (labels := outputs.partial_labels(y, self.class_names_)) is not None:
            self.require("learns_from_labels")
        if self.detects_shift and len(outputs) < MIN_BATCH:
            warnings.warn(
                f"Adapting needs at least {MIN_BATCH} images, but got {len(outputs)}, so this is "
                "plain temperature scaling.",
                stacklevel=2,
            )
        adapted = self._adapted(outputs, labels, bool(reclassify))
        if self.class_mix_:
            if not self.detects_shift:
                raise ValueError(f"The method {self.key!r} can't adapt with a stated class mix.")
            if labels is None and not adapted.is_shifted_:
                kept = copy.copy(self)
                kept.shift_score_, kept.shift_direction_ = (
                    adapted.shift_score_,
                    adapted.shift_direction_,
                )
                return kept
            warnings.warn("The batch's own class mix replaces the stated one.", stacklevel=2)
            adapted.class_mix_, adapted.keeps_class = None, True
        if self.reclassifies:
            adapted.keeps_class = not reclassify
        adapted.balance_ = None  # it was measured on the fit's probabilities
        if self.operating_point_ and adapted.is_shifted_ is not False:
            warnings.warn(
                "The flag's threshold was set on images of the old source, and promises nothing "
                "for these. Set it again, on labelled new ones.",
                stacklevel=2,
            )
            adapted.operating_point_ = replace(self.operating_point_, level=0.0)
        return adapted
