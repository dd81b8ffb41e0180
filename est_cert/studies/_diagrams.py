"""The pair of reliability diagrams that several jobs show."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from est_cert.metrics import reliability_curve
from est_cert.plots import reliability_diagram
from est_cert.report import Picture


def reliability_picture(
    name: str,
    caption: str,
    predictions: Mapping[str, tuple[np.ndarray, np.ndarray]],
    n_bins: int = 15,
) -> Picture:
    """``predictions`` maps each label to the two arguments of `reliability_curve`."""

    def paint(figure: Figure) -> None:
        for ax, strategy in zip(figure.subplots(1, 2), ("uniform", "adaptive")):
            curves = {
                label: reliability_curve(*pair, n_bins=n_bins, strategy=strategy)
                for label, pair in predictions.items()
            }
            reliability_diagram(curves, ax=ax, title=f"{strategy.capitalize()} bins")

    return Picture.draw(name, caption, (9.2, 5.2), paint)
