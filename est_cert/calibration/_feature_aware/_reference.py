"""What the fit keeps of the calibration images."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from est_cert._base.features import Views, sample_rows, unit
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert.calibration._feature_aware._projection import main_axes
from est_cert.calibration._feature_aware._ridge import Ridge, centred, one_hot
from est_cert.calibration._feature_aware._settings import Settings
from est_cert.calibration._feature_aware._shift_test import ShiftTest

_MIN_SAMPLE, _MAX_SAMPLE, _SAMPLE_PER_CLASS = 4096, 10_000, 10
_MAX_AXES, _ROWS_PER_AXIS = 256, 5
_PRIOR_ROWS = 5  # for each class, so that chance in a small set isn't taken for its class mix


def sample_size(n_classes: int) -> int:
    """The most rows that are kept, which bounds the time and the memory."""
    return int(np.clip(_SAMPLE_PER_CLASS * n_classes, _MIN_SAMPLE, _MAX_SAMPLE))


def axis_count(n_rows: int, n_classes: int, settings: Settings) -> int:
    wanted = max(settings.n_axes, min(2 * n_classes, _MAX_AXES))
    return min(wanted, max(n_classes, n_rows // _ROWS_PER_AXIS))


@dataclass(frozen=True, eq=False)
class Reference(Saved):
    key = "feature_aware.reference"
    saved_fields = ("views", "labels", "shift_tests", "trust", "reliance", "class_spread")

    views: Views  # standardised, in half precision
    labels: np.ndarray
    shift_tests: list[ShiftTest]
    trust: np.ndarray  # in each view, from 0 to 1
    reliance: float  # on a second opinion at all, from 0 to 1
    class_spread: float

    @classmethod
    def fit(cls, outputs: Outputs, labels: np.ndarray, settings: Settings) -> "Reference":
        rows = sample_rows(len(labels), sample_size(n_classes := outputs.n_classes))
        outputs, labels = outputs[rows], labels[rows]
        tests = [ShiftTest.fit(view, labels, n_classes) for view in outputs.features]
        views = [test.standardizer(view) for test, view in zip(tests, outputs.features)]
        targets = centred(one_hot(labels, n_classes))
        n_axes = axis_count(len(rows), n_classes, settings)

        def probe_skill(view: np.ndarray) -> float:
            probe = Ridge(unit(view @ main_axes(view, n_axes, settings.whitening)))
            return _skill(probe.left_out(targets).argmax(axis=1), labels)

        skills = np.array([probe_skill(view) for view in views])
        trust = np.clip((skills / skills.max() - 0.5) / 0.4, 0, 1)
        reliance = float(np.clip((skills.max() / _skill(outputs.top, labels) - 0.4) / 0.3, 0, 1))
        halves = tuple(view.astype(np.float16) for view in views)
        return cls(halves, labels, tests, trust, reliance, class_spread(outputs.top))

    def shift_score(self, batch: Outputs) -> float:
        tests = zip(self.shift_tests, batch.features, self.trust)
        return max(test.score(view, batch.top) for test, view, trust in tests if trust)

    def class_shares(self, n_classes: int) -> np.ndarray:
        counts = np.bincount(self.labels, minlength=n_classes) + _PRIOR_ROWS
        return counts / counts.sum()

    def warn_if_weak(self) -> None:
        if self.reliance < 0.5:
            warnings.warn(
                "The calibration images are too few, for so many classes, to tell the classes "
                "apart by their features. Adapting will notice a shift, but correct little of it. "
                "Fit on ten images of each class or more.",
                stacklevel=3,
            )
        elif not self.trust[1:].all():
            warnings.warn(
                "A witness's features don't tell the classes apart, so it is ignored. Check its "
                "pixel scale.",
                stacklevel=3,
            )


def class_spread(predicted: np.ndarray) -> float:
    """How many equally common classes would have this entropy."""
    shares = np.unique(predicted, return_counts=True)[1] / len(predicted)
    return math.exp(-shares @ np.log(shares))


def _skill(guesses: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall above chance, so that a rare class counts too."""
    counts = np.bincount(labels)
    recalls = np.bincount(labels, guesses == labels)[counts > 0] / counts[counts > 0]
    return max(recalls.mean() - 1 / len(recalls), 1e-6)
