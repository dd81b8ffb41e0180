"""What a probability of 0 stands for. Rounding writes it for anything under half a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar

from est_cert._base.events import Weights, weights_of
from est_cert._base.features import sample_rows
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.inputs import COARSEST_STEP, smallest_positive
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs, log_softmax
from est_cert._base.saving import Saved
from est_cert.calibration._temperature_solver import solve_temperature

_UNDERFLOW = math.exp(LOWEST_GRAPH_LOGIT)
_FINEST_STEP = 1e-30  # a finer one is float32's own, and its zeros are as good as any other value
_INT8_STEP = 1 / 256  # such a sigmoid stops one step short of 1
_MAX_VALUES = 2**22
_TELLING_TIES = 5  # so many of the smallest value show a grid
_HARMLESS = 0.01  # of the mean confidence


@dataclass(frozen=True, eq=False)
class Zeros(Saved):
    """Each has shape (1,); or (2,) for a sigmoid, whose floats are coarser near 1 than near 0."""

    key = "zeros"

    step: np.ndarray
    value: np.ndarray
    limit: np.ndarray  # anything lower is a 0

    @classmethod
    def fit(cls, outputs: Outputs, labels: np.ndarray, weights: Weights) -> "Zeros":
        """The value that makes the labels likeliest, together with a temperature.

        A fixed share of the step won't do: the surer the network, the further below it they lie.
        """
        columns = outputs.values.T if outputs.is_sigmoid else [outputs.values]
        limit = np.full(len(columns), _UNDERFLOW)
        if outputs.is_sigmoid and columns[0].min() == _INT8_STEP:
            limit[0] = 1.5 * _INT8_STEP
        step = np.array([float(c.min(where=c >= low, initial=1)) for c, low in zip(columns, limit)])
        has_zeros = [one.min() < low for one, low in zip(columns, limit)]
        step = np.minimum(step, step[has_zeros].max()) if any(has_zeros) else step
        rows = sample_rows(len(outputs), _MAX_VALUES // outputs.n_classes)
        some = Outputs(outputs.values[rows], False, outputs.given_shape)
        labels, is_zero = labels[rows], some.values < limit
        counts = np.ones(len(rows)) if weights is None else weights[rows]
        if step.max() < _FINEST_STEP or not is_zero.any():
            return cls(step, step / 4, limit)

        def loss(depth: float) -> float:
            logits = np.where(is_zero, np.log(step / 2) - depth, some.logits)
            temperature, _ = solve_temperature(logits, labels, weights_of(rows, weights))
            log_proba = log_softmax(logits / temperature)
            # Half an imagined label among the zeros keeps them possible.
            on_zeros = counts @ np.sum(np.exp(log_proba) * is_zero, axis=1) + 1e-300
            return -counts @ log_proba[np.arange(len(rows)), labels] - math.log(on_zeros) / 2

        deepest = math.log(step.max() / _UNDERFLOW) - 1
        found = minimize_scalar(loss, bounds=(0, deepest), options={"xatol": 0.05})
        return cls(step, step / 2 * math.exp(-found.x), limit)

    @property
    def _matter(self) -> bool:
        return bool(self.step.max() >= _FINEST_STEP)

    def fill(self, outputs: Outputs) -> Outputs:
        """A 0 stays below the rest of its row, which may have been rounded more finely."""
        if outputs.are_logits or not self._matter or outputs.values.min() >= self.limit.max():
            return outputs
        is_zero = outputs.values < self.limit
        lowest = np.where(is_zero, 1, outputs.values).min(axis=1, keepdims=True)
        value = np.minimum(np.maximum(self.value, _UNDERFLOW), lowest / 2)
        filled = np.where(is_zero, value, outputs.values)
        totals = np.where(is_zero.any(axis=1), filled.sum(axis=1), 1)
        return replace(outputs, values=filled / totals[:, None])

    def fill_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        if not self._matter:
            return outputs
        ops, logits = outputs.ops, outputs.logits
        is_zero = ops.cast(ops.less(logits, outputs.constant(np.log(self.limit))), "float32")
        kept = logits * (1 - is_zero)
        ceiling = -ops.max(-kept, axis=-1, keepdims=True) - math.log(2)
        total = ops.maximum(outputs.row_sum(ops.exp(logits)), COARSEST_STEP)
        value = ops.log(total) + outputs.constant(np.log(np.maximum(self.value, _UNDERFLOW)))
        filled = kept + ops.minimum(is_zero * value, is_zero * ceiling)
        return outputs.with_logits(filled)

    def require_as_fine(self, outputs: Outputs, judge: Callable[[Outputs], np.ndarray]) -> None:
        """Refuse rows that were rounded far more than the fit's, if their confidence hangs on it.

        They can't be mended one by one, since a row of a 1 and zeros doesn't show its step.
        """
        if outputs.are_logits or (some := outputs[:1000]).values.all():
            return
        step = smallest_positive(some.values)
        n_ties = np.count_nonzero(np.abs(some.values / step - 1) < 0.05)
        if 5 * self.step.min() < step <= COARSEST_STEP and n_ties >= _TELLING_TIES:
            likelier = replace(self, step=np.array([step]), value=np.array([step / 100]))
            if np.abs(judge(likelier.fill(some)) - judge(self.fill(some))).mean() > _HARMLESS:
                raise ValueError(
                    f"These scores are rounded to steps of {step:.1g}, but the calibrator was "
                    "fitted on finer ones, so it can't tell what their zeros stand for. Give it "
                    "unrounded scores, or fit it on scores that are rounded the same way."
                )
