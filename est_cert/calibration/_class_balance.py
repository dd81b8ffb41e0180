"""What a fit must remember so that its probabilities can be moved to another class mix.

From Alexandari et al., "Maximum Likelihood with Bias-Corrected Calibration is Hard-To-Beat at Label
Shift Adaptation": Bayes' rule moves the odds correctly only once each class's bias is gone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from est_cert._base.class_mix import weights_for_mix
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs, log_of, log_softmax
from est_cert._base.saving import Saved

_MOST_VALUES, _MOST_OF_A_CLASS = 2**19, 5000
_MOST_STEPS, _TOLERANCE = 200, 1e-5
_FLOOR = 1e-30  # float32 runtimes can still take its logarithm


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

    def at(self, shares: np.ndarray) -> "ClassBalance":
        moved = log_of(weights_for_mix(shares, self.shares))
        return replace(self, bias=self.bias + moved, shares=shares)

    def shares_in(self, proba: np.ndarray, stated: np.ndarray) -> np.ndarray:
        """A batch's likeliest class mix, drawn to the stated one as far as chance explains."""
        is_seen = self.shares > 0
        likelihoods = self.applied(proba, proba.shape).proba() / np.where(is_seen, self.shares, 1)
        shares = self.shares
        for _ in range(_MOST_STEPS):  # of expectation maximisation
            before = shares
            shares = before * ((1 / (likelihoods @ before)) @ likelihoods) / len(proba)
            if np.abs(shares - before).sum() < _TOLERANCE:
                break
        # As in James and Stein's estimator: the gain in likelihood, against what noise gains.
        gain = np.sum(log_of(likelihoods @ shares) - log_of(likelihoods @ stated))
        by_chance = (is_seen.sum() - 1) / 2
        return shares + (stated - shares) * (by_chance / gain if gain > by_chance else 1)

    def applied(self, proba: np.ndarray, given_shape: tuple[int, ...]) -> Outputs:
        return Outputs(
            self.power * np.log(np.maximum(proba, _FLOOR)) + self.bias, True, given_shape
        )

    def graph(self, outputs: GraphOutputs, proba: Tensor) -> Tensor:
        logs = outputs.ops.log(outputs.ops.maximum(proba, _FLOOR))
        return outputs.ops.softmax(self.power * logs + outputs.constant(self.bias))
