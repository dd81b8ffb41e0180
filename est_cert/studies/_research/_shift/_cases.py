"""The experiments of the shift study, at each preset's size."""

from dataclasses import dataclass, field, replace
from functools import partial

from est_cert._base.arguments import check_choice
from est_cert._base.choices import SHIFT_METHODS
from est_cert.corruptions import NAMES
from est_cert.studies._train._methods import MethodSettings
from est_cert.training import Recipe

PAPER_CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "gaussian_blur", "glass_blur", "zoom_blur"),
    *("brightness", "fog", "frost", "spatter", "saturate"),
    *("elastic_transform", "pixelate"),
)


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
