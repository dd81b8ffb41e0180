"""Vector scaling and Dirichlet calibration: linear maps of the log-probabilities.

Both are multinomial regression on tempered log-probabilities x, penalised towards the identity.

    logits = x + offsets + scales * (x - class centres) / spread + mixing @ (x - centre) / spread

Cross-validation chooses the penalties. Arrays have a row for each class, since NumPy reduces a
short last axis slowly.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.optimize import minimize

from est_cert._base.blocks import row_blocks
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.groups import Groups
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs, log_softmax
from est_cert.calibration._base import Shifted
from est_cert.calibration._temperature import SoftmaxCalibrator, fit_temperature

_LOWEST_TEMPERED = -60.0  # so that a masking logit of -1e30 can't swamp the others
_MAX_DOUBLE_VALUES = 2**14  # a larger fit runs in float32

Map = tuple[np.ndarray, np.ndarray]  # coefficients (K,) or (K, K), and intercepts (K,)
_MAX_ITERATIONS = 200
_N_FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # rows, after which the other folds aren't worth their time
_STEP, _WEAKEST = 4.0, 0.25  # the weakest allows a standard deviation of 2 in the logits
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 0.3, 0.03  # in standard errors


class _LinearCalibrator(SoftmaxCalibrator):
    saved_fields = ("coef_", "intercept_", "floor_")
    keeps_class = False
    _mixes_classes: ClassVar[bool]

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        temperature, n_classes = fit_temperature(outputs, labels, weights), outputs.n_classes
        self.floor_ = _LOWEST_TEMPERED * temperature
        if not outputs.are_logits:
            self.floor_ = max(self.floor_, LOWEST_GRAPH_LOGIT)
        # Left in, a class without rows would be driven to a probability of 0.
        seen, labels_among_seen = np.unique(labels, return_inverse=True)
        if len(seen) < n_classes:
            warnings.warn(
                f"{n_classes - len(seen)} of the {n_classes} classes have no held-out row, so they "
                "get only temperature scaling.",
                stacklevel=3,
            )
        dtype = np.float64 if outputs.values.size <= _MAX_DOUBLE_VALUES else np.float32
        tempered = np.empty((len(seen), len(outputs)), dtype)
        for rows in row_blocks(*outputs.values.shape):
            tempered[:, rows] = self._features(outputs[rows], dtype).T[seen] / temperature
        counts = np.ones(len(labels)) if weights is None else weights
        found, intercept = fit_by_cross_validation(
            Rows(tempered, labels_among_seen, counts), outputs.groups, self._mixes_classes
        )
        coef = np.eye(n_classes) if self._mixes_classes else np.ones(n_classes)
        if found.ndim == 2:
            coef[np.ix_(seen, seen)] = found
        else:  # the diagonal alone
            coef[(seen,) * coef.ndim] = found
        self.coef_, self.intercept_ = coef / temperature, np.zeros(n_classes)
        self.intercept_[seen] = intercept

    def _features(self, outputs: Outputs, dtype: type = np.float64) -> np.ndarray:
        features = log_softmax(outputs.logits, dtype)
        return np.maximum(features, self.floor_, out=features)

    def _remapped(self, outputs: Outputs) -> Outputs:
        features = self._features(outputs)
        mapped = features @ self.coef_.T if self._mixes_classes else features * self.coef_
        return Outputs(np.add(mapped, self.intercept_, out=mapped), True, outputs.given_shape)

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        ops, coef = outputs.ops, outputs.constant(self.coef_.T)
        features = ops.maximum(outputs.log_proba(), self.floor_)
        if not self._mixes_classes:
            return outputs.with_logits(features * coef + outputs.constant(self.intercept_))
        # A layer keeps the matrix among the weights; as a constant it would be saved as text.
        dense = outputs.keras.layers.Dense(
            self.n_classes_, kernel_initializer="zeros", trainable=False, dtype="float32"
        )
        logits = dense(features)
        dense.set_weights([coef, outputs.constant(self.intercept_)])
        return outputs.with_logits(logits)


class VectorScaling(_LinearCalibrator):
    """softmax(w * ln p + b), with a scale and an offset for each class. It may change the class.

    From Guo et al., "On Calibration of Modern Neural Networks". A penalty, chosen by
    cross-validation, holds it near temperature scaling where the rows are too few to do better.
    It learns the held-out rows' class balance, which should be that of new rows. A class without
    rows gets only the temperature.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities. The map is of ln p either way.

    Attributes
    ----------
    coef_, intercept_ : arrays of shape (K,)
        w and b.
    floor_ : float
        A lower ln p counts as this.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=1000)
    >>> logits = 2 * np.eye(3)[y] + rng.normal(size=(1000, 3)) + [2, 0, 0]  # class 0 is favoured
    >>> VectorScaling(from_logits=True).fit(logits, y).predict([[2, 1, 0]])
    array([1])
    """

    key, titles = "vector", {"vector": "Vector"}
    _mixes_classes = False


class DirichletCalibration(_LinearCalibrator):
    """softmax(W ln p + b), which also corrects confusions between classes. It may change the class.

    From Kull et al., "Beyond Temperature Scaling: Obtaining Well-Calibrated Multiclass
    Probabilities with Dirichlet Calibration". Cross-validation chooses their penalty off the
    diagonal, and a second one for the offsets and the diagonal. So with few rows for each class it
    falls back to vector scaling, and then to temperature scaling. As there, the held-out rows
    should have the class balance of new ones.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities. The map is of ln p either way.

    Attributes
    ----------
    coef_, intercept_ : arrays of shapes (K, K) and (K,)
        W and b.
    floor_ : float
        A lower ln p counts as this.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=1000)
    >>> logits = 2 * np.eye(3)[y] + rng.normal(size=(1000, 3))
    >>> swapped = logits[:, [1, 0, 2]]
    >>> DirichletCalibration(from_logits=True).fit(swapped, y).predict([[3, 0, 0]])
    array([1])
    """

    key, titles = "dirichlet", {"dirichlet": "Dirichlet"}
    _mixes_classes = True


@dataclass(frozen=True, eq=False)
class Rows:
    features: np.ndarray  # (K, N)
    labels: np.ndarray
    weights: np.ndarray

    def __getitem__(self, kept: np.ndarray) -> "Rows":
        return Rows(self.features.compress(kept, axis=1), self.labels[kept], self.weights[kept])

    @cached_property
    def true_entries(self) -> np.ndarray:
        return self.labels * len(self.labels) + np.arange(len(self.labels))

    def loss_and_proba(self, coef: np.ndarray, intercept: np.ndarray) -> tuple[float, np.ndarray]:
        """The summed NLL, and the probabilities times each row's weight."""
        x = self.features
        coef = coef.astype(x.dtype)
        logits = coef @ x if coef.ndim == 2 else coef[:, None] * x
        logits += intercept.astype(x.dtype)[:, None]
        logits -= logits.max(axis=0)
        of_true_class = logits.take(self.true_entries)
        proba = np.exp(logits, out=logits)
        totals = proba.sum(axis=0)
        proba *= (self.weights / totals).astype(x.dtype)
        return float(np.sum(self.weights * (np.log(totals) - of_true_class))), proba

    def loss_and_gradient(self, coef: np.ndarray, intercept: np.ndarray) -> tuple[float, Map]:
        loss, excess = self.loss_and_proba(coef, intercept)
        excess.reshape(-1)[self.true_entries] -= self.weights
        x = self.features
        of_coef = excess @ x.T if coef.ndim == 2 else np.einsum("kn,kn->k", excess, x)
        return loss, (of_coef, np.einsum("kn->k", excess))


