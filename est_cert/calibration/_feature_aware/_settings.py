"""The method's main constants. docs/shift.md says how they were chosen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    n_axes: int = 64  # kept of each view, unless there are many classes or few images
    whitening: float = 0.5  # 0 leaves each axis's spread, and 1 makes them all equal
    network_share: float = 0.3  # of the first opinion; the rest is the probe's
    n_rounds: int = 8
    n_neighbours: int = 10
    neighbours_share: float = 0.5  # of an image's opinion
    sharpness: float = 2.5  # logits for each standard deviation of a score
    free_share: float = 0.4  # the say of the guess that the class mix has changed
    network_odds: float = 1.2  # how much likelier a class is for being the network's answer


SETTINGS = Settings()
