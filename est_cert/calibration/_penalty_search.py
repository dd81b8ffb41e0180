"""The penalties of vector scaling and Dirichlet calibration, by cross-validation."""

from collections.abc import Iterable

import numpy as np

from est_cert.calibration._linear_map import LinearMap, Map, Rows

_N_FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # rows, after which the other folds aren't worth their time
_STEP, _WEAKEST = 4.0, 0.25  # the weakest allows a standard deviation of 2 in the logits
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 0.3, 0.03  # in standard errors

Fold = tuple[Rows, Rows]  # to fit on, and to judge on
Choice = tuple[float, np.ndarray | None, list[np.ndarray]]  # loss, penalties, each fold's fit


def fit_by_cross_validation(rows: Rows, mixes_classes: bool) -> Map:
    """First choose the penalty of each class's offset and scale, and then that of the mixing."""
    n_classes = len(rows.features)
    identity = np.ones(n_classes), np.zeros(n_classes)
    # Without a mistake, every fold would ask for ever more confidence.
    if rows.are_all_right or not (folds := _folds(rows)):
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


def _folds(rows: Rows) -> list[Fold]:
    """Dealt by the rows' content, so that neither their order nor their copies matter.

    They are not stratified: that would reward learning the chance in the classes' counts.
    """
    keys = rows.features.sum(axis=0, dtype=np.float64) + 1j * rows.labels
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
