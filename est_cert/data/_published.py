"""The published CIFAR-10-C and ImageNet-C folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from est_cert._base.archives import read_npy
from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike
from est_cert.data._images._open import open_images
from est_cert.data._named import Labelled

_N_SEVERITIES = 5


def read_published_corruption(
    folder: PathLike, name: str, severity: int, *, rows: Sequence[int] | np.ndarray | None = None
) -> Labelled:
    """One corruption at one severity, in the order of the clean test set.

    Parameters
    ----------
    folder : path
        CIFAR-10-C (``fog.npy``, ``labels.npy``) or ImageNet-C (``fog/3/<class>/<image>``, also one
        level down, as in ``weather/fog``).
    name : str
        The corruption, as the folder spells it.
    severity : int
        From 1 to 5.
    rows : array of int or None, default=None
        None reads all. One severity of ImageNet-C takes 7.5 GB, so read it in parts.

    Returns
    -------
    Labelled
        uint8 images, and their labels.

    Examples
    --------
    >>> np.save("fog.npy", np.zeros((10, 32, 32, 3), np.uint8))
    >>> np.save("labels.npy", [0, 1] * 5)
    >>> read_published_corruption(".", "fog", 3).x.shape
    (2, 32, 32, 3)
    """
    root = Path(folder)
    if check_count("severity", severity) > _N_SEVERITIES:
        raise ValueError(f"The published sets have severities 1 to 5; got {severity}.")
    if (root / f"{name}.npy").is_file():
        x, y = read_npy(root / f"{name}.npy"), read_npy(root / "labels.npy").ravel()
        if len(x) % _N_SEVERITIES or len(y) != len(x) or x.ndim != 4 or x.dtype != np.uint8:
            raise ValueError(
                f"{root / name}.npy must hold five equal blocks of uint8 images, with one label "
                f"for each; got {x.dtype} of shape {x.shape}, and {len(y)} labels."
            )
        block = np.split(np.arange(len(x)), _N_SEVERITIES)[severity - 1]
        return Labelled(x, y.astype(np.int64)).take(block if rows is None else block[rows])
    for candidate in (root / name, *(group / name for group in sorted(root.glob("*/")))):
        if (candidate / str(severity)).is_dir():
            images = open_images(candidate / str(severity))
            assert images.labels is not None
            pixels = images.read((*images.own_shape[:2], 3), rows)
            return Labelled(pixels, images.labels if rows is None else images.labels[rows])
    raise FileNotFoundError(f"{root} holds neither {name}.npy nor the folder {name}/{severity}.")
