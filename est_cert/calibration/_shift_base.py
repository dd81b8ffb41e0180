"""The base of the calibrators for shifted images."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

from est_cert._base.outputs import Outputs, Scores
from est_cert._base.scored import ShiftKey
from est_cert.calibration._accuracy import AccuracyEstimate
from est_cert.calibration._base import Calibrator

Shifted = Mapping[ShiftKey, Scores]
MIN_BATCH = 10  # with fewer, one odd image would pass for a shift


class ShiftCalibrator(Calibrator):
    """A calibrator that can adapt to a batch, and may learn from shifted copies of its rows."""

    adapts = True

    def adapted_to(self, scores: Scores) -> Self:
        """A new calibrator for this unlabelled batch. It always starts from the fitted state."""
        raise NotImplementedError

    def estimate_accuracy(self, scores: Scores) -> AccuracyEstimate:
        """The mean confidence after adapting to these rows.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)

        Returns
        -------
        AccuracyEstimate
            Its interval allows for chance, and not for a shift that the fit never saw.
        """
        return Calibrator.estimate_accuracy(self.adapted_to(scores), scores)

    def _read_shifted(self, shifted: Shifted, clean: Outputs) -> dict[ShiftKey, Outputs]:
        if not isinstance(shifted, Mapping) or not shifted:
            raise ValueError(
                "shifted must map (corruption name, severity) to the outputs on the corrupted "
                "images, and have at least one entry."
            )
        sets: dict[Any, Outputs] = {}
        for key, scores in shifted.items():
            is_pair = isinstance(key, tuple) and len(key) == 2
            if not (is_pair and isinstance(key[0], str) and isinstance(key[1], Real)):
                raise ValueError(
                    f"Keys of shifted must be (corruption name, severity); got {key!r}."
                )
            outputs = Outputs.read(scores, self.from_logits, f"shifted[{key!r}]")
            if outputs.values.shape != clean.values.shape:
                raise ValueError(
                    f"shifted[{key!r}] has shape {outputs.given_shape}, but scores has "
                    f"{clean.given_shape}. They must be outputs on the same images, row for row."
                )
            sets[key] = outputs
        return sets
