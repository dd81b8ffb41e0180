"""What a calibrator declares that it takes, and the checks that hold its input to that."""

from collections.abc import Mapping
from importlib import import_module
from numbers import Real
from typing import ClassVar

from sklearn.utils.validation import check_is_fitted

from est_cert._base.class_names import in_class_order
from est_cert._base.features import Features, require_widths
from est_cert._base.outputs import Outputs, Scores
from est_cert._base.saving import SavedEstimator
from est_cert._base.scored import Needs, ShiftKey
from est_cert.calibration._rows import RowHooks
from est_cert.calibration._zeros import Zeros

Shifted = dict[ShiftKey, Outputs]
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


class Declarations(RowHooks, SavedEstimator):
    """`Calibrator` describes the attributes."""

    titles: ClassVar[dict[str, str]]
    adapts: ClassVar[bool] = False
    learns_from_labels: ClassVar[bool] = False
    reclassifies: ClassVar[bool] = False
    detects_shift: ClassVar[bool] = False
    takes_weights: ClassVar[bool] = True
    gives_top_k: ClassVar[bool] = False
    keeps_class: bool = True
    _multi_label: ClassVar[bool] = False
    n_classes_: int
    class_names_: list[str] | None = None
    zeros_: Zeros | None = None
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
        return outputs.multi_label == cls._multi_label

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
        outputs = Outputs.of_user(scores, self.from_logits, multi_label=self._multi_label)
        if outputs.multi_label != self._multi_label:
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
