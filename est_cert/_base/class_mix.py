"""The classes' shares in the place where a model will be used."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.class_names import listed, outputs_of

_ROUNDING = 0.0101  # in the shares' sum, as from three thirds of 0.33
_BY_CHANCE = 3  # standard errors of a class's share

Shares = ArrayLike | Mapping[str, float]


def check_shares(
    shares: Shares, n_classes: int, class_names: Sequence[str] | None = None
) -> np.ndarray:
    """(K,), in the model's order. Of two classes, a single share is that of class 1."""
    if hasattr(shares, "keys"):  # also a pandas Series, whose order is its own
        named, shares = dict(cast(Mapping, shares)), np.full(n_classes, np.nan)
        names = class_names or [*map(str, range(n_classes))]
        shares[outputs_of([*named], names, "the class mix")] = [*named.values()]
        if n_classes == 2:
            shares = np.where(np.isnan(shares), 1 - shares[::-1], shares)
        if missing := [name for name, share in zip(names, shares) if np.isnan(share)]:
            raise ValueError(f"The class mix needs a share for {listed(missing)} too, if only 0.")
    given = np.asarray(shares, np.float64).ravel()
    if len(given) == 1 and n_classes == 2:
        given = np.r_[1 - given, given]
    if len(given) != n_classes or not (given >= 0).all():
        raise ValueError(
            f"The class mix must have a share from 0 to 1 for each of the {n_classes} classes; got "
            f"{np.asarray(shares).tolist()}."
        )
    if abs(given.sum() - 1) > _ROUNDING:
        raise ValueError(f"The classes' shares must sum to 1, but sum to {given.sum():g}.")
    return given / given.sum()


def has_mix(labels: np.ndarray, shares: np.ndarray) -> bool:
    """Whether chance explains how the labels' shares differ from these."""
    counts, expected = np.bincount(labels, minlength=len(shares)), shares * len(labels)
    return bool((np.abs(counts - expected) <= _BY_CHANCE * np.sqrt(expected) + 1).all())


def prevalence_of(positive: int, labels: np.ndarray, shares: np.ndarray | None) -> float:
    """For predictive values: the stated one if it allows both outcomes, or else the rows'."""
    if shares is not None and 0 < shares[positive] < 1:
        return float(shares[positive])
    return float(np.mean(labels == positive))


def weights_for_mix(shares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(K,): how much a row of each class must weigh, for rows with these counts to have the mix."""
    if (unseen := (shares > 0) & (counts == 0)).any():
        raise ValueError(
            f"The class mix has a share of class {unseen.argmax()}, but no held-out row is of that "
            "class. Give rows of every class."
        )
    return shares * counts.sum() / np.where(counts > 0, counts, 1)
