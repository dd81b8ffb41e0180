"""Repeatable Keras weights without a lasting change to global random state."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import keras
import numpy as np

from est_cert._base.arguments import check_count

_ONE_AT_A_TIME = threading.RLock()
_OWN_GENERATOR: ContextVar[random.Random | None] = ContextVar("generator", default=None)
_SEED_RANGE = (1, 10**9)  # as Keras draws them


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the layers made inside the block. With ``None`` they stay random.

    Unseeded Keras layers draw their seeds from Python's global generator, which is put back
    afterwards. Another thread's draws would disturb it, but not the layers given to `reseeded`.
    """
    if seed is None:
        yield
        return
    with _ONE_AT_A_TIME:
        before, token = random.getstate(), _OWN_GENERATOR.set(random.Random(int(seed)))
        random.seed(int(seed))
        try:
            yield
        finally:
            random.setstate(before)
            _OWN_GENERATOR.reset(token)


def reseeded(layer: keras.Layer) -> keras.Layer:
    """Give an unbuilt layer seeds that no other thread, such as one of Dask's, can affect.

    They stay out of its configuration, so that a clone of it still starts afresh.
    """
    if (own := _OWN_GENERATOR.get()) is not None:
        if hasattr(layer, "kernel_initializer"):
            layer.kernel_initializer.seed = own.randint(*_SEED_RANGE)
        if hasattr(layer, "seed_generator"):
            state = layer.seed_generator.state
            state.assign(np.array([own.randint(*_SEED_RANGE), 0], state.dtype))
    return layer


def resolve_seed(seed: int | None) -> int:
    """Draw a seed if there is none, so that a predictor stays one fixed function."""
    if seed is None:
        return int(np.random.default_rng().integers(2**31 - 1))
    return check_count("seed", seed, minimum=0)
