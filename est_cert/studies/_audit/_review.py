"""The images that deserve a look: labels that may be wrong, and answers that may be."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import Calibrator
from est_cert.metrics import suspect_labels
from est_cert.model import UserJob
from est_cert.report import Table, Thumbnail
from est_cert.studies._audit._measure import in_columns
from est_cert.studies._audit._new_images import Guess

_N_SHOWN = 12
_THUMBNAIL_SIZE = (128, 128)
_HEADER = (
    "file",
    "label",
    "model's answer",
    "probability of the answer",
    "probability of the label",
)


@dataclass(frozen=True)
class Folder:
    """A job's images at ``rows``, and the passes over them in that order."""

    job: UserJob
    rows: np.ndarray
    passes: Sequence[Scored]

    def review(self, name: str, calibrator: Calibrator) -> list[Table | list[Thumbnail]]:
        """The queue as a CSV file, and its head as thumbnails."""
        bare = [replace(one.clean, features=(), pixel_statistics=None) for one in self.passes]
        proba = in_columns(calibrator.predict_proba(Outputs.joined(bare)))
        labels, name_of = np.concatenate([one.labels for one in self.passes]), self.job.class_name
        queue = suspect_labels(labels, proba)
        entries = [
            (
                self._file(row),
                name_of(labels[row]),
                name_of(top),
                proba[row, top],
                proba[row, labels[row]],
            )
            for row, top in zip(queue, proba[queue].argmax(axis=1))
        ]
        total = len(self.job.images)
        of_all = f" (of {total:,} in all)" if len(labels) < total else ""
        caption = (
            f"The model disagrees with the label on {len(queue):,} of {len(labels):,} images"
            f"{of_all}. tables/{name}.csv lists them, from the likeliest to be mislabelled to what "
            "are mostly the model's own mistakes."
        )
        lines = [
            [f"Label: {label}", f"Model: {said} ({sure:.0%})"]
            for _, label, said, sure, _ in entries
        ]
        return [Table(name, caption, _HEADER, entries, max_rows=0), self._gallery(queue, lines)]

    def doubts(self, guess: Guess) -> list[Thumbnail]:
        queue = np.argsort(guess.confidence, kind="stable")[:_N_SHOWN]
        lines = [
            [
                f"Model: {self.job.class_name(guess.answers[row])}",
                f"Chance that it is right: {guess.confidence[row]:.0%}",
            ]
            for row in queue
        ]
        return self._gallery(queue, lines)

    def _file(self, place: int) -> str:
        return self.job.images.names[self.rows[place]]

    def _gallery(self, places: np.ndarray, lines: list[list[str]]) -> list[Thumbnail]:
        gallery, images = [], self.job.images.read(self.job.shape, self.rows[places[:_N_SHOWN]])
        for place, own, pixels in zip(places, lines, images):
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            image.thumbnail(_THUMBNAIL_SIZE)
            image.save(png := io.BytesIO(), format="png")
            gallery.append(Thumbnail(png.getvalue(), [*own, f"Image {self._file(place)}"]))
        return gallery
