"""The field test on folders of images, with a linear head on a frozen backbone, and its page."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike, writable_folder
from est_cert._base.plot_style import add_legend, finish, series_style
from est_cert.report import Picture, Report, Section, Table
from est_cert.studies._research._natural._domains import Embedder, Folder, open_family
from est_cert.studies._research._natural._pairs import WHOLE, Domain, Sizes
from est_cert.studies._research._natural._protocol import (
    COVERAGE,
    HARM,
    MAIN,
    TITLES,
    field_test,
    means_by_kind,
)
from est_cert.studies._study import Record, mean_cell, mean_of, means_table, select, table_of

_FEWEST_TO_CALIBRATE = 20
_ERRORS = {"ECE": "ece:.3f", "Top-label Brier": "top_label_brier:.3f"}
_ERRORS |= {"Accuracy error": "accuracy_error:.1%", "AUROC": "auroc:.3f"}
_PROMISES = {"Interval holds": "covered:.0%", "Its width": "width:.1%"}
_PROMISES |= {"Sets hold": "set_coverage:.1%", "Their size": "set_size:.2f"}
_PROMISES |= {"Network right": "accuracy:.1%", "Reclassified": "reclassified:.1%"}
_ON_EVERY_KIND = ("temperature", "thresholded", "cott", "pseudocal_features", "feature_aware")
_PLOTTED = {"temperature": 0, "cott": 2, "feature_aware": 1, "witness": 4}  # with their styles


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


def natural_report(records: list[Record], settings: Record, sizes: Sizes) -> Report:
    means = means_by_kind(records).reset_index().to_dict("records")
    whole = select(records, kind=WHOLE)
    before, after = (mean_of(means, "ece", method=method, kind=WHOLE) for method in MAIN)
    summary: list[str | Table] = [
        f"On {len(select(whole, method='temperature'))} whole domains from a new source, the ECE "
        f"is {before:.3f} with temperature scaling, and {after:.3f} with feature-aware "
        "calibration. Each family counts alike."
    ]
    for key, title in (("ece", "ECE"), ("top_label_brier", "Top-label Brier")):
        columns = {TITLES[one]: mean_cell(key, ".3f", method=one) for one in _ON_EVERY_KIND}
        summary.append(means_table(key, title, means, ["kind"], columns))
    aims = (
        f"Feature-aware. A batch is harmed if its accuracy is misjudged by {100 * HARM:g} points "
        f"more than with temperature scaling. Intervals aim at 95%, and sets at {COVERAGE:.0%}."
    )
    safety = {"Kind": "kind", "Harmed": "harmed:.0%", "Shift found": "shifted:.0%"} | _PROMISES
    summary.append(table_of("promises", aims, select(means, method="feature_aware"), safety))
    methods: list[Record] = [
        row | {"method": title}
        for method, title in TITLES.items()
        for row in select(means, method=method, kind=WHOLE)
    ]
    adapted, named = [row for row in methods if row["width"] > 0], {"Method": "method"}
    on_whole: list[Table | Picture] = [
        table_of("methods", "Only AUROC is better high.", methods, named | _ERRORS),
        table_of("guarantees", "Intervals, sets and classes", adapted, named | _PROMISES),
        Picture.draw("natural", "Each point is a pair.", (5.6, 5.2), partial(_paint, whole)),
    ]
    columns = {"Accuracy": mean_cell("accuracy", ".1%", method="temperature")}
    columns |= {TITLES[one]: mean_cell("ece", ".3f", method=one) for one in _ON_EVERY_KIND}
    pairs = means_table("pairs", "ECE", whole, ["family", "source", "target"], columns)
    sections = [Section("Every method, on whole domains", on_whole), Section("Each pair", [pairs])]
    results = {"job": "natural", "settings": settings, "sizes": sizes._asdict(), "figures": records}
    return Report("The field test", summary, sections, results)


def _paint(records: list[Record], figure: Figure) -> None:
    ax = figure.subplots()
    handles, labels = ax.plot([0, 1], [0, 1], color="black", linewidth=1), ["Trustworthy"]
    for method, style in _PLOTTED.items():
        if own := select(records, method=method):
            points = ([row[key] for row in own] for key in ("accuracy", "confidence"))
            handles += ax.plot(
                *points, linestyle="", markersize=5, alpha=0.85, **series_style(style)
            )
            labels.append(TITLES[method])
    ax.set(xlim=(0, 1), ylim=(0, 1))
    finish(ax, "True accuracy on the new source", "Mean confidence, without labels")
    add_legend(ax, handles, labels)
