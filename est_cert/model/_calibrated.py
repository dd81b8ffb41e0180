"""A trained classifier with a calibrator on top."""

import copy
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import keras
import numpy as np
from sklearn.exceptions import NotFittedError

from est_cert._base.arguments import check_choice, check_count, check_fraction
from est_cert._base.choices import RESIZINGS
from est_cert._base.files import PathLike
from est_cert._base.outputs import Outputs
from est_cert._base.pixel_statistics import pixel_statistics
from est_cert._base.pixels import BYTE_RANGE, check_limits
from est_cert._base.progress import progress_bar
from est_cert._base.saving import Saved, save
from est_cert._base.scored import CLEAN, Needs, Scored, Shifts, name_of
from est_cert._keras.chunks import Images, checked_weights
from est_cert._keras.inference import conform
from est_cert._keras.scorer import Scorer
from est_cert.calibration import CALIBRATORS, AccuracyEstimate, Calibrator, ConformalSets
from est_cert.methods import Predictor
from est_cert.model._calibrator_options import calibrator_for, label_options, weight_options
from est_cert.model._companions import (
    digest,
    fit_detector,
    fit_sets,
    required_detector,
    required_sets,
)
from est_cert.model._deployment import deployable_model, parts_of
from est_cert.model._export_checks import check_export, trial_images
from est_cert.model._exports import check_target, export_model
from est_cert.model._fit_checks import check_fit, check_scale
from est_cert.model._shift_plan import Corruptions, as_list, plan_shifts

_FITTED = ("calibrator", "conformal_sets", "foreign_detector", "image_shape", "pixel_range")


