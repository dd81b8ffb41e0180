"""The papers' networks, and a small one. Each takes pixels from 0 to 255 and ends in a softmax."""

from est_cert._keras._graph.fast_cpu import fast_on_cpu
from est_cert.networks._factories import (
    FACTORIES,
    lenet5,
    mlp,
    resnet20,
    resnet50,
    small_cnn,
    vgg16,
)
from est_cert.networks._variational import FlipoutConv2D, FlipoutDense

__all__ = [
    "FACTORIES",
    "FlipoutConv2D",
    "FlipoutDense",
    "fast_on_cpu",
    "lenet5",
    "mlp",
    "resnet20",
    "resnet50",
    "small_cnn",
    "vgg16",
]
