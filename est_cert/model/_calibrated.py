"""A trained classifier with a calibrator on top."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import keras
import numpy as np
from sklearn.exceptions import NotFittedError

from est_cert._base.arguments import check_choice, check_count, check_fraction, option
from est_cert._base.choices import RESIZINGS
from est_cert._base.class_names import class_indices
from est_cert._base.files import PathLike
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import check_limits
from est_cert._base.saving import Saved, save
from est_cert._base.scored import name_of
from est_cert._keras._running.chunks import Images, is_data_set
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.scorer import Scorer
from est_cert.calibration import CALIBRATORS, AccuracyEstimate, Calibrator, ConformalSets
from est_cert.methods import Predictor
from est_cert.model import _fit_parts as parts
from est_cert.model._export._deployment import deployable_model
from est_cert.model._export._formats import export_model
from est_cert.model._passes import for_fit, for_use, score_for_fit, score_new
from est_cert.model._user._evidence import check_fit

_FITTED = (
    *("calibrator", "conformal_sets", "foreign_detector", "class_shares"),
    *("image_shape", "pixel_range"),
)
_WHY_NONE = "the head is multi-label, the images had weights, or est_cert 0.1 saved the model"


class CalibratedModel(Saved):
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
        Of the fit's predictions, for `estimate_accuracy`. None if the method itself detects shift.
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
        progress, verbose : bool or int
            Either shows a bar on standard error.

        Returns
        -------
        self
        """
        calibrator = parts.calibrator_for(self.method, self._scorer)
        (x, y), needs = for_fit(self, x, y), calibrator.needs
        sample = parts.FeatureSample(self.false_alarms, needs.features)
        scored = score_for_fit(self, x, y, sample_weight, needs, sample, bool(progress or verbose))
        check_fit(scored, self._scorer, self.class_names)
        self.calibrator_ = calibrator.fit(
            scored.clean, scored.labels, sample_weight=scored.weights, shifted=scored.shifted
        )
        self.conformal_sets_ = parts.fit_sets(scored, self.sets)
        self.foreign_detector_ = sample.fitted_detector(scored)
        shares = parts.class_shares(calibrator, scored.clean)
        self.class_shares_ = None if calibrator.detects_shift else shares
        self.image_shape_, self.pixel_range_ = scored.image_shape, scored.pixel_range
        return self

    def predict_all(
        self, x: Images, coverage: float = 0.9, *, verbose: int | str = 0
    ) -> dict[str, np.ndarray]:
        """Each image's class, confidence, set and foreign flag, from one pass of the network.

        Parameters
        ----------
        x : images, or the result of `observe`
        coverage : float
            As in `predict_set`.
        verbose : int
            Unless it is 0, show a bar on standard error.

        Returns
        -------
        dict of arrays, each with a row for each image
            "class", "confidence" and "probabilities"; "name" if the classes have names; "file" for
            a folder; and "set" and "foreign", unless `predict_set` or `is_foreign` would refuse.
        """
        calibrator, coverage = self._fitted(), check_fraction("coverage", coverage)
        x = for_use(self, x)[0]
        outputs = score_new(self, x, foreignness=True, progress=bool(verbose)).clean
        answers = {"file": np.array(x.images.names)[x.rows]} if isinstance(x, ImageStream) else {}
        answers["class"] = calibrator.predict(outputs)
        if self.class_names and not self.multi_label:
            answers["name"] = np.array(self.class_names)[answers["class"]]
        answers["confidence"] = self.predict_confidence(outputs)
        answers["probabilities"] = self.predict(outputs)
        with suppress(ValueError):
            answers["set"] = self.predict_set(outputs, coverage)
        with suppress(ValueError):
            answers["foreign"] = self.is_foreign(outputs)
        return answers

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
        return score_new(self, x, foreignness=True).clean

    def predict(self, x: Images, *, verbose: int | str = 0) -> np.ndarray:
        """Calibrated probabilities.

        Parameters
        ----------
        x : images, or the result of `observe`
        verbose : int
            Unless it is 0, show a bar on standard error.

        Returns
        -------
        float32 array of shape (N, K), or (N, 1) for a sigmoid
            The top class is the network's own, unless the calibrator's ``keeps_class`` is False.
        """
        outputs = score_new(self, x, progress=bool(verbose)).clean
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
        return self._fitted().predict_confidence(score_new(self, x).clean)

    def predict_set(self, x: Images, coverage: float = 0.9) -> np.ndarray:
        """For each image, a set of classes that holds the true one with the chosen chance.

        That is guaranteed for images from the source of the fit, or of a batch that `adapted_to`
        had enough labels for. The sets come from the network's own scores, which no fit touched.

        Parameters
        ----------
        x : images, or the result of `observe`
        coverage : float

        Returns
        -------
        booleans of shape (N, K)
        """
        calibrator, sets = self._fitted(), self.conformal_sets_
        if sets is None:
            raise ValueError(f"This model has no prediction sets: {_WHY_NONE}.")
        members = sets.predict_set(outputs := score_new(self, x).clean, coverage)
        if calibrator.reclassifies and not calibrator.keeps_class:  # one more class only helps
            members[np.arange(len(members)), calibrator.predict(outputs)] = True
        return members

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
        if self.foreign_detector_ is None:
            raise ValueError(
                f"This model can't tell foreign images: {_WHY_NONE}; or the fit had under "
                f"{parts.FEWEST_IMAGES} images; or the network's features can't be read, and "
                f"it needs a {option('witness')}."
            )
        return self.foreign_detector_.is_foreign(self.observe(x))

    def predict_top_k_confidence(self, x: Images) -> np.ndarray:
        """The chance that the top k hold the true class. See `SurrogateCalibration`.

        Parameters
        ----------
        x : images, or the result of `observe`

        Returns
        -------
        array of shape (N,)
        """
        self._fitted().require("gives_top_k")
        return self.calibrator_.predict_top_k_confidence(score_new(self, x).clean)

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
        return self._scorer.scores(for_use(self, x)[0] if "calibrator_" in vars(self) else x)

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

    def evaluate(
        self, x: Images, y: Any = None, *, sample_weight: Any = None, verbose: int | str = 0
    ) -> dict[str, float]:
        """Score the calibrated predictions on labelled images.

        Parameters
        ----------
        x : images, or the result of `observe`
        y, sample_weight, verbose : optional
            As in `fit`.

        Returns
        -------
        dict
            As from `est_cert.metrics.summarize`. The calibration errors are those of
            `predict_confidence`.
        """
        scored = score_new(self, x, y, weights=sample_weight, labelled=True, progress=bool(verbose))
        return self.calibrator_.evaluate(scored.clean, scored.labels, sample_weight=scored.weights)

    def estimate_accuracy(self, x: Images, y: Any = None) -> AccuracyEstimate:
        """The accuracy on images that have no labels, or only a few.

        Parameters
        ----------
        x : images, or the result of `observe`
        y : array of shape (N,), optional
            As in `adapted_to`, for any method. With it, the interval is valid under any shift.

        Returns
        -------
        AccuracyEstimate
            Under a shift, a method that can't allow for one gives a very wide 95% interval.
        """
        calibrator, (outputs, y) = self._fitted(), self._batch(x, y)
        estimate = calibrator.estimate_accuracy(outputs, y=y)
        if (shares := self.class_shares_) is None or outputs.partial_labels(y) is not None:
            return estimate
        return parts.widened(estimate, outputs, calibrator, shares, self.foreign_detector_)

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
        if self._fitted().takes_features and (loss := self._loss_without_adapting()):
            warnings.warn(
                "This export is only for images like those of the fit. Until it is adapted, "
                f"{loss} For new images, use adapted_to, or --adapt-to.",
                stacklevel=2,
            )
        return deployable_model(self, with_confidence)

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
        export_model(self, path, format, with_confidence)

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

    def _fitted(self) -> Calibrator:
        if "calibrator_" not in vars(self):
            raise NotFittedError("This CalibratedModel is not fitted. Call fit() on held-out data.")
        return self.calibrator_

    def _batch(self, x: Images, y: Any) -> tuple[Outputs, Any]:
        """The outputs on images that are judged as a whole, and any labels as numbers."""
        if y is not None and is_data_set(x) and not isinstance(x, ImageStream):
            raise ValueError(
                "x is a data set, which may reshuffle, so y might not line up with it. If its "
                "order is fixed, pass model.observe(x) in its place."
            )
        y = class_indices(y, self.class_names)
        return score_new(self, x, as_batch=True, foreignness=True).clean, y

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
