"""The field test on folders of images: a linear head on a frozen backbone."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike, writable_folder
from est_cert.report import Report
from est_cert.studies._research._natural._domains import Embedder, Folder, open_family
from est_cert.studies._research._natural._pairs import Domain, Sizes
from est_cert.studies._research._natural._protocol import field_test
from est_cert.studies._research._natural._report import natural_report
from est_cert.studies._study import Record

_FEWEST_TO_CALIBRATE = 20


def natural_study(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    backbone: PathLike = "hf://timm/mobilenetv3_large_100.ra_in1k",
    witness: PathLike | None = None,
    image_size: Sequence[int] = (160, 160),
    max_images: int | None = None,
    train_size: int | None = None,
    calibration_size: int | None = None,
    test_size: int | None = None,
    clean_only: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Calibrate on each source of images, and test on seven kinds of batch from the others.

    The features are kept, so a stopped run resumes.

    Parameters
    ----------
    data : path, or a list of them
        Each is a family: a tree of ``<domain>/<class>/<image>``. Every domain that is large enough
        is a source, and every other domain of its family is a target.
    out : path
        The folder for the report, and for the features.
    backbone, witness : str or path
        A Keras file from raw pixels to embeddings, a name in ``keras.applications``, or a KerasHub
        preset, which needs the extra ``hub``.
    image_size : (height, width), default=(160, 160)
    max_images : int, optional
        Use at most this many of each domain.
    train_size, calibration_size, test_size : int, optional
        A source's images for the head, for the calibrators, and for the unshifted test. By default
        they are a half and two quarters, and a source needs 450 in all.
    clean_only : bool, default=False
        Skip the methods that need corrupted or blended images, which take most of the time.
    seed : int, default=0
        For the images' order, the batches and the corruptions.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        As written to ``out``.

    Examples
    --------
    >>> print(natural_study("cameras", "runs/natural"))  # doctest: +SKIP
    """
    counts = {"max_images": max_images, "train_size": train_size, "test_size": test_size}
    for name, count in counts.items():
        if count is not None:
            check_count(name, count)
    if calibration_size is not None:
        check_count("calibration_size", calibration_size, minimum=_FEWEST_TO_CALIBRATE)
    sizes = Sizes(calibration_size, test_size, train_size)
    roots = [data] if isinstance(data, str | os.PathLike) else list(data)
    families = {str(root): open_family(root, max_images, seed) for root in roots}
    for root, folders in families.items():
        if not sizes.sources({name: one.labels for name, one in folders.items()}):
            raise ValueError(
                f"No domain of {root} can be a source, which needs {sizes.needed:,} images, with "
                "every class among those for training. Lower the train, calibration and test sizes."
            )
    cache, shape = writable_folder(Path(out, "features")), (image_size[0], image_size[1], 3)
    own = Embedder(str(backbone), shape, cache, seed, progress)
    other = None if witness is None else replace(own, name=str(witness))

    def domain_of(folder: Folder) -> Domain:
        witnessed = other.features(folder) if other else None
        domain = Domain(own.features(folder), folder.labels, witnessed)
        if clean_only:
            return domain
        return replace(domain, blends=own.blends(folder), corrupted=partial(own.corrupted, folder))

    records: list[Record] = []
    for root, folders in families.items():
        domains = {name: domain_of(folder) for name, folder in folders.items()}
        records += field_test(root, domains, sizes, seed=seed, progress=progress)
    settings = {"data": roots, "backbone": backbone, "witness": witness, "image_size": image_size}
    report = natural_report(records, settings | {"max_images": max_images, "seed": seed}, sizes)
    report.write(out)
    return report
