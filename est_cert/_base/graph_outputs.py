"""`Outputs` as symbolic tensors, in which a calibrator restates itself for export.

Only ops that survive LiteRT and ONNX are used, and every tensor keeps two axes: (N, K) or (N, 1).
In a sum of both, the column goes first: Keras 3.13 takes a second (N, 1) for a bias if N equals K.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from est_cert._base.features import TINY
from est_cert._base.outputs import DOUBT_FLOOR

Tensor = Any


@dataclass(eq=False)
class GraphOutputs:
    keras: ModuleType  # handed in, so that the calibrators never import it
    logits: Tensor
    pixel_statistics: Tensor = None
    prefix: str = ""  # keeps the layers' names apart
    features: tuple[Tensor, ...] = ()

    def __post_init__(self) -> None:
        self.ops, self.n_classes = self.keras.ops, self.logits.shape[-1]
        # The first of the largest. Keras's argmax uses bit operations, which ONNX lacks.
        ranks = self.constant(np.arange(self.n_classes, 0, -1))
        self.is_top = self._is_largest(self._is_largest(self.logits) * ranks)
        self._proba: dict[float, Tensor] = {}

    def with_logits(self, logits: Tensor) -> "GraphOutputs":
        return replace(self, logits=logits)

    def label(self, index: int) -> "GraphOutputs":
        """One sigmoid of a multi-label head, whose ``logits`` are each label's log-odds."""
        odds = self.logits[:, index : index + 1]
        return GraphOutputs(self.keras, self.two_logits(odds), prefix=f"label_{index}_")

    def two_logits(self, odds: Tensor) -> Tensor:
        """From (N, 1) log-odds. LiteRT would fix a joined column of zeros at batch size 1."""
        return odds * self.constant([0, 1])

    def log_proba(self) -> Tensor:
        gaps = self.logits - self.ops.max(self.logits, axis=-1, keepdims=True)
        return gaps - self.ops.log(self.row_sum(self.ops.exp(gaps)))

    def proba(self, temperature: float = 1.0) -> Tensor:
        if temperature not in self._proba:
            name = self.prefix + "temperature" + (f"_{len(self._proba)}" if self._proba else "")
            scaling = self.keras.layers.Rescaling(1 / temperature, name=name, dtype="float32")
            self._proba[temperature] = self.ops.softmax(scaling(self.logits))
        return self._proba[temperature]

    def top(self, values: Tensor) -> Tensor:
        """Each row's entry for the predicted class."""
        return self.row_sum(values * self.is_top)

    def doubt(self) -> Tensor:
        return self.ops.maximum(self.row_sum(self.proba() * (1 - self.is_top)), DOUBT_FLOOR)

    def look_up(self, edges: np.ndarray, table: np.ndarray) -> Tensor:
        """The row of ``table`` for each doubt's bin. There is one row more than there are edges.

        It counts edges, since ``searchsorted`` survives neither LiteRT nor ONNX.
        """
        ops, never_empty = self.ops, self.constant([*edges, 2])
        bins = ops.sum(ops.cast(ops.greater(self.doubt(), never_empty), "int32"), axis=-1)
        return ops.take(self.constant(table).reshape(len(table), -1), bins, axis=0)

    def row_sum(self, values: Tensor) -> Tensor:
        return self.ops.sum(values, axis=-1, keepdims=True)

    def length(self, rows: Tensor) -> Tensor:
        return self.ops.sqrt(self.row_sum(rows * rows) + TINY)

    @staticmethod
    def constant(values: Any) -> np.ndarray:
        return np.asarray(values, np.float32)

    def _is_largest(self, values: Tensor) -> Tensor:
        largest = self.ops.max(values, axis=-1, keepdims=True)
        return self.ops.cast(self.ops.equal(values, largest), "float32")
