"""The protocol: a linear head on a frozen backbone, from each large domain to all the others."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike, writable_folder
from est_cert._base.outputs import Outputs
from est_cert._base.progress import say
from est_cert._base.scored import Scored, shifts_of
from est_cert.calibration import CALIBRATORS
from est_cert.report import Report
from est_cert.studies._natural._domains import Domain, Embedder, open_family
from est_cert.studies._natural._protocol import Source
from est_cert.studies._natural._report import natural_report
from est_cert.studies._study import Record

_FEWEST_TO_CALIBRATE = 20


def natural_study(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    backbone: PathLike = "hf://timm/mobilenetv3_large_100.ra_in1k",
    witness: PathLike | None = None,
    image_size: Sequence[int] = (160, 160),
    train_size: int = 400,
    calibration_size: int = 200,
    test_size: int = 200,
    clean_only: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Calibrate on each source of images, and test on the others. A stopped run resumes.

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
    train_size, calibration_size, test_size : int
        A source's images for the head, for the calibrators, and for the unshifted test.
    clean_only : bool, default=False
        Skip the methods that learn from corrupted copies, which take most of the time.
    seed : int, default=0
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
    sizes = {
        "train": check_count("train_size", train_size),
        "calibration": check_count(
            "calibration_size", calibration_size, minimum=_FEWEST_TO_CALIBRATE
        ),
        "test": check_count("test_size", test_size),
    }
    folders = [data] if isinstance(data, str | os.PathLike) else list(data)
    families, needed = [open_family(folder) for folder in folders], sum(sizes.values())
    if (largest := max(len(one.images) for family in families for one in family)) < needed:
        raise ValueError(
            f"A source needs {needed:,} images, but the largest domain has {largest:,}. Lower the "
            "train, calibration and test sizes."
        )
    cache, shape = writable_folder(Path(out, "features")), (image_size[0], image_size[1], 3)
    embedders = [
        Embedder(str(name), shape, cache, progress) for name in (backbone, witness) if name
    ]
    records: list[Record] = []
    for family in families:
        views = {domain: [one.features(domain) for one in embedders] for domain in family}
        for source in (domain for domain in family if len(domain.images) >= needed):
            if progress:
                say(f"Calibrating on {source.path.name}")
            records += _of_source(source, views, None if clean_only else embedders[0], sizes, seed)
    settings = {"data": folders, "backbone": backbone, "witness": witness, "seed": seed}
    report = natural_report(records, settings | {"image_size": image_size}, sizes)
    report.write(out)
    return report


def _of_source(
    source: Domain,
    views: dict[Domain, list[np.ndarray]],
    corrupter: Embedder | None,
    sizes: dict[str, int],
    seed: int,
) -> Iterator[Record]:
    shuffled = np.random.default_rng(seed).permutation(len(source.images))
    train, held_out, test, _ = np.split(shuffled, np.cumsum(list(sizes.values())))
    head = LogisticRegression(max_iter=500).fit(views[source][0][train], source.labels[train])
    names = source.images.class_names or []
    if len(absent := np.setdiff1d(np.arange(len(names)), head.classes_)):
        raise ValueError(
            f"The training images of {source.path} lack the class {names[absent[0]]!r}. A source "
            "needs every class of its family."
        )

    def outputs_of(*features: np.ndarray) -> Outputs:
        logits = head.decision_function(features[0])
        logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
        return Outputs(logits, True, logits.shape, features=features)

    needs = [kind().needs for kind in CALIBRATORS.values()]
    shifts = dict.fromkeys(
        key for one in needs for key in shifts_of(one.corruptions, one.severities)
    )
    shifted = {
        key: outputs_of(corrupter.corrupted(source, held_out, key, seed))
        for key in shifts
        if corrupter
    }
    whole = outputs_of(*views[source])
    fitted = Source(Scored(whole[held_out], source.labels[held_out], shifted))
    for target, features in views.items():
        rows = test if target is source else slice(None)
        about = {"family": source.path.parent.name, "source": source.path.name}
        about |= {"target": target.path.name}
        for record in fitted.records(outputs_of(*features)[rows], target.labels[rows], seed):
            yield about | record
