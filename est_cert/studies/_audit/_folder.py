"""One folder of an audit: the passes over it, and those of its images that deserve a look."""

import io
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from est_cert._base.events import in_columns
from est_cert._base.groups import numbered_groups
from est_cert._base.outputs import Outputs
from est_cert._base.pixels import BYTE_RANGE
from est_cert._base.progress import progress_bar
from est_cert._base.scored import Scored
from est_cert.calibration import Calibrator
from est_cert.data import split_groups
from est_cert.metrics import suspect_labels
from est_cert.model import UserJob
from est_cert.report import Table, Thumbnail

_N_SHOWN = 12
_THUMBNAIL_SIZE = (128, 128)
_HEADER = ("file", "label", "answer", "probability of the answer", "probability of the label")


@dataclass
class Folder:
    """``groups`` and ``by`` name columns of its table of labels."""

    job: UserJob
    groups: str | None = None
    by: str | None = None
    _passes: list[tuple[np.ndarray, Outputs]] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, cells in self.job.images.other_columns.items():  # before the long work
            numbered_groups(cells, len(cells), f"The column {name!r}")

    def columns(self, rows: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The rows' groups and sites."""
        cells = {name: column[rows] for name, column in self.job.images.other_columns.items()}
        return cells.get(self.groups or ""), cells.get(self.by or "")

    def halves(self, n_images: int, seed: int) -> list[np.ndarray]:
        sizes, job = (n_images // 2, n_images - n_images // 2), self.job
        if self.groups is None:
            return list(job.split(*sizes, seed))
        cells = job.images.other_columns[self.groups]
        halves = split_groups(
            cells, sizes, y=None if job.labels.ndim > 1 else job.labels, seed=seed
        )
        if min(len(set(cells[rows])) for rows in halves) < 2:
            raise ValueError(
                f"Each half of an audit needs two groups or more, but the column {self.groups!r} "
                f"has only {len(set(cells))} in all, or one holds half of the images."
            )
        return halves

    def score(self, rows: np.ndarray, **options: Any) -> Scored:
        stream, labelled = self.job.stream(rows), self.job.images.labels is not None
        scored = self.job.scorer.score(stream, labelled=labelled, value_range=BYTE_RANGE, **options)
        self._passes.append((rows, replace(scored.clean, features=(), pixel_statistics=None)))
        return scored

    def score_all_but(self, rows: np.ndarray, progress: bool) -> None:
        """So that `review` also covers the images that the figures don't need."""
        rest = np.setdiff1d(np.arange(len(self.job.images)), rows)
        if len(rest) and self.job.images.labels is not None:
            with progress_bar("Checking labels", len(rest), shown=progress) as advance:
                self.score(rest, advance=advance)

    def review(self, name: str, calibrator: Calibrator) -> list[Any]:
        """The labels to check, as a CSV file, and the first of them as thumbnails."""
        images, name_of = self.job.images, self.job.class_name
        assert images.labels is not None
        rows = np.concatenate([some for some, _ in self._passes])
        proba = in_columns(
            calibrator.predict_proba(Outputs.joined([one for _, one in self._passes]))
        )
        queue = suspect_labels(images.labels[rows], proba)
        entries = [
            (images.names[row], name_of(label), name_of(own.argmax()), own.max(), own[label])
            for row, label, own in zip(rows[queue], images.labels[rows[queue]], proba[queue])
        ]
        of_all = f" (of {len(images):,} in all)" * (len(rows) < len(images))
        caption = (
            f"The model disagrees with the label on {len(queue):,} of {len(rows):,} images"
            f"{of_all}. tables/{name}.csv lists them, from the likeliest to be mislabelled to what "
            "are mostly the model's own mistakes."
        )
        lines = [[f"Label: {one[1]}", f"Model: {one[2]} ({one[3]:.0%})"] for one in entries]
        return [
            Table(name, caption, _HEADER, entries, max_rows=0),
            self._gallery(rows[queue], lines),
        ]

    def least_sure(self, answers: np.ndarray, confidence: np.ndarray) -> list[Thumbnail]:
        """Of the last pass."""
        (rows, _), queue = self._passes[-1], np.argsort(confidence, kind="stable")
        lines = [[f"Model: {self.job.class_name(answers[i])} ({confidence[i]:.0%})"] for i in queue]
        return self._gallery(rows[queue], lines)

    def _gallery(self, rows: np.ndarray, lines: list[list[str]]) -> list[Thumbnail]:
        gallery, images = [], self.job.images
        for row, own, pixels in zip(rows, lines, images.read(self.job.shape, rows[:_N_SHOWN])):
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            image.thumbnail(_THUMBNAIL_SIZE)
            image.save(png := io.BytesIO(), format="png")
            gallery.append(Thumbnail(png.getvalue(), [*own, f"Image {images.names[row]}"]))
        return gallery
