"""A trained classifier with a calibrator on top."""

import copy
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count, check_fraction
from est_cert._base.choices import RESIZINGS
from est_cert._base.class_mix import Shares, check_shares
from est_cert._base.class_names import positive_class
from est_cert._base.files import PathLike
from est_cert._base.pixels import check_limits
from est_cert._base.saving import save
from est_cert._base.scored import Scored, name_of
from est_cert._keras._running.chunks import Images, is_data_set
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.scorer import Scorer
from est_cert.calibration import CALIBRATORS, Calibrator, ConformalSets
from est_cert.methods import Predictor
from est_cert.model import _fit_parts as parts
from est_cert.model._estimates import Estimates, class_shares
from est_cert.model._export._deployment import deployable_model
from est_cert.model._export._formats import export_model
from est_cert.model._passes import for_fit, score_for_fit, score_new
from est_cert.model._user._evidence import check_fit

_FITTED = (
    *("calibrator", "conformal_sets", "foreign_detector", "class_shares"),
    *("image_shape", "pixel_range"),
)


class CalibratedModel(Estimates):
    """Makes a trained classifier's confidence believable. It never trains or alters the network.

    Images are an array of shape (N, ...), a ``tf.data.Dataset``, a ``keras.utils.PyDataset``, or
    the path of a folder or an .npz file. `predict_all` answers every question in one pass.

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
        In the order of the outputs. By default `fit` takes them from the data, if it has any.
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
    class_shares_ : array or None
        Of the fit's predictions, or those of `for_class_mix`; for `estimate_accuracy`. None if the
        method itself detects shift.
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
        *("model", "witness", "from_logits", "multi_label", "class_names", "value_range", "resize"),
        *("method", "sets", "false_alarms", "batch_size", "seed"),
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
        corruption: parts.Corruptions | None = None,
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
        self._use(model, bool(multi_label))

    def __repr__(self) -> str:
        network = type(self.model).__name__
        if "calibrator_" not in vars(self):
            return f"<CalibratedModel of {network}, method={self.method!r}, not fitted>"
        fit = self.calibrator_
        facts = [f"method={fit.key!r}", f"{fit.n_classes_} classes", f"{fit.n_rows_:,} images"]
        facts += [fit.finding] * bool(fit.finding)
        if fit.is_shifted_ is not None:
            facts.append("adapted to a shift" if fit.is_shifted_ else "adapted, to no shift")
        facts += ["may change the class"] * (not fit.keeps_class)
        return f"<CalibratedModel of {network}, {', '.join(facts)}>"

    def fit(
        self,
        x: Images,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: ArrayLike | None = None,
        progress: bool = False,
        verbose: int | str = 0,
    ) -> Self:
        """Fit the calibrator on images that the network was not trained on.

        Parameters
        ----------
        x : images
        y : array of shape (N,), as numbers or names, or one-hot; or (N, L) for a multi-label head
            Left out for a data set or class folders. For any other folder, a CSV of its labels.
        sample_weight : array of shape (N,), optional
            How much each image counts. A data set yields its own, after the labels. A method that
            can't use weights refuses them.
        groups : array of shape (N,), optional
            Each image's patient or other unit, for an array of images. Sets, intervals and tests of
            a shift then count groups, also in later batches.
        progress, verbose : bool or int
            Either shows a bar on standard error.

        Returns
        -------
        self
        """
        _check_lined_up(x, groups)
        self._fit(x, y, sample_weight, groups, bool(progress or verbose))
        return self

    def adapted_to(self, x: Images, y: Any = None, *, reclassify: bool = False) -> Self:
        """Fit the confidence, the sets and the foreign flag to a batch's source of images.

        Parameters
        ----------
        x : images, or the result of `observe`
            A data set's own labels are not used.
        y : array of shape (N,), optional
            For "feature_aware": the classes of some images that were picked at random, and -1 for
            the others. Fifty help much.
        reclassify : bool
            For "feature_aware": let `predict` be the adapted belief, and its top class the answer.
            An image that ``y`` labels gets that label.

        Returns
        -------
        CalibratedModel
            A new model. This one stays as it is.
        """
        self._fitted().require("adapts", *["reclassifies"] * bool(reclassify))
        adapted, (outputs, y) = copy.copy(self), self._batch(x, y)
        adapted.calibrator_ = self.calibrator_.adapted_to(outputs, y=y, reclassify=reclassify)
        if (sets := self.conformal_sets_) is not None:
            adapted.conformal_sets_ = sets.adapted_to(outputs, adapted.calibrator_, y)
        if (detector := self.foreign_detector_) is not None:
            adapted.foreign_detector_ = detector.adapted_to(outputs)
        return adapted

    def for_class_mix(self, shares: Shares) -> Self:
        """Move the probabilities and the sets to a place where the classes have these shares.

        Parameters
        ----------
        shares : K numbers that sum to 1, or a dict of them by class name
            For two classes, that of class 1 is enough. For a multi-label head, a list of each
            label's prevalence.

        Returns
        -------
        CalibratedModel
            A new model, whose class may differ from the network's. This one stays as it is.
        """
        mixed, calibrator = copy.copy(self), self._fitted()
        if not self.multi_label:
            shares = check_shares(shares, calibrator.n_classes_, self.class_names)
        mixed.calibrator_ = calibrator.for_class_mix(shares)
        stated = np.asarray(shares, np.float64)
        mixed.class_shares_ = None if calibrator.detects_shift else stated
        mixed.conformal_sets_ = self.conformal_sets_ and self.conformal_sets_.for_class_mix(stated)
        return mixed

    def with_operating_point(
        self,
        x: Images,
        y: Any = None,
        *,
        positive: int | str | None = None,
        groups: ArrayLike | None = None,
        **aim: Any,
    ) -> Self:
        """Set the threshold of `predict_flag`, which exports then give too.

        Parameters
        ----------
        x : images, or the result of `observe`
            Those of the fit will do.
        y, groups : optional
            As in `fit`.
        positive : int or str, optional
            The class to flag. Of two, the default is class 1.
        **aim : option
            As in `est_cert.metrics.operating_point`, such as ``sensitivity=0.95``. The prevalence
            is that of `for_class_mix`, if that came first.

        Returns
        -------
        CalibratedModel
            A new model. This one stays as it is.
        """
        flagging, calibrator = copy.copy(self), self._fitted()
        _check_lined_up(x, groups)
        positive = positive_class(positive, calibrator.n_classes_, self.class_names)
        scored = score_new(self, x, y, labelled=True)
        if scored.weights is not None and np.ptp(scored.weights):
            raise ValueError("The data set has weights, and a threshold's promise takes none.")
        flagging.calibrator_ = calibrator.with_operating_point(
            scored.clean, scored.labels, positive=positive, groups=groups, **aim
        )
        return flagging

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
            Give `predict_confidence` as a second output.

        Returns
        -------
        keras.Model
            Its first output is `predict`. With a threshold, its last is `predict_flag`, as 1 or 0.
        """
        if self._fitted().takes_features and (loss := self._loss_without_adapting()):
            warnings.warn(
                "This export is only for images like those of the fit. Until it is adapted, "
                f"{loss} For new images, use adapted_to, or --adapt-to.",
                stacklevel=2,
            )
        return deployable_model(self, with_confidence)

    def export(
        self,
        path: PathLike,
        format: str = "keras",
        with_confidence: bool = False,
        *,
        with_resizing: bool = False,
    ) -> None:
        """Write `to_keras` for another runtime, with the class names and how to prepare its images.

        The outputs are named "probabilities", "confidence" and "flag". The file is kept only if it
        runs there, and agrees with `predict`.

        Parameters
        ----------
        path : path
            A .keras, .tflite or .onnx file, or a SavedModel's folder.
        format : "keras", "saved_model", "litert" or "onnx"
        with_confidence : bool
        with_resizing : bool
            Take pixels from 0 to 255 of any size, and resize and scale them as image files are.
        """
        export_model(self, path, format, with_confidence, with_resizing)

    def _fit(
        self, x: Images, y: Any, weights: Any, groups: ArrayLike | None, progress: bool
    ) -> Scored:
        calibrator = parts.calibrator_for(self.method, self._scorer)
        (x, y), needs = for_fit(self, x, y), calibrator.needs
        sample = parts.FeatureSample(self.false_alarms, needs.features)
        scored = score_for_fit(self, x, y, weights, needs, sample, progress)
        check_fit(scored, self._scorer, self.class_names)
        self.calibrator_ = calibrator.fit(
            scored.clean,
            scored.labels,
            sample_weight=scored.weights,
            groups=groups,
            shifted=scored.shifted,
        )
        self.conformal_sets_ = parts.fit_sets(scored, self.sets, groups)
        self.foreign_detector_ = sample.fitted_detector(scored)
        shares = class_shares(calibrator, scored.clean)
        self.class_shares_ = None if calibrator.detects_shift else shares
        self.image_shape_, self.pixel_range_ = scored.image_shape, scored.pixel_range
        return scored

    def _use(self, model: keras.Model | Predictor, multi_label: bool) -> None:
        self._scorer = Scorer(
            model,
            self.from_logits,
            self.preprocess,
            self.batch_size,
            multi_label=multi_label,
            reads_features=True,
            witnesses=[] if self.witness is None else keras.tree.flatten(self.witness),
        )
        self.model, self.multi_label = self._scorer.model, self._scorer.multi_label

    def _loss_without_adapting(self) -> str | None:
        if not (calibrator := self._fitted()).detects_shift or calibrator.is_shifted_ is not None:
            return None
        if calibrator.needs.pixel_statistics:
            return f"{calibrator.key} judges each image alone, which gains less."
        return f"{calibrator.key} is temperature scaling, and allows for no shift."

    def _state(self) -> dict[str, Any]:
        state = super()._state() | {name: getattr(self, f"{name}_") for name in _FITTED}
        if self.preprocess is not None:
            state["preprocess"] = self._scorer.preprocess_model(self.image_shape_)
        if self.corruption is not None:  # a function is code, so only its name is kept
            state["corruption"] = [name_of(entry) for entry in parts.as_list(self.corruption)]
        if self.severities is not None:
            state["severities"] = np.asarray(self.severities).tolist()
        return state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        fitted = {f"{name}_": state.pop(name) for name in _FITTED}
        restored = cls(**state)
        vars(restored).update(fitted)
        return restored


def _check_lined_up(x: Images, groups: ArrayLike | None) -> None:
    has_own_order = isinstance(x, str | os.PathLike) or is_data_set(x)
    if groups is not None and has_own_order and not isinstance(x, ImageStream):
        raise ValueError(
            "groups goes with an array of images, since a folder or a data set has an order of "
            "its own. For a folder and its table, use est-cert calibrate --groups."
        )
