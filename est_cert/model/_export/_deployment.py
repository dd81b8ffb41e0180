"""The calibrated model as stock Keras."""

import math
from typing import TYPE_CHECKING

import keras
from keras import KerasTensor, layers, ops

from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import PROBABILITY_FLOOR
from est_cert._base.pixels import BYTE_RANGE, statistics_with
from est_cert._keras._graph.layers import all_layers, with_xla_of
from est_cert._keras._running.inference import call_for_inference
from est_cert._keras._running.scorer import Scorer, networks_of
from est_cert._keras.seeding import seeded

if TYPE_CHECKING:
    from est_cert.model._calibrated import CalibratedModel

_SMALLEST_NORMAL = 1.2e-38  # runtimes flush smaller float32 values to 0


def deployable_model(fitted: "CalibratedModel", with_confidence: bool) -> keras.Model:
    scorer, calibrator, fitted_shape = fitted._scorer, fitted.calibrator_, fitted.image_shape_
    witnesses = scorer.witnesses if calibrator.reads_features else []
    parts = [*scorer.first_steps, *networks_of(scorer.model), *witnesses]
    for layer in (layer for part in parts for layer in all_layers(part)):
        if type(layer).__module__.startswith("est_cert."):
            raise ValueError(
                f"The model can't be exported: {type(layer).__name__} is not a stock Keras layer."
            )

    scorer.refresh()
    own_shape = scorer.image_shape if scorer.preprocess is None else None
    reads_pixels = calibrator.needs.pixel_statistics
    if own_shape and reads_pixels:  # their statistics hold only at the size of the fit
        own_shape = tuple(own or side for own, side in zip(own_shape, (*fitted_shape, 1)))
    with seeded(0):
        images = keras.Input(own_shape or fitted_shape, name="images")
        x = images if scorer.preprocess is None else _run(scorer.preprocess, images, "preprocess")
        scores, features = _scores_and_features(scorer, x, calibrator.reads_features)
        features += [_as_rows(_run(one, images, f"witness_{i}")) for i, one in enumerate(witnesses)]
        is_sigmoid = scores.shape[-1] == 1 and not scorer.multi_label
        value_range = fitted.value_range or BYTE_RANGE
        statistics = statistics_with(ops, images, value_range) if reads_pixels else None
        outputs = GraphOutputs(keras, _logits(scorer, scores), statistics, features=tuple(features))
        proba, confidence = calibrator.to_graph(outputs)
        proba = layers.Identity(name="probabilities", dtype="float32")(
            proba[:, 1:] if is_sigmoid else proba
        )
        confidence = layers.Identity(name="confidence", dtype="float32")(
            confidence if scorer.multi_label else confidence[:, 0]
        )
        wanted = [proba, confidence] if with_confidence else proba
        model = keras.Model(images, wanted, name="calibrated")
    for part in parts:
        with_xla_of(part, model)
    return model


def _logits(scorer: Scorer, scores: KerasTensor) -> KerasTensor:
    """Two for a sigmoid, and each label's log-odds for a multi-label head."""

    def log(proba: KerasTensor) -> KerasTensor:
        is_zero = ops.cast(ops.less(proba, _SMALLEST_NORMAL), "float32")
        return ops.log(ops.maximum(proba, is_zero)) + is_zero * math.log(PROBABILITY_FLOOR)

    if scorer.multi_label:
        return scores if scorer.gives_logits else log(scores) - log(1 - scores)
    if scores.shape[-1] > 1:
        return scores if scorer.gives_logits else log(scores)
    # Widened by broadcasting: LiteRT folds a column of zeros to one of no rows.
    row = GraphOutputs.constant
    return scores * row([0, 1]) if scorer.gives_logits else log(scores * row([-1, 1]) + row([1, 0]))


def _scores_and_features(
    scorer: Scorer, x: KerasTensor, reads_features: bool
) -> tuple[KerasTensor, list[KerasTensor]]:
    if not reads_features or (view := scorer.feature_view) is None:
        return _network_scores(scorer, x), []
    both = _run(view.network, x, "features")
    is_one_network = scorer.network is not None
    scores = both[:, : view.n_scores] if is_one_network else _network_scores(scorer, x)
    return scores, [both[:, view.n_scores :]]


def _network_scores(scorer: Scorer, x: KerasTensor) -> KerasTensor:
    if scorer.network is not None:
        return _as_rows(_run(scorer.network, x, "network"))
    return scorer.model.to_graph(lambda network, name: _as_rows(_run(network, x, name)))


def _run(layer: keras.Layer, x: KerasTensor, name: str) -> KerasTensor:
    """Call a layer inside a model of the given name: its own may clash with another's.

    Inference mode is fixed in the graph, or a SavedModel would keep augmentation on.
    """
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    return keras.Model(inputs, call_for_inference(layer, inputs), name=name)(x, training=False)


def _as_rows(scores: KerasTensor) -> KerasTensor:
    scores = scores if scores.dtype == "float32" else ops.cast(scores, "float32")
    return ops.expand_dims(scores, -1) if len(scores.shape) == 1 else scores
