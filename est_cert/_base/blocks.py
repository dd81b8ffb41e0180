"""Work on an array in cache-sized blocks of rows, on every core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# 512 KB of float32: a block and its temporaries stay in a core's own cache.
BLOCK_VALUES = 2**17
_MAX_THREADS = 8
_MIN_BLOCKS_FOR_THREADS = 4


def row_blocks(n_rows: int, row_size: int, block_values: int = BLOCK_VALUES) -> list[slice]:
    step = max(1, block_values // max(1, row_size))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def map_blocks(work: Callable[[slice], Result], blocks: list[slice]) -> list[Result]:
    """Apply ``work`` to each block. NumPy and OpenCV release the GIL, so threads suffice."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    n_threads = min(cores or 1, _MAX_THREADS)
    if n_threads == 1 or len(blocks) < _MIN_BLOCKS_FOR_THREADS:
        return [work(block) for block in blocks]
    # One long share for each thread: handing out single blocks costs as much as doing them.
    shares = [blocks[share] for share in row_blocks(len(blocks), 1, -(-len(blocks) // n_threads))]
    with ThreadPoolExecutor(n_threads) as pool:
        done = pool.map(lambda share: [work(block) for block in share], shares)
        return [result for share in done for result in share]
