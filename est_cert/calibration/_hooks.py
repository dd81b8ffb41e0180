"""What a calibrator declares and supplies, and the checks that hold its input to that."""

from collections.abc import Mapping
from importlib import import_module
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.class_names import in_class_order
from est_cert._base.events import Labels, Weights, weights_of
from est_cert._base.features import Features, require_widths, sample_rows
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.groups import mean_size
from est_cert._base.outputs import Outputs, Scores
from est_cert._base.saving import SavedEstimator
from est_cert._base.scored import Needs, ShiftKey
from est_cert.calibration._accuracy import DoubtProfile
from est_cert.calibration._class_balance import ClassBalance
from est_cert.calibration._zeros import Zeros

Shifted = dict[ShiftKey, Outputs]
CONFIDENCE_MARGIN = 1e-12  # how far a confidence stays from 0 and 1
CHANCE_MARGIN = 1e-5  # how far, as a share of 1/K, a row's top entry stays above 1/K
_FLOAT32_MARGIN = 1e-7
_PROFILE_ROWS = 5000
# These have a default in the class, and are saved only by an instance that has its own.
OPTIONAL_FIELDS = (
    *("keeps_class", "class_names_", "conformal_sets_", "zeros_", "profile_"),
    *("balance_", "class_mix_", "operating_point_", "flag_log_odds_", "group_size_"),
)
_ABILITIES = {
    "adapts": "adapt to a batch",
    "detects_shift": "tell whether a batch has shifted",
    "learns_from_labels": "learn from a new batch's labels",
    "reclassifies": "reclassify a batch",
    "gives_top_k": "give a top-k confidence",
    "takes_weights": "use weights",
    "takes_features": "use features",
    "takes_shifted": "learn from corrupted images",
}


