"""What a fit must remember so that its probabilities can be moved to another class mix.

From Alexandari et al., "Maximum Likelihood with Bias-Corrected Calibration is Hard-To-Beat at Label
Shift Adaptation": Bayes' rule moves the odds correctly only once each class's bias is gone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize

from est_cert._base.class_names import outputs_of
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs, log_of, log_softmax
from est_cert._base.saving import Saved

_MOST_VALUES, _MOST_OF_A_CLASS = 2**19, 5000
_FLOOR = 1e-30  # float32 runtimes can still take its logarithm
_ROUNDING = 0.0101  # in the shares' sum, as from three thirds of 0.33

Shares = ArrayLike | Mapping[str, float]


@dataclass(frozen=True, eq=False)
class ClassBalance(Saved):
    """softmax(power * log(proba) + bias) is unbiased where the classes have these shares."""

    key = "class_balance"

    power: float
    bias: np.ndarray
    shares: np.ndarray

    @classmethod
    def fit(
        cls, proba_of: Callable[[np.ndarray], np.ndarray], labels: Labels, weights: Weights, k: int
    ) -> "ClassBalance":
        totals = np.bincount(labels, weights, k)
        limit = np.clip(_MOST_VALUES // k**2, 1, _MOST_OF_A_CLASS)
        luck = np.random.default_rng(0).random(len(labels))
        rows = np.flatnonzero(luck * np.bincount(labels)[labels] <= limit)  # rare classes whole
        logs, labels = np.log(np.maximum(proba_of(rows), _FLOOR)), labels[rows]
        counts = np.ones(len(rows)) if weights is None else weights[rows]
        shares, worth = totals / totals.sum(), counts.sum()
        counts = counts * shares[labels] / np.bincount(labels, counts)[labels]
        stiffness, own = np.sqrt(k) / 10 / worth, (np.arange(len(rows)), labels)
        scales = np.sqrt(np.r_[1, shares] + stiffness)  # so that all steps are of one size

        def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            moves = scaled / scales
            errors = log_softmax((1 + moves[0]) * logs + moves[1:])
            total = stiffness * moves @ moves / 2 - counts @ errors[own]
            np.exp(errors, out=errors)[own] -= 1
            slopes = np.r_[counts @ np.einsum("nk,nk->n", errors, logs), counts @ errors]
            return total, (slopes + stiffness * moves) / scales

        bounds = [(-0.9, None)] + [(None, None)] * k  # the classes keep their order
        found = minimize(loss, np.zeros(k + 1), jac=True, bounds=bounds, tol=1e-6).x / scales
        return cls(float(1 + found[0]), found[1:], shares)

    def at(self, shares: Shares, class_names: list[str] | None) -> "ClassBalance":
        wanted = _checked_shares(shares, class_names or [*map(str, range(len(self.shares)))])
        if (unseen := (wanted > 0) & (self.shares == 0)).any():
            raise ValueError(
                f"The fit had no row of class {unseen.argmax()}, so its bias is unknown. Fit on "
                "rows of every class."
            )
        moved = log_of(wanted) - np.log(np.where(self.shares > 0, self.shares, 1))
        return replace(self, bias=self.bias + moved, shares=wanted)

    def applied(self, proba: np.ndarray, given_shape: tuple[int, ...]) -> Outputs:
        return Outputs(
            self.power * np.log(np.maximum(proba, _FLOOR)) + self.bias, True, given_shape
        )

    def graph(self, outputs: GraphOutputs, proba: Tensor) -> Tensor:
        logs = outputs.ops.log(outputs.ops.maximum(proba, _FLOOR))
        return outputs.ops.softmax(self.power * logs + outputs.constant(self.bias))


def _checked_shares(shares: Shares, class_names: list[str]) -> np.ndarray:
    n_classes = len(class_names)
    if hasattr(shares, "keys"):  # also a pandas Series, whose order is its own
        named, shares = dict(cast(Mapping, shares)), np.full(n_classes, np.nan)
        shares[outputs_of([*named], class_names, "the shares")] = [*named.values()]
    given = np.asarray(shares, np.float64).ravel()
    if len(given) == 1 and n_classes == 2:
        given = np.r_[1 - given, given]
    if len(given) != n_classes or not (given >= 0).all():
        raise ValueError(
            f"The class mix must have a share from 0 to 1 for each of the {n_classes} classes; got "
            f"{np.asarray(shares).tolist()}."
        )
    if abs(given.sum() - 1) > _ROUNDING:
        raise ValueError(f"The classes' shares must sum to 1, but sum to {given.sum():g}.")
    return given / given.sum()
