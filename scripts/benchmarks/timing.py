"""Fair timing, and the rows of the table."""

import json
import os
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

Work = Callable[[], Any]

# Processor time is fair on a busy machine, but blind to work that overlaps.
clock = time.process_time if os.environ.get("BENCHMARK_CPU_TIME") else time.perf_counter


def race(*works: Work, rounds: int = 5) -> tuple[list[float], list[Any]]:
    """Each one's best time, and its result. They take turns, after one run to warm up."""
    results = [work() for work in works]
    times = np.empty((rounds, len(works)))
    for turn in range(rounds):
        for index, work in enumerate(works):
            times[turn, index] = timed(work)
    return times.min(axis=0).tolist(), results


def timed(work: Work, clock: Callable[[], float] = clock) -> float:
    started = clock()
    work()
    return clock() - started


def median_round(one_round: Callable[[], tuple[float, float]], rounds: int) -> tuple[float, float]:
    """Ours and theirs, from the round whose ratio is the median. A slow spell then hits both."""
    times = sorted((one_round() for _ in range(rounds)), key=lambda pair: pair[0] / pair[1])
    return times[rounds // 2]


def peak_megabytes(work: Work) -> float:
    """What Python and NumPy allocate during the work."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def agreement(name: str, ours: Any, theirs: Any, tolerance: float) -> str:
    difference = float(np.max(np.abs(np.subtract(ours, theirs))))
    if not difference <= tolerance:
        raise AssertionError(f"{name} differs by {difference:.3g}: {ours} against {theirs}")
    return f"{name} within {difference:.0e}" if difference else f"the same {name}"


def report(
    work: str, peer: str, ours: float, theirs: float, check: str, cost: bool = False
) -> None:
    """``cost`` is for a row where the other is a floor, and not a rival."""
    ratio = f"{ours / theirs:.2f}x its time" if cost else f"{theirs / ours:.1f}x as fast"
    print(json.dumps([work, peer, _duration(ours), _duration(theirs), ratio, check]), flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def overconfident_logits(n_rows: int, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """About 80% accurate, with a best temperature near 1.5."""
    rng, signal = np.random.default_rng(0), 1.5 + 0.38 * np.log(n_classes)
    labels = rng.integers(n_classes, size=n_rows)
    logits = rng.standard_normal((n_rows, n_classes), np.float32)
    logits[np.arange(n_rows), labels] += signal
    logits *= np.float32(1.5 * signal)
    return logits, labels


def clustered_features(n_rows: int, width: int, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Classes that overlap a little."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((n_classes, width), np.float32) * np.float32(1.6 / width**0.25)
    labels = rng.integers(n_classes, size=n_rows)
    features = rng.standard_normal((n_rows, width), np.float32)
    features += centres[labels]
    return features, labels
