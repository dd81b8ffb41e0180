"""Named data sets, and readers for users' images and predictions. Nothing here imports Keras."""

from est_cert.data._images._image_set import ImageSet
from est_cert.data._images._open import open_images
from est_cert.data._named import (
    DATASETS,
    Labelled,
    Splits,
    load_dataset,
    load_splits,
    read_published_corruption,
)
from est_cert.data._splits import split_groups
from est_cert.data._tables._labels import read_some_labels
from est_cert.data._tables._predictions import (
    Predictions,
    SavedScores,
    read_predictions,
    read_scores,
)

__all__ = [
    "DATASETS",
    "ImageSet",
    "Labelled",
    "Predictions",
    "SavedScores",
    "Splits",
    "load_dataset",
    "load_splits",
    "open_images",
    "read_predictions",
    "read_published_corruption",
    "read_scores",
    "read_some_labels",
    "split_groups",
]
