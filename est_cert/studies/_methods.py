"""Training a named network with a named uncertainty method."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import keras

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.choices import METHODS
from est_cert._base.files import PathLike
from est_cert._keras.device import device_name
from est_cert.data import Labelled
from est_cert.methods import MCDropout, Predictor, VariationalModel
from est_cert.networks import FACTORIES
from est_cert.training import Recipe, train, train_ensemble, train_swag

_DEFAULT_DROPOUT = {"dropout": 0.1, "ll_dropout": 0.3}


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    network: str
    method: str = "baseline"
    recipe: Recipe = field(default_factory=Recipe)
    n_members: int = 10
    n_samples: int = 30
    dropout_rate: float | None = None
    swag_start: int | None = None
    swag_rate: float | None = None
    mixed_precision: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("network", self.network, FACTORIES)
        check_choice("method", self.method, METHODS)
        check_count("The number of members", self.n_members)
        check_count("The number of samples", self.n_samples)
        if self.method in _DEFAULT_DROPOUT and self.dropout_rate == 0:
            raise ValueError(f"The method {self.method} needs a dropout rate above 0.")


def train_method(
    settings: MethodSettings,
    data: Labelled,
    validation: Labelled,
    num_classes: int,
    *,
    retrain_weak: bool = False,
    checkpoint_dir: PathLike | None = None,
    progress: bool = False,
) -> keras.Model | Predictor:
    """``validation`` only serves to find networks that failed to learn.

    Such ensemble members are always retrained; with ``retrain_weak``, so is any but SWAG's.
    """
    method, recipe, seed = settings.method, settings.recipe, settings.seed
    rate = (
        _DEFAULT_DROPOUT.get(method, 0) if settings.dropout_rate is None else settings.dropout_rate
    )
    factory = partial(
        FACTORIES[settings.network],
        data.x.shape[1:],
        num_classes,
        dropout_rate=rate,
        dropout_layers="last" if method.startswith("ll_") else "all",
        variational={"svi": "all", "ll_svi": "last"}.get(method),
        train_size=len(data.y),
    )
    train_members = partial(
        train_ensemble,
        factory,
        *data,
        recipe=recipe,
        validation_data=validation,
        checkpoint_dir=checkpoint_dir,
        seed=seed,
        progress=progress,
    )
    with _precision(settings.mixed_precision):
        if method == "ensemble":
            return train_members(n_members=settings.n_members)
        if method == "swag":
            return train_swag(
                factory(seed=seed),
                *data,
                recipe=recipe,
                start_epoch=settings.swag_start,
                swag_rate=settings.swag_rate,
                n_samples=settings.n_samples,
                seed=seed,
                progress=progress,
            )
        if retrain_weak:
            model = train_members(n_members=1).models[0]
        else:
            model = factory(seed=seed)
            train(model, *data, recipe=recipe, seed=seed, progress=progress)
    if method == "baseline":
        return model
    sampler = MCDropout if method in _DEFAULT_DROPOUT else VariationalModel
    return sampler(model, n_samples=settings.n_samples, seed=seed)


@contextmanager
def _precision(mixed: bool) -> Iterator[None]:
    """Layers take Keras's global policy when they are made, so set it for that long only."""
    before = keras.config.dtype_policy()
    if mixed:
        keras.config.set_dtype_policy(
            "mixed_float16" if device_name() == "gpu" else "mixed_bfloat16"
        )
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
