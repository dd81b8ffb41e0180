"""What a calibrated model says of each image."""

from contextlib import suppress

import numpy as np
from sklearn.exceptions import NotFittedError

from est_cert._base.arguments import check_fraction, option
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert._keras._running.chunks import Images
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.scorer import Scorer
from est_cert.calibration import Calibrator, ConformalSets, ForeignDetector
from est_cert.model._fit_parts import FEWEST_IMAGES
from est_cert.model._passes import for_use, score_new

_WHY_NONE = "the head is multi-label, the images had weights, or est_cert 0.1 saved the model"


class Answers(Saved):
    """`CalibratedModel` describes the attributes."""

    class_names: list[str] | None
    multi_label: bool
    value_range: tuple[float, float] | None
    resize: str
    calibrator_: Calibrator
    conformal_sets_: ConformalSets | None
    foreign_detector_: ForeignDetector | None
    image_shape_: tuple[int, ...]
    pixel_range_: tuple[float, float]
    _scorer: Scorer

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
            a folder; "flag" if there is a threshold; and "set" and "foreign", unless `predict_set`
            or `is_foreign` would refuse.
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
        if calibrator.operating_point_:
            answers["flag"] = self.predict_flag(outputs)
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

    def predict_flag(self, x: Images) -> np.ndarray:
        """Whether each image reaches the threshold of `with_operating_point`.

        Parameters
        ----------
        x : images, or the result of `observe`

        Returns
        -------
        booleans of shape (N,)
        """
        return self._fitted().predict_flag(score_new(self, x).clean)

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
                f"{FEWEST_IMAGES} images; or the network's features can't be read, and "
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

    def _fitted(self) -> Calibrator:
        if "calibrator_" not in vars(self):
            raise NotFittedError("This CalibratedModel is not fitted. Call fit() on held-out data.")
        return self.calibrator_
