"""What the fit keeps of the calibration images."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from est_cert._base.features import Views, sample_rows, unit
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert.calibration._feature_aware._first_opinion import FirstOpinion
from est_cert.calibration._feature_aware._geometry import Ridge, centred, one_hot
from est_cert.calibration._feature_aware._projection import axis_count, main_axes
from est_cert.calibration._feature_aware._second_opinion import bounded_logits
from est_cert.calibration._feature_aware._shift_test import ShiftTest

_MIN_SAMPLE, _MAX_SAMPLE, _SAMPLE_PER_CLASS = 4096, 10_000, 10
_GOOD_ENOUGH = 0.9  # a probe with this share of the network's skill is relied on fully


def _sample_size(n_classes: int) -> int:
    """The most rows that are kept, which bounds the time and the memory."""
    return int(np.clip(_SAMPLE_PER_CLASS * n_classes, _MIN_SAMPLE, _MAX_SAMPLE))


@dataclass(frozen=True, eq=False)
class Reference(Saved):
    key = "feature_aware.reference"

    views: Views  # standardised, in half precision
    labels: np.ndarray
    logits: np.ndarray | None  # tempered, in half precision. Format 2 kept none
    shift_tests: list[ShiftTest]
    trust: np.ndarray  # in each view, from 0 to 1
    reliance: float  # on the features, rather than on the network's logits, from 0 to 1

    @classmethod
    def fit(cls, outputs: Outputs, labels: np.ndarray, temperature: float) -> "Reference":
        rows = sample_rows(len(labels), _sample_size(n_classes := outputs.n_classes))
        outputs, labels = outputs[rows], labels[rows]
        tests = [
            ShiftTest.fit(view, labels, n_classes, outputs.groups) for view in outputs.features
        ]
        views = [test.standardizer(view) for test, view in zip(tests, outputs.features)]
        targets = centred(one_hot(labels, n_classes))

        def probe_skill(view: np.ndarray) -> float:
            probe = Ridge(unit(view @ main_axes(view, axis_count(len(rows), n_classes))))
            return _skill(probe.left_out(targets).argmax(axis=1), labels)

        skills = np.array([probe_skill(view) for view in views])
        trust = np.clip((skills / skills.max() - 0.5) / 0.4, 0, 1)
        if not trust[1:].all():
            warnings.warn(
                "A witness's features don't tell the classes apart, so it is ignored. Check its "
                "pixel scale.",
                stacklevel=4,
            )
        reliance = min(1.0, float(skills.max() / _skill(outputs.top, labels) / _GOOD_ENOUGH))
        logits = np.maximum(bounded_logits(outputs) / temperature, -1e4).astype(np.float16)
        halves = tuple(view.astype(np.float16) for view in views)
        return cls(halves, labels, logits, tests, trust, reliance)

    @property
    def class_shares(self) -> np.ndarray:
        counts = self.shift_tests[0].counts + 1
        return (counts / counts.sum()).astype(np.float32)

    @cached_property
    def first_opinion(self) -> FirstOpinion:
        return FirstOpinion(self)

    def shift_score(self, batch: Outputs, effect: float) -> float:
        tests = zip(self.shift_tests, batch.features, self.trust)
        return max(test.score(view, batch.top, effect) for test, view, trust in tests if trust)


def _skill(guesses: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall above chance, so that a rare class counts too."""
    counts = np.bincount(labels)
    recalls = np.bincount(labels, guesses == labels)[counts > 0] / counts[counts > 0]
    return max(recalls.mean() - 1 / len(recalls), 1e-6)
