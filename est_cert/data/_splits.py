"""Seeded train, calibration and test splits that never overlap."""

from dataclasses import dataclass

import numpy as np

from est_cert._base.arguments import check_count
from est_cert.data._named import Labelled, load_dataset

_MAX_DEFAULT_CALIBRATION = 5000


@dataclass(frozen=True)
class Splits:
    """Three disjoint parts of one data set.

    Attributes
    ----------
    train, calibration, test : Labelled
        Each a pair ``(x, y)``.
    num_classes : int
        The highest label, plus one.
    held_out_rows : array of int
        Each calibration image's row in the data set's own test part, and then each test image's. It
        is negative for an image from the training part.
    """

    train: Labelled
    calibration: Labelled
    test: Labelled
    num_classes: int
    held_out_rows: np.ndarray

    @property
    def sizes(self) -> dict[str, int]:
        """The number of images in "train", "calibration" and "test"."""
        return {name: len(getattr(self, name).y) for name in ("train", "calibration", "test")}


def load_splits(
    name: str,
    *,
    train_size: int | None = None,
    calibration_size: int | None = None,
    test_size: int | None = None,
    seed: int = 0,
) -> Splits:
    """Split a named data set.

    Its own training part and its own test part are each shuffled, and laid end to end. Training
    rows come from the front, test rows from the back, and calibration rows from just before
    those. So the test split stays inside the official one whenever it fits there.

    Parameters
    ----------
    name : str
        One of `DATASETS`.
    train_size : int or None, default=None
        None means all that remains.
    calibration_size : int or None, default=None
        None means a fifth of the images, at most 5,000.
    test_size : int or None, default=None
        None means the official test part, or a quarter of a set that has only one part.
    seed : int, default=0
        For the shuffles.

    Returns
    -------
    Splits

    Examples
    --------
    >>> load_splits("digits").sizes
    {'train': 989, 'calibration': 359, 'test': 449}
    """
    own_train, own_test = load_dataset(name)
    n_train, n_test = len(own_train.y), len(own_test.y)
    total = n_train + n_test
    if test_size is None:
        test_size = n_test if n_train and n_test else total // 4
    if calibration_size is None:
        calibration_size = min(total // 5, _MAX_DEFAULT_CALIBRATION)
    held_out = check_count("test_size", test_size) + check_count(
        "calibration_size", calibration_size
    )
    if train_size is None:
        train_size = max(1, total - held_out)
    if check_count("train_size", train_size) + held_out > total:
        raise ValueError(
            f"{name} has {total:,} images, too few for {train_size:,} train, "
            f"{calibration_size:,} calibration and {test_size:,} test."
        )
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    order = np.concatenate([rng.permutation(n_train), n_train + rng.permutation(n_test)])
    everything = Labelled(*(np.concatenate(pair) for pair in zip(own_train, own_test)))
    return Splits(
        train=everything.take(order[:train_size]),
        calibration=everything.take(order[-held_out:-test_size]),
        test=everything.take(order[-test_size:]),
        num_classes=int(everything.y.max()) + 1,
        held_out_rows=order[-held_out:] - n_train,
    )