class LinearMap:
    """The coordinates of the fit, in which the loss's curvature is nearly diagonal.

    Parameters are a (K, 2) array of offsets and scales, or (K, 2 + K) with the mixing, which is
    held along the features' principal axes. That rotation leaves its penalty as it is.
    """

    def __init__(self, rows: Rows) -> None:
        x, n_classes = rows.features, len(rows.features)
        _, variance = rows.loss_and_proba(np.ones(n_classes), np.zeros(n_classes))
        variance *= 1 - variance / rows.weights.astype(x.dtype)
        variance += (1e-9 * rows.weights).astype(x.dtype)  # saturated rows have none
        self._features, self._by_row = x, variance.sum(axis=0)
        self._by_class = variance.sum(axis=1, dtype=np.float64)
        self._class_centres = np.einsum("kn,kn->k", variance, x) / self._by_class
        deviations = x - self._class_centres.astype(x.dtype)[:, None]
        squares = np.einsum("kn,kn->k", variance, np.square(deviations, out=deviations))
        self._spread = max(float(np.sqrt(squares.sum() / self._by_class.sum())), 1e-3)
        self.own_curvature = np.column_stack([self._by_class, squares / self._spread**2])

    @cached_property
    def _principal(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The features' centre, variances and axes, among the rows that are in doubt."""
        shares = self._by_row / self._by_row.sum()
        centre = self._features @ shares
        deviations = self._features - centre[:, None]
        deviations *= np.sqrt(shares)
        variances, axes = np.linalg.eigh(deviations @ deviations.T)
        return centre, np.maximum(variances, 0), axes

    @property
    def mixing_curvature(self) -> np.ndarray:
        return np.outer(self._by_class, self._principal[1] / self._spread**2)

    def map_of(self, parameters: np.ndarray) -> Map:
        scales = parameters[:, 1] / self._spread
        intercept = parameters[:, 0] - scales * self._class_centres
        if parameters.shape[1] == 2:
            return 1 + scales, intercept
        centre, _, axes = self._principal
        mixing = parameters[:, 2:].astype(axes.dtype) @ axes.T / self._spread
        return np.diag(1 + scales) + mixing, intercept - mixing @ centre

    def solve(
        self, rows: Rows, penalties: np.ndarray, start: np.ndarray, tolerance: float
    ) -> np.ndarray:
        """Minimise NLL + sum(penalties * parameters^2) / 2, to ``tolerance`` standard errors.

        ``penalties`` has one entry for each column of the parameters.
        """
        curvature = self.own_curvature
        if len(penalties) > 2:
            curvature = np.hstack([curvature, self.mixing_curvature])
        units = 1 / np.sqrt(curvature + penalties)

        def penalised(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = rows.loss_and_gradient(*self.map_of(parameters))
            pull = penalties * parameters
            total = self._chained(*gradient) + pull
            return loss + float(np.vdot(pull, parameters)) / 2, (total * units).ravel()

        at_start = penalised(start)
        if np.abs(at_start[1]).max() <= tolerance:
            return start
        # SciPy's first step has length 1. At this scale that is Newton's step, and not a waste.
        reach = float(np.linalg.norm(at_start[1]))

        def moved(step: np.ndarray) -> np.ndarray:
            return start + reach * step.reshape(units.shape) * units

        def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = penalised(moved(step)) if step.any() else at_start
            return loss, reach * gradient

        options = {"gtol": reach * tolerance, "ftol": 0, "maxiter": _MAX_ITERATIONS, "maxcor": 6}
        found = minimize(
            objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
        )
        return moved(found.x)

    def _chained(self, of_coef: np.ndarray, of_intercept: np.ndarray) -> np.ndarray:
        """From the gradient of a map to that of its parameters."""
        diagonal = of_coef if of_coef.ndim == 1 else of_coef.diagonal()
        columns = [of_intercept, (diagonal - of_intercept * self._class_centres) / self._spread]
        if of_coef.ndim == 2:
            centre, _, axes = self._principal
            columns.append((of_coef - np.outer(of_intercept, centre)) @ axes / self._spread)
        return np.column_stack(columns)


Fold = tuple[Rows, Rows]  # to fit on, and to judge on
Choice = tuple[float, np.ndarray | None, list[np.ndarray]]  # loss, penalties, each fold's fit


def fit_by_cross_validation(rows: Rows, groups: Groups, mixes_classes: bool) -> Map:
    """First choose the penalty of each class's offset and scale, and then that of the mixing."""
    n_classes = len(rows.features)
    identity = np.ones(n_classes), np.zeros(n_classes)
    # Without a mistake, every fold would ask for ever more confidence.
    are_all_right = (rows.features.take(rows.true_entries) == rows.features.max(axis=0)).all()
    if are_all_right or not (folds := _folds(rows, groups)):
        return identity
    linear = LinearMap(rows)
    plain_loss = sum(held_out.loss_and_proba(*identity)[0] for _, held_out in folds)
    best: Choice = (plain_loss, None, [np.zeros((n_classes, 2))] * len(folds))
    own_path = _path(linear.own_curvature.mean())
    best = _descend(linear, folds, best, (np.full(2, one) for one in own_path))
    if mixes_classes:
        own = np.full(2, own_path[0]) if best[1] is None else best[1]
        path = _path(linear.mixing_curvature.mean(axis=0).max())
        best = _descend(linear, folds, best, (np.r_[own, np.full(n_classes, one)] for one in path))
    _, penalties, fits = best
    if penalties is None:
        return identity
    return linear.map_of(linear.solve(rows, penalties, np.mean(fits, axis=0), _FINAL_TOLERANCE))


def _path(curvature: float) -> np.ndarray:
    """Penalties from strong to weak. The first allows a fifth of the unpenalised change."""
    return np.unique(np.maximum(curvature * _STEP ** np.arange(1, -7, -1), _WEAKEST))[::-1]


def _descend(
    linear: LinearMap, folds: list[Fold], best: Choice, candidates: Iterable[np.ndarray]
) -> Choice:
    """Try each, starting from the fits of the last, until the held-out loss stops falling."""
    for penalties in candidates:
        starts = (np.pad(fit, [(0, 0), (0, len(penalties) - fit.shape[1])]) for fit in best[2])
        fits = [
            linear.solve(fitted_on, penalties, start, _SEARCH_TOLERANCE)
            for (fitted_on, _), start in zip(folds, starts)
        ]
        loss = sum(
            held_out.loss_and_proba(*linear.map_of(fit))[0]
            for (_, held_out), fit in zip(folds, fits)
        )
        if not loss < best[0]:
            break
        best = (loss, penalties, fits)
    return best


def _folds(rows: Rows, groups: Groups) -> list[Fold]:
    """Dealt by the groups' content, so that neither the rows' order nor their copies matter.

    They are not stratified: that would reward learning the chance in the classes' counts.
    """
    keys = rows.features.sum(axis=0, dtype=np.float64) + 1j * rows.labels
    if groups is not None:
        lowest = np.full(groups.max() + 1, np.inf, complex)
        np.minimum.at(lowest, groups, keys)
        keys = lowest[groups]
    distinct, ranks = np.unique(keys, return_inverse=True)
    if len(distinct) < _N_FOLDS:
        return []
    folds, n_held_out = [], 0.0
    for fold in range(_N_FOLDS):
        held_out = ranks % _N_FOLDS == fold
        folds.append((rows[~held_out], rows[held_out]))
        if (n_held_out := n_held_out + rows.weights[held_out].sum()) >= _ENOUGH_HELD_OUT:
            break
    return folds
