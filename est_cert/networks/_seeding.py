"""Repeatable Keras weights without a lasting change to global random state."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the layers made inside the block. With ``None`` they stay random.

    Unseeded Keras initialisers and dropout layers take their seed from ``random.randint``.
    Seeding the global generator is not enough: other threads, such as Dask's, draw from it too.
    """
    if seed is None:
        yield
        return
    own, thread = random.Random(int(seed)), threading.get_ident()
    with _ONE_AT_A_TIME:
        shared = random.randint

        def randint(a: int, b: int) -> int:
            return (own.randint if threading.get_ident() == thread else shared)(a, b)

        random.randint = randint
        try:
            yield
        finally:
            random.randint = shared
