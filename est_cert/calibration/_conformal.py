"""Prediction sets with a guarantee."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from est_cert._base.arguments import check_choice, check_count, check_fraction
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.files import PathLike
from est_cert._base.options import option
from est_cert._base.outputs import Outputs, Scores
from est_cert._base.saving import Saved, save
from est_cert.calibration._base import Calibrator
from est_cert.calibration._nonconformity import (
    NO_PENALTY,
    SCORES,
    UNTUNED_PENALTY,
    best_penalty,
    nonconformity,
    rows_needed,
    threshold,
)

_DRAWN_LABELS = 4096  # from a calibrator's beliefs about a batch
_TUNING_ROWS = 500  # RAPS sets these aside,
_MIN_ROWS_TO_TUNE = 1500  # if it has this many


class ConformalSets(Saved, BaseEstimator):
    """Sets of classes that hold the true one with a chosen chance: split conformal prediction.

    The guarantee is for new rows from the source of the fit, on average over both. So fit on
    scores that nothing was tuned to: a network's own, and not those of a calibrator fitted on the
    same rows. It takes no weights. A set can be empty.

    Parameters
    ----------
    score : "lac", "aps" or "raps", default="aps"
        "lac" gives the smallest sets (Sadinle et al., "Least Ambiguous Set-Valued Classifiers with
        Bounded Error Levels"). "aps" covers hard and easy rows more evenly (Romano et al.,
        "Classification with Valid and Adaptive Coverage"). "raps" adds a cost for late ranks, which
        trims long sets (Angelopoulos et al., "Uncertainty Sets for Image Classifiers using
        Conformal Prediction"). Given 1,500 rows, and unless ``per_class``, it spends 500 on
        choosing that cost.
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
    rank_penalty_ : (int, float)
        How many ranks are free, and the cost of each later one.
    batch_ : tuple or None
        Those two for the batch of `adapted_to`, and whether its labels were given or drawn.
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
        "score",
        "per_class",
        "from_logits",
        "seed",
        "scores_",
        "labels_",
        "rank_penalty_",
        "n_classes_",
        "batch_",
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

    def fit(self, scores: Scores, y: ArrayLike) -> Self:
        """Fit on held-out scores. One fit serves every coverage.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)
            The network's outputs.
        y : array of shape (N,), or one-hot
            The true classes.

        Returns
        -------
        self
        """
        check_choice("score", self.score, SCORES)
        check_count("seed", self.seed, minimum=0)
        outputs = self._read(scores)
        labels = outputs.checked_labels(y)
        self.rank_penalty_ = UNTUNED_PENALTY if self.score == "raps" else NO_PENALTY
        if self._would_tune(len(labels)):
            shuffled = np.random.default_rng(self.seed).permutation(len(labels))
            tuning, rest = shuffled[:_TUNING_ROWS], shuffled[_TUNING_ROWS:]
            self.rank_penalty_ = best_penalty(outputs[tuning], labels[tuning], self.seed)
            outputs, labels = outputs[rest], labels[rest]

        self.scores_, self.labels_ = self._ranked(outputs, labels)
        self.batch_: tuple[np.ndarray, np.ndarray, bool] | None = None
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
        check_is_fitted(self, "n_classes_")
        limits = self._thresholds(check_fraction("coverage", coverage))
        outputs = self._read(scores)
        outputs.require_classes(self.n_classes_)

        def sets_of(rows: slice) -> np.ndarray:
            return nonconformity(outputs[rows], self.score, self.rank_penalty_, self.seed) <= limits

        return np.concatenate(map_blocks(sets_of, row_blocks(*outputs.values.shape)))

    def adapted_to(
        self, scores: Scores, calibrator: Calibrator, y: ArrayLike | None = None
    ) -> Self:
        """New sets for a shifted batch, and for later images from its source.

        With labels, these alone are fitted on, and the guarantee returns. Without, there is none:
        the sets widen until they would reach the coverage if the calibrator were right.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,), or the result of `CalibratedModel.observe`
        calibrator : Calibrator
            Already adapted to these scores.
        y : array of shape (N,), optional
            The classes of some rows that were picked at random, and -1 for the others.

        Returns
        -------
        ConformalSets
            The original is left as it was.
        """
        check_is_fitted(self, "n_classes_")
        outputs = self._read(scores)
        outputs.require_classes(self.n_classes_)
        adapted = copy.copy(self)
        if (labels := outputs.partial_labels(y)) is not None:
            adapted.batch_ = (*self._ranked(outputs[labels >= 0], labels[labels >= 0]), True)
            return adapted
        rng = np.random.default_rng(self.seed)
        rows = np.resize(rng.permutation(len(outputs)), _DRAWN_LABELS)
        some = outputs[rows[: len(outputs)]]
        beliefs = calibrator._beliefs(calibrator._remapped(some)).cumsum(axis=1)
        beliefs = np.resize(beliefs[:, :-1], (len(rows), self.n_classes_ - 1))
        drawn = (beliefs < rng.random((len(rows), 1))).sum(axis=1)
        adapted.batch_ = (*self._ranked(replace(outputs, features=())[rows], drawn), False)
        return adapted

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` opens without Keras.

        Parameters
        ----------
        path : path
            An old file there survives a failed write.
        """
        check_is_fitted(self, "n_classes_")
        save(path, self)

    def _would_tune(self, n_rows: int) -> bool:
        return self.score == "raps" and not self.per_class and n_rows >= _MIN_ROWS_TO_TUNE

    def _ranked(self, outputs: Outputs, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def of_true_class(rows: slice) -> np.ndarray:
            block = nonconformity(outputs[rows], self.score, self.rank_penalty_, self.seed)
            return block[np.arange(len(block)), labels[rows]]

        found = np.concatenate(map_blocks(of_true_class, row_blocks(*outputs.values.shape)))
        order = np.argsort(found)
        return found[order], labels[order]

    def _groups(self, scores: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        if not self.per_class:
            return [scores]
        ends = np.bincount(labels, minlength=self.n_classes_).cumsum()
        return np.split(scores[np.argsort(labels, kind="stable")], ends[:-1])

    def _thresholds(self, coverage: float) -> np.ndarray:
        """One for all classes, or one for each."""
        if self.batch_ is None:
            return self._guaranteed(self._groups(self.scores_, self.labels_), coverage, "the fit")
        scores, labels, are_true = self.batch_
        if are_true:
            return self._guaranteed(self._groups(scores, labels), coverage, "the labelled batch")
        own = self._guaranteed(self._groups(self.scores_, self.labels_), coverage, "the fit")
        wanted = np.array([threshold(group, coverage) for group in self._groups(scores, labels)])
        return np.where(np.isinf(wanted), own, np.maximum(own, wanted))

    def _guaranteed(self, groups: list[np.ndarray], coverage: float, source: str) -> np.ndarray:
        limits = np.array([threshold(group, coverage) for group in groups])
        if np.isinf(limits).any():
            smallest = int(np.argmin([len(group) for group in groups]))
            whose = f" of each class, but class {smallest}" if self.per_class else f", but {source}"
            needed = rows_needed(coverage)
            if self._would_tune(needed + _TUNING_ROWS):
                whose = f" beside the {_TUNING_ROWS} that tune RAPS{whose}"
            raise ValueError(
                f"A coverage of {100 * coverage:g}% needs at least {needed:,} "
                f"held-out images{whose} had {len(groups[smallest]):,}. Fit on more, or lower "
                f"{option('coverage')}."
            )
        return limits

    def _read(self, scores: Scores) -> Outputs:
        outputs = Outputs.read(scores, self.from_logits)
        if outputs.multi_label:
            raise ValueError(
                "Prediction sets need one true class for each image, but the head is multi-label."
            )
        outputs.warn_if_probabilities()
        return outputs

    def _state(self) -> dict[str, Any]:
        """An unfitted one is saved where it is a setting of something else."""
        return {name: getattr(self, name) for name in self.saved_fields if hasattr(self, name)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored = cls()
        for name in cls.saved_fields:
            if "n_classes_" in state or not name.endswith("_"):
                setattr(restored, name, state[name])
        return restored
