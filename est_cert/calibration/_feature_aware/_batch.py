"""A shifted batch, as the calibration images make it look."""

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert.calibration._feature_aware._first_opinion import Shape
from est_cert.calibration._feature_aware._geometry import (
    Ridge,
    level,
    neighbour_graph,
    one_hot,
)
from est_cert.calibration._feature_aware._projection import Projection, axis_count
from est_cert.calibration._feature_aware._reference import Reference
from est_cert.calibration._feature_aware._second_opinion import bounded_logits


class Batch:
    """What is the same with and without labels.

    A shift moves each class's images, but mostly keeps them together. So the batch is standardised
    by itself, which brings it back among the calibration images, and neighbours share opinions.
    """

    def __init__(self, outputs: Outputs, reference: Reference, temperature: float) -> None:
        n_rows, n_classes = outputs.values.shape
        self.first, self.reliance = reference.first_opinion, reference.reliance
        self.shares, self.top, self.temperature = reference.class_shares, outputs.top, temperature
        self.logits = level(bounded_logits(outputs)) / np.float32(temperature)

        n_axes = axis_count(n_rows, n_classes)
        self.projection = Projection.fit(outputs.features, reference.trust, n_axes)
        self.points = self.projection(outputs.features)
        self.n_neighbours = int(np.clip(n_rows // (2 * n_classes), 3, 10))
        self.graph = neighbour_graph(self.points, self.n_neighbours)
        self.old_points = self.projection.of_standardized(reference.views)
        self.old_labels = reference.labels
        targets = one_hot(reference.labels, n_classes)
        targets -= targets.mean(axis=0)
        self.probe_weights = level(Ridge(self.old_points).coefficients(targets))
        del targets  # with many classes, it is large

        unmoved = self.first.points(outputs.features)
        self.middle, self.familiarity = unmoved.mean(axis=0), self.first.familiarity(unmoved)
        self.scores = self.first.scores(unmoved, self.logits)
        self.shape = Shape.of(self.scores, self.graph)

    def probe(self) -> np.ndarray:
        """The scores of a probe that was fitted to the calibration images, on the batch's axes."""
        return self.points @ self.probe_weights

    def recentring(self) -> np.ndarray:
        """What moves the logits' mean back to that of the calibration images."""
        return self.first.mean_logits - self.logits.mean(axis=0)
