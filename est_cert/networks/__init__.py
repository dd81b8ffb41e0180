"""The papers' networks, and a small one. Each takes pixels from 0 to 255 and ends in a softmax.

Every factory has the same arguments:

input_shape : (height, width, channels) or (height, width)
num_classes : int
dropout_rate : float
    Dropout before every convolution and dense layer, except on the raw input.
dropout_layers : "all" or "last"
    "last" puts dropout before the final dense layer only.
variational : None, "all" or "last"
    Which layers get a Gaussian posterior over their kernel.
train_size : int
    The number of training images, which scales the KL term. Needed with ``variational``.
seed : int or None
    Repeats the initial weights and the training noise. Global random state is left alone.
"""

from est_cert._keras.fast_cpu import fast_on_cpu
from est_cert.networks._plain import lenet5, mlp, small_cnn, vgg16
from est_cert.networks._registry import FACTORIES
from est_cert.networks._resnets import resnet20, resnet50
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
