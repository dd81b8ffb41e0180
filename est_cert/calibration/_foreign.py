"""Finding images that belong to no class."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from est_cert._base.arguments import check_fraction
from est_cert._base.blocks import row_blocks
from est_cert._base.features import TINY, Features, check_features, require_widths, sample_rows
from est_cert._base.files import PathLike
from est_cert._base.inputs import as_numbers, check_labels
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved, save
from est_cert.calibration._familiar import Familiar
from est_cert.calibration._nonconformity import rows_needed, threshold

_N_FOLDS = 5
_MIN_SAMPLE, _MAX_SAMPLE, _SAMPLE_PER_CLASS = 2048, 10_000, 10
_BLOCK_VALUES = 2**22


class ForeignDetector(Saved, BaseEstimator):
    """Flags images whose features are unlike those of every class.

    It adds two standardised signs, in features of unit length: the Mahalanobis distance to the
    nearest class (Lee et al., "A Simple Unified Framework for Detecting Out-of-Distribution Samples
    and Adversarial Attacks"), and the angle to the nearest images (Sun et al.,
    "Out-of-Distribution Detection with Deep Nearest Neighbors"). Through `CalibratedModel` it adds
    a third, which helps: how little the top logit stands out. Images from a new camera look
    foreign too.

    Parameters
    ----------
    false_alarms : float, default=0.05
        The share of ordinary images that is flagged, at most. It is set by cross-validation, and
        needs 1 / false_alarms images.

    Attributes
    ----------
    threshold_ : float
        `is_foreign` is `foreignness` above this.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(2, size=200)
    >>> detector = ForeignDetector().fit(9 * np.eye(2, 8)[y] + rng.normal(size=(200, 8)), y)
    >>> detector.is_foreign(9 * np.eye(8)[[0, 5]])
    array([False,  True])
    """

    key = "foreign_detector"
    saved_fields = (
        "false_alarms",
        "familiar_",
        "centre_",
        "weights_",
        "ordinary_",
        "reads_logits_",
    )

    def __init__(self, *, false_alarms: float = 0.05) -> None:
        self.false_alarms = false_alarms

    @property
    def threshold_(self) -> float:
        """See the class's attributes."""
        limit = threshold(self.ordinary_, 1 - check_fraction("false_alarms", self.false_alarms))
        if math.isinf(limit):
            raise ValueError(
                f"To flag only {100 * self.false_alarms:g}% of ordinary images, the fit needs "
                f"{rows_needed(1 - self.false_alarms):,} of them, but had {len(self.ordinary_):,}."
            )
        return limit

    def fit(self, features: Features | Outputs, y: ArrayLike) -> Self:
        """Fit on held-out images of the known classes. It keeps a bounded sample of the features.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them
            What the network's last layer takes, and then any witnesses' embeddings.
        y : array of shape (N,), or one-hot
            The true classes.

        Returns
        -------
        self
        """
        check_fraction("false_alarms", self.false_alarms)
        self.reads_logits_ = isinstance(features, Outputs)
        views, margins = self._read(features)
        given = as_numbers(y, "y")
        n_classes = given.shape[1] if given[0].size > 1 else int(given.max()) + 1
        labels = check_labels(given, (len(views[0]), n_classes), "y")
        if len(labels) < _N_FOLDS:
            raise ValueError(f"The fit needs at least {_N_FOLDS} images; got {len(labels)}.")
        limit = np.clip(_SAMPLE_PER_CLASS * n_classes, _MIN_SAMPLE, _MAX_SAMPLE)
        rows = sample_rows(len(labels), max(limit, math.ceil(20 / self.false_alarms)))
        views, labels = [view[rows] for view in views], labels[rows]
        folds = np.random.default_rng(0).permutation(len(rows)) % _N_FOLDS
        signs = np.empty((len(rows), 2 * len(views)))
        for held in (folds == fold for fold in range(_N_FOLDS)):
            fits = [Familiar.fit(view[~held], labels[~held]) for view in views]
            signs[held] = np.hstack([fit.signs(view[held]) for fit, view in zip(fits, views)])
        signs = np.hstack([signs, margins[rows]])
        self.centre_, self.weights_ = signs.mean(axis=0), 1 / (signs.std(axis=0) + TINY)
        self.weights_[: 2 * len(views)] /= 2 * len(views)  # the logits have half of the say
        self.ordinary_ = np.sort((signs - self.centre_) @ self.weights_)
        self.familiar_ = [Familiar.fit(view, labels) for view in views]
        return self

    def foreignness(self, features: Features | Outputs) -> np.ndarray:
        """How strange each image is. Ordinary ones score about 0.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them

        Returns
        -------
        array of shape (N,)
            Higher is stranger.
        """
        check_is_fitted(self, "familiar_")
        views, margins = self._read(features)
        require_widths(views, [len(one.axes) for one in self.familiar_])
        widest = max(max(one.points.shape) for one in self.familiar_)

        def signs(rows: slice) -> np.ndarray:
            return np.hstack([one.signs(view[rows]) for one, view in zip(self.familiar_, views)])

        found = np.vstack([signs(rows) for rows in row_blocks(len(margins), widest, _BLOCK_VALUES)])
        return (np.hstack([found, margins]) - self.centre_) @ self.weights_

    def is_foreign(self, features: Features | Outputs) -> np.ndarray:
        """Whether each image seems to belong to no class.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them

        Returns
        -------
        booleans of shape (N,)
        """
        return self.foreignness(features) > self.threshold_

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` opens without Keras.

        Parameters
        ----------
        path : path
            An old file there survives a failed write.
        """
        check_is_fitted(self, "familiar_")
        save(path, self)

    def _read(self, features: Features | Outputs) -> tuple[Any, np.ndarray]:
        """The views, and a column for the logits' sign if the fit had one."""
        if not isinstance(features, Outputs):
            if self.reads_logits_:
                raise ValueError("This detector was fitted through CalibratedModel; ask that.")
            views = check_features(features)
            return views, np.empty((len(views[0]), 0))
        logits = features.logits
        margins = logits.mean(axis=1, dtype=np.float64) - logits.max(axis=1)
        return features.features, margins[:, None][:, : self.reads_logits_]

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored = cls()
        for name in cls.saved_fields:
            setattr(restored, name, state[name])
        return restored