class CalibratedModel(Saved):
    """Makes a trained classifier's confidence believable. It never trains or alters the network.

    Images are an array of shape (N, ...), a ``tf.data.Dataset`` or a ``keras.utils.PyDataset``.

    Parameters
    ----------
    model : a Keras model, or a predictor of `est_cert.methods`
        With one image input, and a softmax, sigmoid or logits output. A KerasHub
        classifier's preprocessor is applied, saved and exported with it.
    method : a key of `est_cert.calibration.CALIBRATORS`, or a calibrator
        Choose "feature_aware" whenever the images may change. A calibrator is cloned, and its own
        ``from_logits`` is set for you.
    witness : Keras model, or a list of them
        From the same images to embeddings, such as a pretrained DINOv2. "feature_aware" and
        `is_foreign` gain much by it. It is saved with the model.
    from_logits : bool
        Whether the model gives logits. If it doesn't, they are read from its graph.
    multi_label : bool
        Whether each output is a label of its own. A graph that ends in several sigmoids says so
        itself. Each label then gets its own ``method``, and ``y`` is a 0 or 1 for each.
    sets : ConformalSets, optional
        The settings for `predict_set`.
    false_alarms : float
        The share of ordinary images that `is_foreign` may flag.
    value_range : (black, white)
        The pixel scale, for corrupting images that are not uint8.
    preprocess : Keras layer
        Turns pixels into what the model expects. It runs after any corruption, and is saved.
    corruption : name, function, or a list of them
        What "surrogate" (default contrast) and "shift_aware" (default nine, from all families)
        learn from; "feature_aware" can too. See `est_cert.corruptions.corrupt`.
    severities : list of numbers, or "even"
        "even" picks five between which accuracy falls in even steps.
    class_names : list of str
        Saved with the model, for ``est-cert predict``.
    resize : "bilinear", "antialiased", "nearest", "bicubic", "crop" or "pad"
        How image files were brought to the model's size. It is saved, for ``est-cert predict``;
        arrays are never resized. The default is that of Keras's loader.
    batch_size : int, optional
        Images in each forward pass. By default it suits the device. It is halved if memory
        runs out.
    seed : int
        For the corruptions.

    Attributes
    ----------
    calibrator_ : Calibrator
        The fitted calibrator, such as a `TemperatureScaling` with its ``temperature_``.
    conformal_sets_, foreign_detector_ : ConformalSets, ForeignDetector
        None where they can't be fitted; `predict_set` and `is_foreign` then say why.
    image_shape_, pixel_range_ : tuple
        The shape of one image of the fit, and the extreme values of those images.

    Examples
    --------
    >>> from est_cert.data import load_splits
    >>> from est_cert.networks import mlp
    >>> from est_cert.training import train
    >>> data = load_splits("digits")
    >>> network = train(mlp((8, 8, 1), 10, seed=0), *data.train, seed=0)
    >>> model = CalibratedModel(network).fit(*data.calibration)
    >>> model.predict(data.test.x).shape, model.evaluate(*data.test)["ece"] < 0.05
    ((449, 10), True)
    """

    key = "calibrated_model"
    saved_fields = (
        "model",
        "method",
        "from_logits",
        "value_range",
        "class_names",
        "resize",
        "batch_size",
        "seed",
        "witness",
        "multi_label",
        "sets",
        "false_alarms",
    )

    def __init__(
        self,
        model: keras.Model | Predictor,
        *,
        method: str | Calibrator = "temperature",
        witness: keras.Model | Sequence[keras.Model] | None = None,
        from_logits: bool = False,
        multi_label: bool = False,
        sets: ConformalSets | None = None,
        false_alarms: float = 0.05,
        value_range: Sequence[float] | None = None,
        preprocess: keras.Layer | None = None,
        corruption: Corruptions | None = None,
        severities: Sequence[float] | str | None = None,
        class_names: Sequence[str] | None = None,
        resize: str = "bilinear",
        batch_size: int | None = None,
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
        check_choice("resize", resize, RESIZINGS)
        self.resize = resize
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.seed = check_count("seed", seed, minimum=0)
        if not isinstance(sets, ConformalSets | None):
            raise TypeError(
                f"sets must be a ConformalSets, as in ConformalSets(score='lac'); got {sets!r}."
            )
        self.sets, self.false_alarms = sets, check_fraction("false_alarms", false_alarms)
        self.witness = list(witness) if isinstance(witness, list | tuple) else witness
        self._scorer = Scorer(
            model,
            self.from_logits,
            preprocess,
            self.batch_size,
            multi_label=bool(multi_label),
            reads_features=True,
            witnesses=[] if witness is None else keras.tree.flatten(self.witness),
        )
        self.model, self.multi_label = self._scorer.model, self._scorer.multi_label

    def fit(
        self, x: Images, y: Any = None, *, sample_weight: Any = None, progress: bool = False
    ) -> Self:
        """Fit the calibrator on images that the network was not trained on.

        Parameters
        ----------
        x : images
        y : array of shape (N,), or one-hot; or (N, L) for a multi-label head
            Left out if ``x`` is a data set, which yields the labels itself.
        sample_weight : array of shape (N,), optional
            How much each image counts. A data set yields its own, after the labels. A method that
            can't use weights refuses them.
        progress : bool
            Show a bar on standard error.

        Returns
        -------
        self
        """
        calibrator = calibrator_for(self.method, self._scorer)
        probe = partial(self._score_for_fit, x, y, None, Needs(), False)
        shifts = plan_shifts(calibrator.needs, self.corruption, self.severities, probe)
        scored = self._score_for_fit(x, y, sample_weight, calibrator.needs, progress, shifts)
        check_fit(scored, self._scorer, self.class_names)
        options = {"shifted": scored.shifted} if shifts else {}
        options |= weight_options(calibrator.fit, scored.weights)
        self.calibrator_ = calibrator.fit(scored.clean, scored.labels, **options)
        self.conformal_sets_ = fit_sets(scored, self.sets)
        self.foreign_detector_ = fit_detector(scored, self.false_alarms)
        self.image_shape_, self.pixel_range_ = scored.image_shape, scored.pixel_range
        return self

    def observe(self, x: Images) -> Outputs:
        """Run the network once, for several questions about the same images.

        Parameters
        ----------
        x : images

        Returns
        -------
        Outputs
            An opaque result, which the other methods take in place of ``x``.
        """
        return self._observe(x, foreignness=True).clean

    def predict(self, x: Images) -> np.ndarray:
        """Calibrated probabilities.

        Parameters
        ----------
        x : images, or the result of `observe`

        Returns
        -------
        float32 array of shape (N, K), or (N, 1) for a sigmoid
            The top class is the network's own, unless the calibrator's ``keeps_class`` is False.
        """
        outputs = self._observe(x).clean
        return outputs.to_float32(self._fitted().predict_proba(outputs))

    def predict_confidence(self, x: Images) -> np.ndarray:
        """The chance that each predicted class is right. Under shift it can be below 1/K.

        Parameters
        ----------
        x : images, or the result of `observe`

        Returns
        -------
        array of shape (N,), or (N, L) for a multi-label head
        """
        return self._fitted().predict_confidence(self._observe(x).clean)

    def predict_set(self, x: Images, coverage: float = 0.9) -> np.ndarray:
        """For each image, a set of classes that holds the true one with the chosen chance.

        That is guaranteed for images from the source of the fit, or of a batch that `adapted_to`
        had labels for. The sets come from the network's own scores, which no fit has touched.

        Parameters
        ----------
        x : images, or the result of `observe`
        coverage : float

        Returns
        -------
        booleans of shape (N, K)
        """
        self._fitted()
        return required_sets(self.conformal_sets_).predict_set(self._observe(x).clean, coverage)

    def is_foreign(self, x: Images) -> np.ndarray:
        """Whether each image seems to belong to no class. See `ForeignDetector`.

        Parameters
        ----------
        x : images, or the result of `observe`

        Returns
        -------
        booleans of shape (N,)
        """
        self._fitted()
        limit = required_detector(self.foreign_detector_).threshold_
        return np.asarray(self.observe(x).foreignness) > limit

    def predict_top_k_confidence(self, x: Images) -> np.ndarray:
        """The chance that the top k hold the true class. See `SurrogateCalibration`.

        Parameters
        ----------
        x : images, or the result of `observe`

        Returns
        -------
        array of shape (N,)
        """
        if not hasattr(calibrator := self._fitted(), "predict_top_k_confidence"):
            raise ValueError("Top-k confidence needs method=SurrogateCalibration(top_k=...).")
        return calibrator.predict_top_k_confidence(self._observe(x).clean)

    def scores(self, x: Images) -> np.ndarray:
        """The network's scores alone, for a calibrator of `est_cert.calibration`.

        Parameters
        ----------
        x : images

        Returns
        -------
        array of shape (N, K), or (N, 1) for a sigmoid
            Logits where the network has them, or else probabilities.
        """
        return self._scorer.scores(x)

    def adapted_to(self, x: Images, y: Any = None) -> Self:
        """Calibrate for a batch, and for later images from its source. Prediction sets widen too.

        Parameters
        ----------
        x : images, or the result of `observe`
            A data set's own labels are not used.
        y : array of shape (N,), optional
            For "feature_aware": the classes of some images that were picked at random, and -1 for
            the others. Fifty help much.

        Returns
        -------
        CalibratedModel
            A new model. This one stays as it is.
        """
        if not (calibrator := self._fitted()).adapts:
            others = " or ".join(repr(key) for key, kind in CALIBRATORS.items() if kind.adapts)
            raise ValueError(
                f"{type(calibrator).__name__} can't adapt to a batch. Fit with the method {others}."
            )
        adapted, options = copy.copy(self), label_options(calibrator, x, y)
        outputs = self._observe(x, as_batch=True).clean
        adapted.calibrator_ = calibrator.adapted_to(outputs, **options)
        if (sets := self.conformal_sets_) is not None:
            adapted.conformal_sets_ = sets.adapted_to(outputs, adapted.calibrator_, y)
        return adapted

    def evaluate(self, x: Images, y: Any = None, *, sample_weight: Any = None) -> dict[str, float]:
        """Score the calibrated predictions on labelled images.

        Parameters
        ----------
        x : images, or the result of `observe`
        y : array of shape (N,), or one-hot
            Left out if ``x`` is a data set.
        sample_weight : array of shape (N,), optional
            As in `fit`.

        Returns
        -------
        dict
            As from `est_cert.metrics.summarize`. The calibration errors are those of
            `predict_confidence`.
        """
        scored, evaluate = (
            self._observe(x, y, sample_weight, labelled=True),
            self._fitted().evaluate,
        )
        return evaluate(scored.clean, scored.labels, **weight_options(evaluate, scored.weights))

    def estimate_accuracy(self, x: Images, y: Any = None) -> AccuracyEstimate:
        """The accuracy on images that have no labels, or only a few.

        Parameters
        ----------
        x : images, or the result of `observe`
        y : array of shape (N,), optional
            As in `adapted_to`. With it, the interval is valid under any shift.

        Returns
        -------
        AccuracyEstimate
            Only with "feature_aware" and "shift_aware" does its 95% interval allow for shift.
        """
        options = label_options(calibrator := self._fitted(), x, y)
        return calibrator.estimate_accuracy(self._observe(x, as_batch=True).clean, **options)

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` opens.

        Parameters
        ----------
        path : path
            An old file there survives a failed write.
        """
        self._fitted()
        save(path, self)

    def to_keras(self, *, with_confidence: bool = False) -> keras.Model:
        """A model of stock layers and ops, which runs where est_cert is not installed.

        Parameters
        ----------
        with_confidence : bool
            Give `predict` and `predict_confidence`, as a list of two outputs.

        Returns
        -------
        keras.Model
        """
        return deployable_model(
            self._scorer, self._fitted(), self.image_shape_, self.value_range, with_confidence
        )

    def export(self, path: PathLike, format: str = "keras", with_confidence: bool = False) -> None:
        """Write `to_keras` for another runtime, with the class names.

        The outputs are named "probabilities" and "confidence". The file is kept only if it runs
        there, and agrees with `predict`.

        Parameters
        ----------
        path : path
            A .keras, .tflite or .onnx file, or a SavedModel's folder.
        format : "keras", "saved_model", "litert" or "onnx"
        with_confidence : bool
        """
        check_target(path, format)
        fitted = self._scorer, self._fitted(), self.image_shape_, self.value_range
        model = deployable_model(*fitted, with_confidence, format in ("litert", "onnx"))
        images = trial_images(self.image_shape_, self.pixel_range_)
        outputs = self._observe(images).clean
        expected = {"probabilities": self.predict(outputs)}
        if with_confidence:
            expected["confidence"] = self.predict_confidence(outputs)
        images = conform(images, model.input.shape[1:])
        check = partial(check_export, images=images, expected=expected, parts=parts_of(*fitted[:2]))
        export_model(model, path, format, self.class_names, check)

    @property
    def image_temperature_(self) -> Any:
        """None, unless the method is "shift_aware": see that calibrator's attribute."""
        return getattr(self._fitted(), "image_temperature_", None)

    @image_temperature_.setter
    def image_temperature_(self, value: Any) -> None:
        self._fitted().image_temperature_ = value

    def _fitted(self) -> Any:
        if not hasattr(self, "calibrator_"):
            raise NotFittedError("This CalibratedModel is not fitted. Call fit() on held-out data.")
        return self.calibrator_

    def _score_for_fit(
        self, x: Images, y: Any, weights: Any, needs: Needs, progress: bool, shifts: Shifts
    ) -> Scored:
        total = x.shape[0] * (len(shifts) + 1) if hasattr(x, "shape") else None
        statistics = partial(pixel_statistics, value_range=self.value_range or BYTE_RANGE)
        with progress_bar("Calibrating", total, shown=progress) as advance:
            return self._scorer.score(
                x,
                y,
                shifts,
                sample_weight=weights,
                verify=True,
                statistics=statistics if needs.pixel_statistics else None,
                features=[] if self.multi_label else [CLEAN],
                value_range=self.value_range,
                seed=[self.seed],
                advance=advance,
            )

    def _observe(
        self,
        x: Images,
        y: Any = None,
        weights: Any = None,
        *,
        labelled: bool = False,
        as_batch: bool = False,
        foreignness: bool = False,
    ) -> Scored:
        """A batch that is judged as a whole needs no statistics of each image."""
        calibrator = self._fitted()
        if isinstance(x, Outputs):
            return Scored(
                x, y, weights=None if weights is None else checked_weights(weights, len(x))
            )
        reads_pixels = calibrator.needs.pixel_statistics and not as_batch
        wants_features = as_batch or foreignness or calibrator._reads_features
        keeps_features = calibrator.needs.features and wants_features
        detector = self.foreign_detector_ if foreignness else None
        scored = self._scorer.score(
            x,
            y,
            labelled=labelled,
            sample_weight=weights,
            statistics=self._comparable_statistics if reads_pixels else None,
            features=[CLEAN] if keeps_features or detector else [],
            digest=partial(digest, detector=detector, keeps_features=keeps_features),
        )
        check_scale(scored.pixel_range, self.pixel_range_, self.value_range)
        if as_batch and scored.weights is not None and np.ptp(scored.weights):
            warnings.warn(
                "The data set has weights, but here all images count alike.", stacklevel=3
            )
        return scored

    def _comparable_statistics(self, images: np.ndarray) -> np.ndarray:
        statistics = pixel_statistics(images, self.value_range or BYTE_RANGE)
        if (*images.shape[1:], 1)[:3] == (*self.image_shape_, 1)[:3]:  # grey may lack its axis
            return statistics
        warnings.warn(
            f"The images have shape {images.shape[1:]}, and those of the fit had "
            f"{self.image_shape_}. Their pixels can't be compared, so this is plain temperature "
            "scaling. Resize them, or adapt to them.",
            stacklevel=6,
        )
        return np.full_like(statistics, np.nan)

    def _state(self) -> dict[str, Any]:
        state = super()._state() | {name: getattr(self, f"{name}_") for name in _FITTED}
        if self.preprocess is not None:
            state["preprocess"] = self._scorer.preprocess_model(self.image_shape_)
        if self.corruption is not None:  # a function is code, so only its name is kept
            state["corruption"] = [name_of(entry) for entry in as_list(self.corruption)]
        if self.severities is not None:
            state["severities"] = np.asarray(self.severities).tolist()
        return state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        fitted = {f"{name}_": state.pop(name) for name in _FITTED}
        restored = cls(**state)
        vars(restored).update(fitted)
        return restored
