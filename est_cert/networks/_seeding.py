"""Repeatable Keras weights without a lasting change to global random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the layers made inside the block. With ``None`` they stay random.

    Unseeded Keras initialisers and dropout layers take their seed from Python's ``random``.
    """
    if seed is None:
        yield
        return
    state = random.getstate()
    random.seed(int(seed))
    try:
        yield
    finally:
        random.setstate(state)
