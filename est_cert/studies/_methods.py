"""Training a named or a pretrained network with a named uncertainty method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import keras

from est_cert._base.arguments import check_choice, check_count, refuse_unused
from est_cert._base.choices import FINE_TUNINGS, METHODS
from est_cert._base.files import PathLike
from est_cert._keras.chunks import is_data_set
from est_cert._keras.device import device_name
from est_cert.data import Labelled
from est_cert.methods import LastLayerLaplace, MCDropout, Predictor, VariationalModel
from est_cert.networks import FACTORIES
from est_cert.studies._fine_tuning import pretrained_classifier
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
    fine_tune: str | None = None  # None for a network of our own
    pixel_scale: str | None = None
    class_weight: Any = None
    mixed_precision: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.fine_tune is None:
            check_choice("network", self.network, FACTORIES)
        else:
            check_choice("fine_tune", self.fine_tune, FINE_TUNINGS)
            if self.method == "svi":
                raise ValueError("Only a pretrained network's head can be variational: use ll_svi.")
        if Path(self.network).is_file() and self.fine_tune:
            refuse_unused("to a saved model", mixed_precision=self.mixed_precision)
        else:
            refuse_unused("unless the network is a saved model", pixel_scale=self.pixel_scale)
        check_choice("method", self.method, METHODS)
        check_count("The number of members", self.n_members)
        check_count("The number of samples", self.n_samples)
        if self.method in _DEFAULT_DROPOUT and self.dropout_rate == 0:
            raise ValueError(f"The method {self.method} needs a dropout rate above 0.")


def train_method(
    settings: MethodSettings,
    data: Labelled,
    validation: Labelled | None,
    num_classes: int,
    *,
    as_in_papers: bool = False,
    checkpoint_dir: PathLike | None = None,
    progress: bool = False,
) -> keras.Model | Predictor:
    """``validation`` serves early stopping, and finds networks that failed to learn.

    Such ensemble members are always retrained. With ``as_in_papers``, so is any network but
    SWAG's, and that keeps every snapshot.
    """
    method, recipe, seed = settings.method, settings.recipe, settings.seed
    options: dict[str, Any] = {
        "recipe": recipe,
        "class_weight": settings.class_weight,
        "checkpoint_dir": checkpoint_dir,
        "seed": seed,
        "progress": progress,
    }
    if validation is not None and (recipe.patience or method == "ensemble" or as_in_papers):
        options["validation_data"] = as_arguments(validation)
    images = as_arguments(data)
    with _precision(settings.mixed_precision):
        factory = _factory(settings, data, num_classes)
        if method == "ensemble" and settings.fine_tune:
            options |= {"n_members": settings.n_members, "fresh": "head"}
            return train_ensemble(factory(seed=seed), *images, **options)
        if method == "ensemble":
            return train_ensemble(factory, *images, n_members=settings.n_members, **options)
        if method == "swag":
            if not recipe.patience:
                options.pop("validation_data", None)
            return train_swag(
                factory(seed=seed),
                *images,
                start_epoch=settings.swag_start,
                swag_rate=settings.swag_rate,
                keep_descent=as_in_papers,
                n_samples=settings.n_samples,
                **options,
            )
        if as_in_papers:
            model = train_ensemble(factory, *images, n_members=1, **options).models[0]
        else:
            model = train(factory(seed=seed), *images, **options)
    if method == "baseline":
        return model
    sampling: dict[str, Any] = {"n_samples": settings.n_samples, "seed": seed}
    if method == "laplace":
        return LastLayerLaplace(model, *images, **sampling)
    if method in _DEFAULT_DROPOUT:
        is_only_last = bool(settings.fine_tune) and method == "ll_dropout"
        return MCDropout(model, last_layer_only=is_only_last, **sampling)
    return VariationalModel(model, **sampling)


def as_arguments(part: Labelled) -> tuple[Any, Any]:
    """A stream yields its labels itself."""
    return part.x, None if is_data_set(part.x) else part.y


def _factory(
    settings: MethodSettings, data: Labelled, num_classes: int
) -> Callable[..., keras.Model]:
    method, rate = settings.method, settings.dropout_rate
    rate = _DEFAULT_DROPOUT.get(method, 0) if rate is None else rate
    if settings.fine_tune:
        return partial(
            pretrained_classifier,
            settings.network,
            data.x.shape[1:],
            num_classes,
            whole=settings.fine_tune == "all",
            pixel_scale=settings.pixel_scale,
            dropout_rate=rate,
            variational_rows=len(data.y) if method == "ll_svi" else None,
        )
    return partial(
        FACTORIES[settings.network],
        data.x.shape[1:],
        num_classes,
        dropout_rate=rate,
        dropout_layers="last" if method.startswith("ll_") else "all",
        variational={"svi": "all", "ll_svi": "last"}.get(method),
        train_size=len(data.y),
    )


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
