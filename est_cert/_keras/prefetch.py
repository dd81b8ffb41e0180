"""Preparing the next piece of work on the host while the device is busy with this one."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

Item = TypeVar("Item")

_END: Any = object()


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items and errors, in order. Each is made in a thread while the last is in use."""
    source, context = iter(items), copy_context()

    def following() -> Item:
        return context.run(next, source, _END)

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(following)
        while (item := coming.result()) is not _END:
            coming = pool.submit(following)
            yield item
