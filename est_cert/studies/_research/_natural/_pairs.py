"""From a family's features to pairs of a source and a target, and each pair's batches."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored, ShiftKey

WHOLE, UNSHIFTED = "whole domain", "unshifted"
KINDS = (
    *(WHOLE, "100 images", "30 images", "skewed 10:1"),
    *("three classes", "one class", "two sources", UNSHIFTED),
)
_FEWEST_IN_A_SOURCE = 450
_FEWEST_IN_A_CLASS, _MOST_OF_ONE_CLASS = 12, 200
_N_DRAWS = 3


@dataclass(frozen=True, eq=False)
class Domain:
    """The images of one source as features, in a random order."""

    features: np.ndarray
    labels: np.ndarray
    witness: np.ndarray | None = None
    blends: np.ndarray | None = None  # of each image, with a little of the one before it
    corrupted: Callable[[np.ndarray], Mapping[ShiftKey, np.ndarray]] = field(default=lambda _: {})


class Sizes(NamedTuple):
    """A source's images for each purpose. None means a quarter, a quarter, and the rest."""

    calibration: int | None = None
    test: int | None = None
    train: int | None = None

    @property
    def needed(self) -> int:
        given = sum(filter(None, self))
        return given if all(self) else max(_FEWEST_IN_A_SOURCE, 2 * given)

    def split(self, n_images: int) -> list[np.ndarray]:
        first = self.calibration or n_images // 4
        second = first + (self.test or n_images // 2 - n_images // 4)
        return np.split(np.arange(n_images), [first, second, second + (self.train or n_images)])[:3]

    def sources(self, labels: Mapping[str, np.ndarray]) -> list[str]:
        """The domains that are large enough, and have every class of their family to train on."""
        n_classes = 1 + max(own.max() for own in labels.values())
        return [
            name
            for name, own in labels.items()
            if len(own) >= self.needed and len(set(own[self.split(len(own))[2]])) == n_classes
        ]


class Source:
    """A linear head that was trained on one domain, and that domain's other images."""

    def __init__(self, domain: Domain, sizes: Sizes) -> None:
        held_out, test, train = sizes.split(len(domain.labels))
        self._head = LogisticRegression(C=0.1, max_iter=300)
        self._head.fit(domain.features[train], domain.labels[train])
        own = self.outputs(domain.features, domain.witness)
        shifted = {key: self.outputs(one) for key, one in domain.corrupted(held_out).items()}
        self.held_out = Scored(own[held_out], domain.labels[held_out], shifted)
        self.test = Scored(own[test], domain.labels[test])

    def outputs(self, features: np.ndarray, witness: np.ndarray | None = None) -> Outputs:
        logits = self._head.decision_function(features)
        logits = np.column_stack([-logits, logits]) / 2 if logits.ndim == 1 else logits
        views = (features,) if witness is None else (features, witness)
        return Outputs(logits, True, logits.shape, features=views)

    def batches(self, target: Domain, name: str, seed: int) -> Iterator[tuple[str, Scored]]:
        """Each kind of batch but the unshifted one. A pair's ``name`` seeds its draws."""
        new, labels = self.outputs(target.features, target.witness), target.labels
        rng = np.random.default_rng(zlib.crc32(name.encode(), seed))
        for kind, rows in _draws(labels, new.n_classes, rng):
            yield kind, Scored(new[rows], labels[rows])
        half = slice(min(len(new), len(self.test.labels)))
        both = Outputs.joined([new[half], self.test.clean[half]])
        yield "two sources", Scored(both, np.concatenate([labels[half], self.test.labels[half]]))


def _draws(
    labels: np.ndarray, n_classes: int, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    common = np.flatnonzero(np.bincount(labels) >= _FEWEST_IN_A_CLASS)
    yield WHOLE, np.arange(len(labels))
    for _ in range(_N_DRAWS):
        for size in (100, 30):
            yield f"{size} images", rng.permutation(len(labels))[:size]
        luck = rng.random(len(labels))
        chances = np.geomspace(1, 0.1, n_classes)[rng.permutation(n_classes)]
        if len(kept := np.flatnonzero(luck < chances[labels])):
            yield "skewed 10:1", kept
        if n_classes > 4 and len(common) >= 3:
            chosen = rng.choice(common, 3, replace=False)
            yield "three classes", np.flatnonzero(np.isin(labels, chosen))
        if len(common):
            yield "one class", np.flatnonzero(labels == rng.choice(common))[:_MOST_OF_ONE_CLASS]
