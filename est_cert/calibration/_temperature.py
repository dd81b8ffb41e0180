"""Temperature scaling."""

import warnings

import numpy as np

from est_cert._base.events import Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert.calibration._base import Calibrator, Shifted
from est_cert.calibration._temperature_solver import solve_temperature


class TemperatureScaling(Calibrator):
    """softmax(logits / T), with the one T that minimises NLL.

    From Guo et al., "On Calibration of Modern Neural Networks".

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits. Prefer them: a probability that has underflowed to 0 has
        lost its logit.

    Attributes
    ----------
    temperature_ : float
        From 0.001 to 1,000. Above 1, the model was overconfident.

    Examples
    --------
    >>> scaling = TemperatureScaling().fit([0.99] * 100, [1] * 80 + [0] * 20)
    >>> round(scaling.temperature_, 4), scaling.predict_proba([0.99]).round(4)
    (3.3147, array([0.8]))
    """

    key, titles = "temperature", {"temperature": "Temperature"}
    saved_fields = ("temperature_",)

    def _fit(
        self, outputs: Outputs, labels: np.ndarray, weights: Weights, shifted: Shifted
    ) -> None:
        self.temperature_ = fit_temperature(outputs, labels, weights)

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return 1 - outputs.doubt(self.temperature_)

    def _proba(self, outputs: Outputs) -> np.ndarray:
        return outputs.proba(self.temperature_)

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        return outputs.top(outputs.proba(self.temperature_))

    def _proba_graph(self, outputs: GraphOutputs, confidence: Tensor) -> Tensor:
        return outputs.proba(self.temperature_)


def fit_temperature(outputs: Outputs, labels: np.ndarray, weights: Weights = None) -> float:
    if not outputs.are_logits:
        n_lost = np.count_nonzero(outputs.values[np.arange(len(labels)), labels] == 0)
        if n_lost:
            warnings.warn(
                f"The scores are saturated: {n_lost} rows give their true class a probability of "
                "exactly 0, which distorts the temperature. Pass logits if you can.",
                stacklevel=4,
            )
    temperature, problem = solve_temperature(outputs.logits, labels, weights)
    if problem:
        warnings.warn(
            f"These data cannot determine the temperature: {problem}. Using T = {temperature:.4g}.",
            stacklevel=4,
        )
    return temperature
