"""Is a shifted batch's class mix stable, skewed, or down to a few classes?"""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from est_cert._base.outputs import softmax
from est_cert._base.saving import Saved

REGIMES = ("stable", "skewed", "few_classes")
STABLE, SKEWED, FEW_CLASSES = range(3)
REGIME_PRIOR = np.array([0.85, 0.10, 0.05])


@dataclass(frozen=True, eq=False)
class RegimeGate(Saved):
    """A logistic model, which gives way to the prior for a batch unlike any that it has seen."""

    key = "shift_aware.gate"
    saved_fields = ("limits", "centre", "weights", "intercepts", "precision")

    limits: np.ndarray  # (2, F): the range of each feature in the fit
    centre: np.ndarray  # (F,)
    weights: np.ndarray  # (F, regimes)
    intercepts: np.ndarray  # (regimes,)
    precision: np.ndarray  # (F, F): its quadratic form is below 1 for 99% of the fit's batches

    @classmethod
    def fit(cls, features: np.ndarray, regimes: np.ndarray) -> "RegimeGate":
        centre, spread = features.mean(axis=0), features.std(axis=0) + 1e-6
        standard = (features - centre) / spread
        model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(standard, regimes)
        precision = np.linalg.inv(np.cov(standard.T) + 0.01 * np.eye(len(centre)))
        usual = np.quantile(np.sum(standard @ precision * standard, axis=1), 0.99) + 1e-6
        return cls(
            limits=np.stack([features.min(axis=0), features.max(axis=0)]),
            centre=centre,
            weights=model.coef_.T / spread[:, None],
            intercepts=model.intercept_,
            precision=precision / np.outer(spread, spread) / usual,
        )

    def weigh(self, features: np.ndarray) -> np.ndarray:
        centred = np.clip(features, *self.limits) - self.centre
        posterior = softmax(centred @ self.weights + self.intercepts + np.log(REGIME_PRIOR))
        novelty = np.clip(centred @ self.precision @ centred - 1, 0, 1)
        return (1 - novelty) * posterior + novelty * REGIME_PRIOR
