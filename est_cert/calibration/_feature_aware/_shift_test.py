"""Whether a batch's images have changed, whatever its class mix."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.stats import chi2

from est_cert._base.features import TINY, class_sums, sample_rows
from est_cert._base.groups import Groups, design_effect, mean_size
from est_cert._base.saving import Saved
from est_cert.calibration._base import MIN_BATCH
from est_cert.calibration._feature_aware._projection import Standardizer
from est_cert.calibration._scenes import scenes_of

_FALSE_ALARMS = 0.002  # if features were normal. Real ones have heavier tails
_PRIOR_ROWS = 3  # a class's own spread is mixed with that of all, as if from this many images
_ROWS_FOR_SHAPE = 512
_FREEDOM_KEPT = 0.5  # one class varies in fewer directions than all do together
_USUAL_COPIES = 1.5  # images in a scene. Most real sets have a few, which the limit allows for
_SUM_TO_ONE = 100.0


@dataclass(frozen=True, eq=False)
class ShiftTest(Saved):
    """The mean feature's move that no class mix explains, against its size by chance."""

    key = "feature_aware.shift_test"

    standardizer: Standardizer
    centres: np.ndarray  # (K, D)
    counts: np.ndarray  # (K,)
    variances: np.ndarray  # (K,), summed over the features
    limit: float  # the ratio to chance that an unshifted batch hardly ever passes
    n_directions: float | None = None  # in which a class's images vary. Format 2 has none
    design_effect: float = 1.0  # of the fit's groups or near copies, by which chance is larger

    @classmethod
    def fit(
        cls, view: np.ndarray, labels: np.ndarray, n_classes: int, groups: Groups
    ) -> "ShiftTest":
        standardizer = Standardizer.fit(view)
        rows, counts = standardizer(view), np.bincount(labels, minlength=n_classes)
        centres = class_sums(rows, labels, n_classes) / np.maximum(counts, 1)[:, None]
        residuals = rows - centres[labels]
        squares = np.bincount(labels, np.einsum("nd,nd->n", residuals, residuals), n_classes)
        freedom = np.maximum(counts - 1, 0)
        pooled = (squares.sum() + 1) / (freedom.sum() + 1)
        variances = (squares + _PRIOR_ROWS * pooled) / (freedom + _PRIOR_ROWS)
        variances[counts == 0] = 1  # the rows have unit length
        some = rows if freedom.sum() < len(rows) / 2 else residuals
        n_directions = max(1.0, float(directions(some)))
        degrees = max(1, _FREEDOM_KEPT * n_directions)
        limit = float(chi2.isf(_FALSE_ALARMS, degrees) / degrees)
        copies, n_seen = _many_copies(rows, labels, n_directions), int(np.count_nonzero(counts))
        effect = max(design_effect(residuals, units, n_seen) for units in (groups, copies))
        centres = centres.astype(np.float32)
        return cls(standardizer, centres, counts, variances, limit, n_directions, effect)

    def effect_in(self, view: np.ndarray, predicted: np.ndarray) -> float:
        """A batch's design effect: that of its own near copies, and at least the fit's."""
        if self.n_directions is None:
            return 1.0
        scenes = _many_copies(self.standardizer(view), predicted, self.n_directions)
        return max(self.design_effect, mean_size(scenes))

    def score(self, view: np.ndarray, predicted: np.ndarray, effect: float) -> float:
        """Above 1, the batch has shifted."""
        rows, is_seen = self.standardizer(view), self.counts > 0
        score, familiar = self._ratio(rows, predicted, effect), is_seen[predicted]
        # A shift can hide by piling its errors into a class that the fit never saw.
        if is_seen.mean() >= 0.5 and MIN_BATCH <= familiar.sum() < len(rows):
            return max(score, self._ratio(rows[familiar], predicted[familiar], effect))
        return score

    def direction(self, view: np.ndarray) -> np.ndarray:
        """Where the batch has moved, apart from the classes' directions. About of unit length.

        The length allows for chance, so that two batches' product doesn't depend on their sizes.
        """
        basis = np.linalg.svd(self.centres[self.counts > 0], full_matrices=False)[2]
        rows = self.standardizer(view)
        rows = rows - rows @ basis.T @ basis
        mean, by_chance = rows.mean(axis=0), rows.var(axis=0).sum() / max(1, len(rows) - 1)
        return mean / np.sqrt(max(mean @ mean - by_chance, mean @ mean / 2) + TINY)

    def _ratio(self, rows: np.ndarray, predicted: np.ndarray, effect: float) -> float:
        mean, is_seen = rows.mean(axis=0), self.counts > 0
        # A class that the fit never saw has no centre, so its share is read from the predictions.
        mix = np.bincount(predicted, minlength=len(self.counts)) / len(predicted) * ~is_seen
        mix[is_seen] = best_mix(self.centres[is_seen], mean, 1 - mix.sum())
        unexplained = mean - mix @ self.centres
        of_fit = self.design_effect * mix**2 / np.maximum(self.counts, 1)
        by_chance = self.variances @ (effect * mix / len(rows) + of_fit)
        return float(unexplained @ unexplained / (self.limit * by_chance + TINY))


def _many_copies(rows: np.ndarray, classes: np.ndarray, n_directions: float) -> Groups:
    scenes = scenes_of(rows, classes, n_directions)
    return scenes if mean_size(scenes) > _USUAL_COPIES else None


def best_mix(centres: np.ndarray, mean: np.ndarray, total: float = 1.0) -> np.ndarray:
    """The classes' shares, of this total, whose mix of ``centres`` is nearest to ``mean``."""
    system = np.vstack([centres.T, np.full(len(centres), _SUM_TO_ONE)])
    return nnls(system, np.append(mean, _SUM_TO_ONE * total), maxiter=30 * len(centres))[0]


def directions(rows: np.ndarray) -> float:
    """In how many directions the rows vary, were those all equal: tr(S)^2 / tr(S^2)."""
    rows = rows[sample_rows(len(rows), _ROWS_FOR_SHAPE)]
    products = (rows @ rows.T).astype(np.float64)
    lengths = products.diagonal().copy()
    np.fill_diagonal(products, 0)
    return lengths.mean() ** 2 / ((products**2).sum() / max(1, len(rows) * (len(rows) - 1)) + TINY)