class Hooks(SavedEstimator):
    """`Calibrator` describes the attributes."""

    titles: ClassVar[dict[str, str]]
    adapts: ClassVar[bool] = False
    learns_from_labels: ClassVar[bool] = False
    reclassifies: ClassVar[bool] = False
    detects_shift: ClassVar[bool] = False
    takes_weights: ClassVar[bool] = True
    gives_top_k: ClassVar[bool] = False
    keeps_class: bool = True
    multi_label: ClassVar[bool] = False
    _most_classes: ClassVar[float] = np.inf
    n_classes_: int
    group_size_: float = 1.0
    profile_: DoubtProfile | None = None
    class_names_: list[str] | None = None
    zeros_: Zeros | None = None
    balance_: ClassBalance | None = None
    class_mix_: ClassBalance | None = None
    from_logits: bool

    @property
    def needs(self) -> Needs:
        """What it takes beside the scores. `CalibratedModel` and the audit provide that."""
        return Needs()

    @property
    def takes_features(self) -> bool:
        """Whether it supports ``features``. It then needs them to fit and to adapt."""
        return self.needs.features

    @property
    def takes_shifted(self) -> bool:
        """Whether it supports ``shifted`` in `fit`."""
        return bool(self.needs.severities)

    @property
    def reads_features(self) -> bool:
        """Whether each row's confidence, as it stands, depends on that row's features."""
        return False

    @property
    def is_shifted_(self) -> bool | None:
        """Whether the batch has shifted. None until adapted, or unless it `detects_shift`."""
        return None

    @property
    def finding(self) -> str:
        """What the fit found, if a few words can say it."""
        return ""

    @classmethod
    def suits(cls, outputs: Outputs) -> bool:
        """Whether it can be fitted on this kind of head. The audit skips it otherwise.

        Parameters
        ----------
        outputs : the result of `CalibratedModel.observe`

        Returns
        -------
        bool
        """
        return outputs.multi_label == cls.multi_label and outputs.n_classes <= cls._most_classes

    def require(self, *abilities: str) -> None:
        """Raise a ValueError, which names the methods that could, unless it has these abilities.

        Parameters
        ----------
        *abilities : str
            Names of its declarations, such as "adapts" or "takes_weights".
        """
        for ability in abilities:
            if not getattr(self, ability):
                kinds = import_module("est_cert.calibration").CALIBRATORS  # they import this file
                able = [repr(key) for key, kind in kinds.items() if getattr(kind(), ability)]
                raise ValueError(
                    f"The method {self.key!r} can't {_ABILITIES[ability]}; "
                    f"{' or '.join(able) or 'none'} can."
                )

    def _feature_widths(self) -> list[int] | None:
        """The columns in each array of the fit's features."""
        return None

    def _read(self, scores: Scores, features: Features | None = None) -> Outputs:
        outputs = Outputs.of_user(scores, self.from_logits, multi_label=self.multi_label)
        if outputs.multi_label != self.multi_label:
            raise ValueError(
                f"{type(self).__name__} doesn't suit this head: PerLabel is for several sigmoids "
                "(multi-label), and every other calibrator for a softmax or one sigmoid."
            )
        if features is not None:
            self.require("takes_features")
        return outputs.with_features(features)

    def _read_new(
        self, scores: Scores, features: Features | None = None, needs_features: bool = False
    ) -> Outputs:
        check_is_fitted(self, "n_classes_")
        outputs = self._read(in_class_order(scores, self.class_names_), features)
        outputs.require_classes(self.n_classes_)
        if needs_features or features is not None:
            self._require_features(outputs)
            if widths := self._feature_widths():
                require_widths(outputs.features, widths)
        if self.zeros_ is None:
            return outputs
        if not self.reads_features:
            self.zeros_.require_as_fine(
                outputs, lambda some: self._confidence(self._remapped(some))
            )
        return self.zeros_.fill(outputs)

    def _read_rows(self, scores: Scores, features: Features | None) -> Outputs:
        check_is_fitted(self, "n_classes_")
        return self._read_new(scores, features, self.reads_features)

    def _require_features(self, outputs: Outputs) -> None:
        if not outputs.features:
            raise ValueError(
                f"{type(self).__name__} needs the images' features, of shape (N, D): pass "
                "features=, or let CalibratedModel read them from the network."
            )

    def _read_shifted(
        self, shifted: Mapping[ShiftKey, Scores] | None, clean: Outputs, names: list[str] | None
    ) -> Shifted:
        if not isinstance(shifted, Mapping | None) or (self.needs.corruptions and not shifted):
            raise ValueError(
                "shifted must map (corruption name, severity) to the outputs on the corrupted "
                "images, and have at least one entry."
            )
        sets: Shifted = {}
        for key, scores in (shifted or {}).items():
            self.require("takes_shifted")
            is_pair = isinstance(key, tuple) and len(key) == 2
            if not (is_pair and isinstance(key[0], str) and isinstance(key[1], Real)):
                raise ValueError(
                    f"Keys of shifted must be (corruption name, severity); got {key!r}."
                )
            ordered = in_class_order(scores, names)
            sets[key] = Outputs.read(ordered, self.from_logits, f"shifted[{key!r}]")
            if sets[key].values.shape != clean.values.shape:
                raise ValueError(
                    f"shifted[{key!r}] has shape {sets[key].given_shape}, but scores has "
                    f"{clean.given_shape}. They must be outputs on the same images, row for row."
                )
        return sets

    # The hooks. Their input is checked, and holds only what the subclass declares that it takes.
    # Give `_confidence` and `_confidence_graph`, and the probabilities follow from those.

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        raise NotImplementedError

    def _adapted(
        self, outputs: Outputs, labels: np.ndarray | None = None, reclassify: bool = False
    ) -> Self:
        """A copy for this batch. ``labels`` is -1 for the rows that have none."""
        raise NotImplementedError

    def _graph(self, outputs: GraphOutputs) -> tuple[Tensor, Tensor]:
        outputs = self._remapped_graph(outputs)
        limits = (_FLOAT32_MARGIN, 1 - _FLOAT32_MARGIN)
        confidence = outputs.ops.clip(self._confidence_graph(outputs), *limits)
        return self._proba_graph(outputs, confidence), confidence

    def _remapped(self, outputs: Outputs) -> Outputs:
        """The outputs whose top class is the prediction. The hooks below get these."""
        return outputs

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        return outputs

    def _classes(self, outputs: Outputs) -> np.ndarray:
        return outputs.top

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        raise NotImplementedError

    def _bounded_confidence(self, outputs: Outputs) -> np.ndarray:
        return np.clip(self._confidence(outputs), CONFIDENCE_MARGIN, 1 - CONFIDENCE_MARGIN)

    def _beliefs(self, outputs: Outputs) -> np.ndarray:
        """(N, K): each class's chance. Unlike in `predict_proba`, any class may lead."""
        proba, top_entries = self._proba(outputs), (np.arange(len(outputs)), outputs.top)
        confidence = self._bounded_confidence(outputs)
        proba[top_entries] = 0
        proba *= ((1 - confidence) / np.maximum(proba.sum(axis=1), 1e-300))[:, None]
        proba[top_entries] = confidence
        return proba

    def _in_mix(self, outputs: Outputs) -> Outputs:
        """From `_remapped` outputs to the logits for the stated class mix."""
        assert self.class_mix_ is not None
        return self.class_mix_.applied(self._proba(outputs), outputs.given_shape)

    def _final_beliefs(self, outputs: Outputs) -> np.ndarray:
        """`_beliefs`, from the network's outputs and with any stated class mix."""
        outputs = self._remapped(outputs)
        return self._in_mix(outputs).proba() if self.class_mix_ else self._beliefs(outputs)

    def _row_temperature(self) -> float:
        """The temperature of the rows that `predict_proba` mixes."""
        return 1.0

    def _proba(self, outputs: Outputs) -> np.ndarray:
        proba, chance = outputs.proba(self._row_temperature()), 1 / outputs.n_classes
        top_entries = (np.arange(len(proba)), outputs.top)
        current = proba[top_entries]
        wanted = np.maximum(self._bounded_confidence(outputs), chance * (1 + CHANCE_MARGIN))
        lowering = wanted < current
        anchor = np.where(lowering, chance, 1.0)
        kept = (wanted - anchor) / (current - anchor)
        proba *= kept[:, None]
        proba += (lowering * (1 - kept) * chance)[:, None]
        proba[top_entries] = wanted
        return proba

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        raise ValueError(f"{type(self).__name__} can't be exported: it has no graph.")

    def _proba_graph(self, outputs: GraphOutputs, confidence: Tensor) -> Tensor:
        ops, chance = outputs.ops, 1 / outputs.n_classes
        proba = outputs.proba(self._row_temperature())
        current, wanted = outputs.top(proba), ops.maximum(confidence, chance * (1 + CHANCE_MARGIN))
        # A share of the way to the uniform row, or to the one-hot row; the other share is 0.
        down = ops.relu(current - wanted) / ops.maximum(current - chance, _FLOAT32_MARGIN)
        up = ops.relu(wanted - current) / ops.maximum(1 - current, _FLOAT32_MARGIN)
        return down * chance + (1 - down - up) * proba + up * outputs.is_top

    def _model_error(self, outputs: Outputs) -> float:
        return self.profile_.error(outputs.doubt(), self.group_size_) if self.profile_ else 0.0

    def _top_k_confidence(self, outputs: Outputs) -> np.ndarray:
        raise NotImplementedError

    @classmethod
    def _fields(cls) -> tuple[str, ...]:
        return ("from_logits", "n_rows_", "n_classes_", "misfit_", *cls.saved_fields)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {k: v for k, v in vars(self).items() if k in OPTIONAL_FIELDS}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored = super()._from_state(state)
        restored.__dict__.update({k: v for k, v in state.items() if k in OPTIONAL_FIELDS})
        return restored

    def _fitted_on(self, outputs: Outputs, labels: Labels, weights: Weights = None) -> Self:
        self.n_rows_, self.n_classes_ = len(outputs), outputs.n_classes
        if outputs.groups is not None:
            self.group_size_ = mean_size(outputs.groups)
        self.misfit_ = self._misfit(outputs, labels, weights)
        if not outputs.multi_label:
            rows = sample_rows(len(outputs), _PROFILE_ROWS)
            self.profile_ = DoubtProfile.fit(
                outputs[rows].doubt(), labels[rows], weights_of(rows, weights), self.n_classes_
            )
            self.balance_ = ClassBalance.fit(
                lambda some: self._proba(self._remapped(outputs[some])),
                labels,
                weights,
                self.n_classes_,
            )
        return self

    def _misfit(self, outputs: Outputs, labels: Labels, weights: Weights) -> float:
        def total(rows: slice) -> float:
            block = self._remapped(outputs[rows])
            gaps = (block.top == labels[rows]) - self._confidence(block)
            return float(gaps.sum() if weights is None else gaps @ weights[rows])

        totals = map_blocks(total, row_blocks(len(outputs), outputs.n_classes))
        return sum(totals) / float(len(labels) if weights is None else weights.sum())
