"""A trained classifier with a calibrator on top."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from est_cert._arguments import check_choice, check_count
from est_cert._files import PathLike
from est_cert._progress import progress_bar
from est_cert.calibration import (
    CALIBRATORS,
    AccuracyEstimate,
    Calibrator,
    ShiftAwareCalibration,
    SurrogateCalibration,
)
from est_cert.calibration._base import ShiftCalibrator
from est_cert.calibration._evaluation import calibrated_outputs, evaluate_calibrator
from est_cert.calibration._shift_experts import MIN_BATCH
from est_cert.corruptions._corrupt import BYTE_RANGE, check_limits
from est_cert.methods import Predictor
from est_cert.methods._archive import write_archive
from est_cert.methods._chunks import Images, read_chunks
from est_cert.model import _shift_plan as plan
from est_cert.model._deployment import deployable_model, export_model
from est_cert.model._image_temperature import ImageTemperature
from est_cert.model._pixel_statistics import pixel_statistics
from est_cert.model._scorer import Scored, Scorer, Shifts

_FITTED = ("calibrator", "image_temperature", "image_shape", "pixel_range")


class CalibratedModel:
    """Makes a trained classifier's confidence believable. It never trains or alters the network.

    ``x`` is always an array, a ``tf.data.Dataset`` or a ``keras.utils.PyDataset``.

    Parameters
    ----------
    model : a Keras model, or a predictor of `est_cert.methods`
        With one image input, and a softmax, sigmoid or logits output.
    method : "temperature", "histogram", "isotonic", "surrogate", "shift_aware", or a calibrator
        A calibrator is cloned, and its own ``from_logits`` is set for you.
    from_logits : bool
        Whether the model gives logits. If it doesn't, they are read from its graph.
    value_range : (black, white)
        The pixel scale, for corrupting images that are not uint8.
    preprocess : Keras layer
        Turns pixels into what the model expects. It runs after any corruption, and is saved.
    corruption : name, function, or a list of them
        What "surrogate" (default contrast) and "shift_aware" (default nine, from all families)
        learn from. See `est_cert.corruptions.corrupt`.
    severities : list of numbers, or "even"
        "even" picks five between which accuracy falls in even steps.
    class_names : list of str
        Saved with the model, for ``est-cert predict``.
    batch_size : int
    seed : int
        For the corruptions.

    Attributes
    ----------
    calibrator_ : the fitted calibrator, such as a `TemperatureScaling` with its ``temperature_``
    image_temperature_ : None, unless the method is "shift_aware"
        Until the model is adapted, the most unusual images get 1 + its ``strength`` times the
        calibrator's temperature. Its other fields are internal.
    image_shape_, pixel_range_ : the shape of one image of the fit, and its extreme values
    """

    def __init__(
        self,
        model: keras.Model | Predictor,
        *,
        method: str | Calibrator = "temperature",
        from_logits: bool = False,
        value_range: Sequence[float] | None = None,
        preprocess: keras.Layer | None = None,
        corruption: plan.Corruptions | None = None,
        severities: Sequence[float] | str | None = None,
        class_names: Sequence[str] | None = None,
        batch_size: int = 64,
        seed: int = 0,
    ) -> None:
        if not isinstance(method, Calibrator):
            check_choice("method", method, CALIBRATORS)
        self.method = method
        self.from_logits = bool(from_logits)
        self.value_range = None if value_range is None else check_limits(value_range)
        self.preprocess = preprocess
        self.corruption = corruption
        self.severities = severities
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.batch_size = check_count("batch_size", batch_size)
        self.seed = check_count("seed", seed, minimum=0)
        self._scorer = Scorer(model, self.from_logits, preprocess, self.batch_size)
        self.model = self._scorer.model

    def fit(self, x: Images, y: Any = None, *, progress: bool = False) -> Self:
        """Fit the calibrator on images that the network was not trained on."""
        unfitted = (
            CALIBRATORS[self.method]() if isinstance(self.method, str) else clone(self.method)
        )
        calibrator = unfitted.set_params(from_logits=self._scorer.gives_logits)
        shifts = self._shifts(calibrator, x, y)
        is_shift_aware = isinstance(calibrator, ShiftAwareCalibration)
        scored = self._score(x, y, shifts, progress, with_statistics=is_shift_aware)
        self._check_scores(scored)
        if shifts:
            plan.warn_if_harmless(scored, calibrator.from_logits)
        options = {"shifted": scored.shifted} if shifts else {}
        self.calibrator_ = calibrator.fit(scored.clean, scored.labels, **options)
        self.image_temperature_ = None
        if is_shift_aware:
            self.image_temperature_ = ImageTemperature.fit(
                calibrator,
                scored.clean,
                scored.labels,
                scored.shifted,
                scored.statistics,
                self.value_range or BYTE_RANGE,
            )
        self.image_shape_, self.pixel_range_ = scored.image_shape, scored.pixel_range
        return self

    def predict(self, x: Images) -> np.ndarray:
        """Calibrated probabilities, in the shape that Keras's ``predict`` gives."""
        return calibrated_outputs(self._fitted(), self._softened_scores(x), np.float32)

    def predict_confidence(self, x: Images) -> np.ndarray:
        """The chance that each predicted class is right: shape (N,). It can be below 1/K."""
        return self._fitted().predict_confidence(self._softened_scores(x))

    def predict_top_k_confidence(self, x: Images) -> np.ndarray:
        """The chance that the top k hold the true class. See `SurrogateCalibration`."""
        if not isinstance(calibrator := self._fitted(), SurrogateCalibration):
            raise ValueError("Top-k confidence needs method=SurrogateCalibration(top_k=...).")
        return calibrator.predict_top_k_confidence(self.scores(x))

    def scores(self, x: Images) -> np.ndarray:
        """What ``calibrator_`` takes: logits where the network has them, or else probabilities.

        With them, one pass of the network can answer many questions to the calibrator. They
        leave out ``image_temperature_``.
        """
        return self._scorer.scores(x)

    def adapted_to(self, x: Images) -> Self:
        """A new model, calibrated for this unlabelled batch. This one stays as it is.

        The batch's correction takes the place of ``image_temperature_``.
        """
        if not isinstance(calibrator := self._fitted(), ShiftCalibrator):
            raise ValueError(
                f"{type(calibrator).__name__} can't adapt to a batch. Fit with the method "
                "'shift_aware' or 'surrogate'."
            )
        scores = self.scores(x)
        if isinstance(calibrator, ShiftAwareCalibration) and len(scores) < MIN_BATCH:
            warnings.warn(
                f"Adapting needs at least {MIN_BATCH} images, but got {len(scores)}, so this is "
                "plain temperature scaling. If you don't adapt, each image is judged alone.",
                stacklevel=2,
            )
        adapted = copy.copy(self)
        adapted.calibrator_ = calibrator.adapted_to(scores)
        return adapted

    def evaluate(self, x: Images, y: Any = None) -> dict[str, float]:
        """`est_cert.metrics.summarize` on labelled images.

        The calibration errors are those of `predict_confidence`.
        """
        calibrator = self._fitted()
        chunks = [
            (self._softened_scores(images), labels)
            for images, labels in read_chunks(x, y, labelled=True)
        ]
        return evaluate_calibrator(calibrator, *map(np.concatenate, zip(*chunks)))

    def estimate_accuracy(self, x: Images) -> AccuracyEstimate:
        """The accuracy on unlabelled images, with a 95% interval.

        Only with the method "shift_aware" does the interval allow for shift.
        """
        return self._fitted().estimate_accuracy(self.scores(x))

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` reads. An old file survives a failed write."""
        self._fitted()
        write_archive(path, self)

    def to_keras(self, *, with_confidence: bool = False) -> keras.Model:
        """A model of stock layers and ops, which runs where est_cert is not installed.

        It gives `predict`, or that and `predict_confidence` as a list of two outputs.
        """
        return deployable_model(
            self._scorer, self._fitted(), self._softening(), self.image_shape_, with_confidence
        )

    def export(self, path: PathLike, format: str = "keras", with_confidence: bool = False) -> None:
        """Write `to_keras` as "keras", "saved_model", "litert" or "onnx"."""
        export_model(self.to_keras(with_confidence=with_confidence), path, format)

    def _fitted(self) -> Calibrator:
        if not hasattr(self, "calibrator_"):
            raise NotFittedError("This CalibratedModel is not fitted. Call fit() on held-out data.")
        return self.calibrator_

    def _softening(self) -> ImageTemperature | None:
        """A batch says more than one image's pixels do, so adapting replaces this."""
        is_adapted = getattr(self.calibrator_, "adaptation_", None) is not None
        return None if is_adapted else self.image_temperature_

    def _soften(self, scores: np.ndarray, images: np.ndarray) -> np.ndarray:
        if (softening := self._softening()) is None:
            return scores
        if (*images.shape[1:], 1)[:3] != (*self.image_shape_, 1)[:3]:  # grey may lack its axis
            warnings.warn(
                f"The images have shape {images.shape[1:]}, and those of the fit had "
                f"{self.image_shape_}. Their pixels can't be compared, so this is plain "
                "temperature scaling. Resize them, or adapt to them.",
                stacklevel=4,
            )
            return scores
        statistics = pixel_statistics(images, softening.value_range)
        return softening.soften(scores, statistics, self._scorer.gives_logits)

    def _softened_scores(self, x: Images) -> np.ndarray:
        if self._softening() is None:
            return self.scores(x)
        return np.concatenate([self._soften(self.scores(part), part) for part, _ in read_chunks(x)])

    def _shifts(self, calibrator: Calibrator, x: Images, y: Any) -> Shifts:
        if not isinstance(calibrator, ShiftCalibrator):
            if self.corruption is not None or self.severities is not None:
                raise ValueError(
                    "corruption and severities apply only to the methods 'surrogate' and "
                    "'shift_aware'."
                )
            return {}
        corruptions = plan.resolve_corruptions(self.corruption, calibrator)
        if isinstance(self.severities, str):
            check_choice("severities", self.severities, ["even"])
            probe = self._score(x, y, plan.shifts_of(corruptions, plan.PROBE_SEVERITIES), False)
            return plan.evenly_harmful(corruptions, probe, calibrator.from_logits)
        return plan.shifts_of(corruptions, plan.resolve_severities(self.severities, calibrator))

    def _score(
        self, x: Images, y: Any, shifts: Shifts, progress: bool, with_statistics: bool = False
    ) -> Scored:
        total = x.shape[0] * (len(shifts) + 1) if hasattr(x, "shape") else None
        with progress_bar("Calibrating", total, shown=progress) as advance:
            return self._scorer.score_labelled(
                x,
                y,
                shifts,
                value_range=self.value_range,
                seed=[self.seed],
                advance=advance,
                with_statistics=with_statistics,
            )

    def _check_scores(self, scored: Scored) -> None:
        scores, n_classes = scored.clean, max(2, scored.clean.shape[1])
        if self.class_names is not None and len(self.class_names) != n_classes:
            raise ValueError(
                f"There are {len(self.class_names)} class names, but the model has {n_classes} "
                "classes."
            )
        if self._scorer.gives_logits or isinstance(self.model, Predictor):
            return
        saturated = (scores == 0).any(axis=1) | ((scores == 1).all(axis=1))
        if saturated.any():
            warnings.warn(
                f"The model's logits can't be read from a graph, and {saturated.mean():.1%} of its "
                "output rows are saturated at exactly 0 or 1. Make it return logits, and pass "
                "from_logits=True.",
                stacklevel=3,
            )

    def _saved_fields(self) -> dict[str, Any]:
        names = "model method from_logits value_range class_names batch_size seed"
        fields = {name: getattr(self, name) for name in names.split()}
        if self.preprocess is not None:
            fields["preprocess"] = self._scorer.preprocess_model(self.image_shape_)
        if self.corruption is not None:  # a function is code, so only its name is kept
            listed = plan.as_list(self.corruption)
            fields["corruption"] = [plan.name_of(entry) for entry in listed]
        if self.severities is not None:
            fields["severities"] = np.asarray(self.severities).tolist()
        return fields | {name: getattr(self, f"{name}_") for name in _FITTED}

    @classmethod
    def _from_saved_fields(cls, **fields: Any) -> Self:
        fitted = {f"{name}_": fields.pop(name) for name in _FITTED}
        restored = cls(**fields)
        vars(restored).update(fitted)
        return restored
