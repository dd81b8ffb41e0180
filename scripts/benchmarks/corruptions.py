"""The 19 published corruptions, beside imagecorruptions-imaug."""

import sys
import warnings

import numpy as np
from imagecorruptions import corrupt as peer_corrupt
from PIL import Image
from sklearn.datasets import load_sample_images

from est_cert.corruptions import NAMES, _catalogue, corrupt
from scripts.benchmarks.timing import race, report

SEVERITY = 3
# How far the mean change to a pixel may differ, as a ratio; random draws differ in any case.
TOLERANCE = 1.25
# The peer draws frost from photographs, and has an elastic transform of its own design.
NOT_COMPARABLE = ("frost", "elastic_transform")


def crops(side: int, count: int) -> np.ndarray:
    rng, photos = np.random.default_rng(0), load_sample_images().images
    corners = rng.integers(0, 150, (count, 2))
    squares = [photos[i % 2][top:, left:][:256, :256] for i, (top, left) in enumerate(corners)]
    return np.stack(
        [np.asarray(Image.fromarray(square).resize((side, side))) for square in squares]
    )


def compare(side: int, count: int) -> None:
    images, times, changes = crops(side, count), {}, {}
    for name in NAMES:
        if name in ("rotation", "translation"):
            continue
        times[name], results = race(
            lambda name=name: corrupt(images, name, SEVERITY, seed=0),  # type: ignore[misc]
            lambda name=name: [peer_corrupt(image, SEVERITY, name) for image in images],  # type: ignore[misc]
            rounds=3,
        )
        ours, theirs = (np.abs(np.asarray(result, float) - images).mean() for result in results)
        changes[name] = max(ours / theirs, theirs / ours)
        gain = times[name][1] / times[name][0]
        print(f"{side} px {name}: {gain:.1f}x; change {ours:.1f}, {theirs:.1f}", file=sys.stderr)
    worst = max(ratio for name, ratio in changes.items() if name not in NOT_COMPARABLE)
    assert worst < TOLERANCE, changes
    least, name = min((theirs / ours, name) for name, (ours, theirs) in times.items())
    ours, theirs = np.exp(np.log(list(times.values())).mean(axis=0))
    check = f"least gain {least:.1f}x ({name}); strength within {worst - 1:.0%}"
    work = f"19 corruptions, {count} images of {side} px (geometric mean)"
    report(work, "imagecorruptions-imaug", ours, theirs, check)


def imagenet_constants(self: _catalogue.Corruption, severity: float, side: int) -> list[float]:
    row = self.imagenet[int(severity) - 1]
    return list(row) if isinstance(row, tuple) else [row]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The peer uses the ImageNet constants at every size, so ours must too.
    _catalogue.Corruption.constants = imagenet_constants  # type: ignore[method-assign]
    compare(32, 256)
    compare(224, 16)
