"""The shift study's cases at each preset's size, and each one's images, networks and tasks."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.arguments import check_choice
from est_cert._base.choices import SHIFT_METHODS
from est_cert._base.outputs import softmax
from est_cert.corruptions import FAMILIES, NAMES
from est_cert.data import Labelled, load_dataset, read_published_corruption
from est_cert.model import UserJob
from est_cert.studies._research._engine import (
    CLEAN,
    Data,
    Task,
    describe_images,
    labelled_data,
    model_arrays,
    predict_images,
    splits_of,
    training_tasks,
)
from est_cert.studies._research._shift._analysis import (
    PIXELS,
    SEVERITIES,
    SHIFT_AWARE,
    compare_recalibrations,
    stress_test,
)
from est_cert.studies._train._methods import MethodSettings
from est_cert.training import Recipe

PAPER_CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "gaussian_blur", "glass_blur", "zoom_blur"),
    *("brightness", "fog", "frost", "spatter", "saturate"),
    *("elastic_transform", "pixelate"),
)

_SCREENING_ROWS = 1000
_PHOTO_PATCHES = 300
_MOST_FEATURE_VALUES = 2**30
STRESS = "stress"
# So that a researcher who changes a calibrator gets new figures from the cached predictions.
_ANALYSIS_CODE = (
    *(f"{package}/**/*.py" for package in ("_base", "calibration", "metrics")),
    "studies/_study.py",
    "studies/_research/_shift/_analysis.py",
)

_Set = tuple[str, str, Sequence[int]]  # which images, their corruption, and its severities


@dataclass(frozen=True, kw_only=True)
class Case:
    """One network and data set.

    ``compare`` gives the paper's tables, for every method. ``stress`` tests the shift-aware
    calibrator on awkward batches, for the vanilla network.
    """

    name: str
    title: str
    dataset: str = ""
    network: str = ""
    recipe: Recipe = field(default_factory=Recipe)
    recipes: dict[str, Recipe] = field(default_factory=dict)  # where a method has its own
    dropout_rates: dict[str, float] = field(default_factory=dict)
    train_size: int | None = None
    calibration_size: int | None = None
    test_size: int | None = None
    max_images: int | None = None  # of a given model's data, unless those sizes are set
    max_calibration: int = 5000  # likewise; the paper's section 3.2 has it for ImageNet too
    n_members: int = 3
    n_samples: int = 8
    methods: tuple[str, ...] = SHIFT_METHODS
    without_shift_aware: tuple[str, ...] = ()  # its fit takes 24 more passes over the images
    surrogate: str = "contrast"
    corruptions: tuple[str, ...] = PAPER_CORRUPTIONS
    foreign: tuple[str, ...] = ()
    natural_shift: str | None = None
    compare: bool = True
    stress: bool = False
    mixed_precision: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for method in self.methods:
            check_choice("Each method", method, SHIFT_METHODS)
        for name in (self.surrogate, *self.corruptions):
            check_choice("Each corruption", name, NAMES)
        if not self.tested:
            raise ValueError(
                f"The surrogate ({self.surrogate}) is never tested on, so name another corruption."
            )

    @property
    def tested(self) -> list[str]:
        return [name for name in dict.fromkeys(self.corruptions) if name != self.surrogate]

    def training_of(self, method: str) -> MethodSettings:
        is_plain = method in ("vanilla", "temperature", "ensemble")
        return MethodSettings(
            network=self.network,
            method="baseline" if is_plain else method,
            recipe=self.recipes.get(method, self.recipe),
            n_members=self.n_members if method == "ensemble" else 1,
            n_samples=self.n_samples,
            dropout_rate=self.dropout_rates.get(method),
            mixed_precision=self.mixed_precision,
            seed=self.seed,
        )


def _with_stress_tests(cifar: Case, mnist: Case, size: int) -> list[Case]:
    cifar_15 = replace(cifar, corruptions=PAPER_CORRUPTIONS)
    small_cnn = replace(cifar_15, network="small_cnn", recipe=_CIFAR.recipe)
    lenet5 = replace(cifar_15, network="lenet5", recipe=_LENET_ON_CIFAR)
    stressed = [
        cifar_15,
        replace(small_cnn, name="cifar10_small_cnn", title="CIFAR-10, small CNN"),
        replace(lenet5, name="cifar10_lenet5", title="CIFAR-10, LeNet-5"),
        replace(mnist, corruptions=cifar.corruptions),
    ]
    as_stress = partial(replace, compare=False, stress=True, calibration_size=size, test_size=size)
    return [cifar, mnist] + [
        as_stress(case, name=f"{case.name}_batches", title=f"{case.title}: awkward batches")
        for case in stressed
    ]


_LENET_ON_CIFAR = Recipe(epochs=12, schedule="cosine", learning_rate=0.03, flip=True)
_DIGITS = Case(
    name="digits",
    title="Digits, MLP",
    dataset="digits",
    network="mlp",
    recipe=Recipe(epochs=12, learning_rate=0.05),
    n_members=2,
    n_samples=4,
    without_shift_aware=("ensemble", "dropout", "ll_dropout", "svi", "ll_svi"),
    surrogate="rotation",
    corruptions=("impulse_noise", "translation"),
    foreign=("photo_patches",),
    stress=True,
)
_CIFAR = Case(
    name="cifar10",
    title="CIFAR-10, ResNet-20",
    dataset="cifar10",
    network="resnet20",
    recipe=Recipe(epochs=9, schedule="cosine", learning_rate=0.1, flip=True, shift=2),
    corruptions=(*PAPER_CORRUPTIONS, "translation"),  # the paper's CIFAR-10 means include it
    dropout_rates={"dropout": 0.055, "ll_dropout": 0.32},  # Ovadia et al.'s
    train_size=20_000,
    calibration_size=2000,
    test_size=2000,
    without_shift_aware=("dropout", "svi"),
    foreign=("svhn",),
    natural_shift="cinic10",
)
_MNIST = Case(
    name="mnist",
    title="MNIST, LeNet-5",
    dataset="mnist",
    network="lenet5",
    recipe=Recipe(epochs=4, schedule="cosine", learning_rate=0.03),
    train_size=10_000,
    calibration_size=2000,
    test_size=2000,
    surrogate="rotation",
    corruptions=("translation",),
    foreign=("fashion_mnist", "notmnist"),
)
_full = partial(replace, calibration_size=5000, test_size=5000, n_members=10, n_samples=128)
_ovadia_recipe = partial(Recipe, epochs=200, optimizer="adam", schedule="steps", flip=True, shift=4)
_FULL_CIFAR = _full(
    _CIFAR,
    recipe=_ovadia_recipe(batch_size=7, learning_rate=0.000717),
    recipes={
        "dropout": _ovadia_recipe(batch_size=5, learning_rate=0.00025),
        "ll_dropout": _ovadia_recipe(batch_size=16, learning_rate=0.000313),
        "svi": _ovadia_recipe(batch_size=107, learning_rate=0.001189),
        "ll_svi": _ovadia_recipe(batch_size=16, learning_rate=0.00115285),
    },
    train_size=40_000,
    without_shift_aware=(),
)
_FULL_MNIST = _full(
    _MNIST, recipe=Recipe(epochs=20, optimizer="adam", learning_rate=0.001), train_size=50_000
)

PRESETS = {
    "quick": [_DIGITS],
    "cpu": _with_stress_tests(_CIFAR, _MNIST, 4000),
    "paper": _with_stress_tests(_FULL_CIFAR, _FULL_MNIST, 5000),
}
_OWN = Case(name="model", title="Your model", methods=("vanilla", "temperature"))
OWN_MODEL = {
    "quick": replace(
        _OWN,
        max_images=500,
        corruptions=("shot_noise", "defocus_blur", "fog"),
        without_shift_aware=_OWN.methods,
    ),
    "cpu": replace(_OWN, max_images=4000),
    "paper": _OWN,
}


@dataclass
class Sources:
    networks: dict[str, Sequence[Task | Data]]  # by method; an ensemble has several
    images: dict[str, Data]  # "calibration", "test", and each foreign or naturally shifted set
    rows: dict[str, np.ndarray]  # where the first two lie in a published corrupted set
    sizes: dict[str, int]
    notes: list[str] = field(default_factory=list)
    model_options: dict[str, Any] = field(default_factory=dict)
    with_features: bool = True


def named_sources(case: Case) -> Sources:
    splits = splits_of(case, case.seed)
    # Members that failed to learn show that on training images, so held-out ones stay unused.
    data = (labelled_data(splits.train), labelled_data(splits.train.take(slice(_SCREENING_ROWS))))
    networks: dict[str, Sequence[Task | Data]] = {
        method: training_tasks(case.name, case.training_of(method), *data, splits.num_classes)
        for method in ("vanilla", *case.methods)
    }
    parts = {"calibration": splits.calibration, "test": splits.test}
    notes = []
    for name in filter(None, (*case.foreign, case.natural_shift)):
        try:
            parts[name] = _other_set(name, splits.test.x.shape[1:])
        except FileNotFoundError as error:
            notes.append(f"Left out: {error}")
    rows = np.split(splits.held_out_rows, [len(splits.calibration.y)])
    images = {name: labelled_data(part) for name, part in parts.items()}
    return Sources(networks, images, dict(zip(parts, rows)), splits.sizes, notes)


def own_sources(case: Case, job: UserJob, file: object) -> Sources:
    if trained := set(case.methods) - {"vanilla", "temperature"}:
        raise ValueError(
            f"The method {min(trained)} trains networks, so it can't run on a given model. "
            "Choose from vanilla and temperature."
        )
    sizes = (case.calibration_size, case.test_size)
    if sizes == (None, None):
        n_images = min(len(job.images), case.max_images or len(job.images))
        n_calibration = min(n_images // 2, case.max_calibration)
        sizes = (n_calibration, n_images - n_calibration)
    rows = dict(zip(("calibration", "test"), job.split(*sizes, case.seed)))
    images = {
        part: labelled_data(Labelled(job.stream(chosen).as_bytes(), job.labels[chosen]))
        for part, chosen in rows.items()
    }
    warning = job.check_pixels(rows["calibration"][:200])
    # Keras dates each file that it writes, so a model is known by the file that it came from.
    is_file = isinstance(file, str | os.PathLike)
    identity = hashlib.sha256(Path(str(file)).read_bytes()).hexdigest() if is_file else None
    model = [Data(model_arrays(job.model), identity)]
    options: dict[str, Any] = {"from_logits": job.from_logits, "pixel_scale": job.pixel_scale}
    few = {name: array[:8] for name, array in images["test"].arrays.items()}
    tried = predict_images({"images": few, "model": model[0].arrays}, features=True, **options)
    own = job.scorer.score(few["x"], labelled=False).clean.proba()
    if not np.allclose(softmax(tried["logits"][0]), own, atol=0.01):
        raise ValueError(
            "This study runs the network alone, and the calibrated model has preprocessing of its "
            "own. Give the network's own file."
        )
    notes = [*job.images.notes, *filter(None, [warning])]
    n_values = tried["features"].shape[2] * len(rows["test"]) * len(SEVERITIES) * len(case.tested)
    if n_values > _MOST_FEATURE_VALUES:
        notes.append("Feature-aware is left out, since so many features would not fit in memory.")
    counts = {part: len(chosen) for part, chosen in rows.items()}
    networks: dict[str, Sequence[Task | Data]] = {"vanilla": model, "temperature": model}
    return Sources(networks, images, rows, counts, notes, options, n_values <= _MOST_FEATURE_VALUES)


def _describe_published(folder: Path, corruption: str, rows: np.ndarray) -> list[str] | None:
    """The folder, and a digest that changes with its files. None where we make the images."""
    if corruption in FAMILIES["geometric"] and corruption != "elastic_transform":
        return None
    if rows.min() < 0:
        raise ValueError(
            "The published sets hold only test images, so the calibration and test sizes "
            "together must fit in the data set's own test part."
        )
    read_published_corruption(folder, corruption, 5, rows=rows[:1])  # fail before the long work
    entries = [*folder.glob(f"{corruption}.npy"), *folder.glob(f"{corruption}/*/*")]
    entries += folder.glob(f"*/{corruption}/*/*")
    listing = sorted((entry.name, entry.stat().st_size, entry.stat().st_mtime) for entry in entries)
    return [str(folder.resolve()), hashlib.sha256(repr(listing).encode()).hexdigest()]


def _other_set(name: str, shape: tuple[int, ...]) -> Labelled:
    if name != "photo_patches":
        return load_dataset(name)[1]
    # Foreign images that need no download.
    from sklearn.datasets import load_sample_image
    from sklearn.feature_extraction.image import extract_patches_2d

    photo = load_sample_image("china.jpg")[::4, ::4, : shape[2]]
    patches = extract_patches_2d(photo, shape[:2], max_patches=_PHOTO_PATCHES, random_state=0)
    return Labelled(patches.reshape(-1, *shape), np.zeros(_PHOTO_PATCHES, np.int64))


def plan_case(case: Case, sources: Sources, published: Path | None) -> dict[str, Task]:
    """The analysis of each method, and under `STRESS` the test on awkward batches."""
    inputs_of, tasks = partial(_inputs, case, sources, published), {}
    shared = {"surrogate": case.surrogate, "tested": case.tested, "seed": case.seed}
    foreign = [name for name in case.foreign if name in sources.images]
    for method in case.methods if case.compare else ():
        settings = shared | {"foreign": foreign, "scale_first": method == "temperature"}
        label, inputs = f"analyse {case.name} {method}", inputs_of(method, foreign)
        tasks[method] = Task(label, compare_recalibrations, settings, inputs, _ANALYSIS_CODE)
    if case.stress:
        natural = [name for name in sources.images if name == case.natural_shift]
        label, inputs = f"analyse {case.name} {STRESS}", inputs_of(STRESS, natural)
        settings = shared | {"natural": natural}
        tasks[STRESS] = Task(label, stress_test, settings, inputs, _ANALYSIS_CODE)
    return tasks


def _inputs(
    case: Case, sources: Sources, published: Path | None, analysis: str, others: list[str]
) -> dict[str, Task | Data]:
    method = "vanilla" if (is_stress := analysis == STRESS) else analysis
    sets: list[_Set] = [(part, CLEAN, ()) for part in ("calibration", "test", *others)]
    sets += [("calibration", case.surrogate, SEVERITIES)]
    sets += [("test", name, SEVERITIES) for name in case.tested]
    if is_stress or method not in case.without_shift_aware:
        more = [name for name in SHIFT_AWARE.corruptions if name != case.surrogate]
        sets += [("calibration", name, SHIFT_AWARE.severities) for name in more]
    labels = Data({part: sources.images[part].arrays["y"] for part, _, _ in sets})
    inputs: dict[str, Task | Data] = {"labels": labels}
    for part, corruption, severities in sets:
        images: dict[str, Task | Data] = {"images": sources.images[part]}
        shift: dict[str, Any] = {}
        if corruption != CLEAN:
            seed, rows = [case.seed, int(part == "test")], sources.rows[part]
            shift = {"corruption": corruption, "severities": severities, "seed": seed}
            if published and (found := _describe_published(published, corruption, rows)):
                shift["published"], images["rows"] = found, Data({"rows": rows})
        is_read = sources.with_features and (part != "calibration" or corruption == CLEAN)
        for index, network in enumerate(sources.networks[method]):
            inputs[f"{part}/{corruption}/{index}"] = Task(
                f"predict {case.name} {method} {index + 1}: {part}, {corruption}",
                predict_images,
                sources.model_options | shift | {"features": is_read},
                images | {"model": network},
            )
        if is_stress:
            label = f"describe {case.name}: {part}, {corruption}"
            task = Task(label, describe_images, shift, images, ["_base/pixels.py"])
            inputs[f"{part}/{corruption}/{PIXELS}"] = task
    return inputs
