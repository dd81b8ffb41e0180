"""Training a named or a pretrained network with a named uncertainty method."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import keras
from keras import layers

from est_cert._base.arguments import check_choice, check_count, option, refuse_unused
from est_cert._base.choices import FINE_TUNINGS, METHODS
from est_cert._base.files import PathLike
from est_cert._keras._graph.layers import all_layers, has_graph, with_xla_of
from est_cert._keras._running.chunks import is_data_set
from est_cert._keras._running.pixel_scales import preprocessing_for
from est_cert._keras.backbones import open_backbone
from est_cert._keras.device import device_name
from est_cert._keras.seeding import seeded
from est_cert.data import Labelled
from est_cert.methods import LastLayerLaplace, MCDropout, Predictor, VariationalModel
from est_cert.networks import FACTORIES, FlipoutDense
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
    checkpoints: PathLike | None = None,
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
        "checkpoint_dir": checkpoints,
        "seed": seed,
        "progress": progress,
    }
    is_screened = method == "ensemble" or (as_in_papers and method != "swag")
    if validation is not None and (recipe.patience or is_screened):
        options["validation_data"] = as_arguments(validation)
    images = as_arguments(data)
    with _precision(settings.mixed_precision):
        factory = partial(new_network, settings, data.x.shape[1:], num_classes, len(data.y))
        if method == "ensemble":
            source, fresh = (factory(seed), "head") if settings.fine_tune else (factory, None)
            options |= {"n_members": settings.n_members, "fresh": fresh}
            return train_ensemble(source, *images, **options)
        if method == "swag":
            options |= {"start_epoch": settings.swag_start, "swag_rate": settings.swag_rate}
            options |= {"keep_descent": as_in_papers, "n_samples": settings.n_samples}
            return train_swag(factory(seed), *images, **options)
        if is_screened:
            model = train_ensemble(factory, *images, n_members=1, **options).models[0]
        else:
            model = train(factory(seed), *images, **options)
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


def new_network(
    settings: MethodSettings, shape: Any, n_classes: int, n_rows: int, seed: int | None = None
) -> keras.Model:
    """One of our own networks, or a new head on a pretrained backbone."""
    method, rate = settings.method, settings.dropout_rate
    rate = _DEFAULT_DROPOUT.get(method, 0) if rate is None else rate
    if not settings.fine_tune:
        return FACTORIES[settings.network](
            shape,
            n_classes,
            dropout_rate=rate,
            dropout_layers="last" if method.startswith("ll_") else "all",
            variational={"svi": "all", "ll_svi": "last"}.get(method),
            train_size=n_rows,
            seed=seed,
        )
    backbone = open_backbone(settings.network, shape)
    with seeded(seed):
        backbone = _tunable(backbone, settings.network, whole=settings.fine_tune == "all")
        pixels = keras.Input(shape, name="pixels")
        scaling = preprocessing_for(None, settings.pixel_scale or "0-255", shape)
        x = backbone(pixels if scaling is None else scaling(pixels))
        if rate:
            x = layers.Dropout(rate)(x)
        head = partial(FlipoutDense, train_size=n_rows) if method == "ll_svi" else layers.Dense
        # float32 even under mixed precision: calibration needs exact logits.
        x = head(n_classes, activation="softmax", dtype="float32", name="probabilities")(x)
        return with_xla_of(backbone, keras.Model(pixels, x, name="fine_tuned"))


@contextmanager
def _precision(mixed: bool) -> Iterator[None]:
    """Layers take Keras's global policy when they are made, so set it for that long only."""
    before = keras.config.dtype_policy()
    half = "mixed_float16" if device_name() == "gpu" else "mixed_bfloat16"
    keras.config.set_dtype_policy(half if mixed else before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _tunable(backbone: keras.Model, source: str, whole: bool) -> keras.Model:
    parts = all_layers(backbone)
    for layer in parts:  # each is told, since Keras skips those inside a model that has the flag
        layer.trainable = whole
    if whole:
        if any(layer.quantization_mode not in (None, "float8") for layer in parts):
            raise ValueError(
                f"{source} is quantised, so its kernels can't train. Use the model from before "
                f"quantising, or {option('fine_tune', 'head')}."
            )
        _hold_what_must_not_train(backbone)
    elif any(isinstance(part, layers.Dropout) and part.rate for part in parts):
        # A frozen backbone gains nothing from dropout, and without it the features can be kept.
        quiet = keras.models.clone_model(backbone, clone_function=_quiet, recursive=True)
        return with_xla_of(backbone, quiet)
    return backbone


def _hold_what_must_not_train(model: keras.Model) -> None:
    """Small batches would spoil batch norm, and KerasHub can't save DINOv2's trained positions.

    Only layers of the graph are held, since a file forgets the flags of those inside others.
    """
    for layer in model.layers:
        if has_graph(layer):
            _hold_what_must_not_train(layer)
        elif isinstance(layer, layers.BatchNormalization) or hasattr(layer, "position_embeddings"):
            layer.trainable = False


def _quiet(layer: Any) -> Any:
    return layers.Identity(name=layer.name) if isinstance(layer, layers.Dropout) else layer
