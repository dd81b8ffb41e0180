"""The groups "epochs" and "passes" at sizes that keep a GPU busy. It has not been run on one."""

import sys

import keras

from est_cert._keras.device import device_name
from scripts.benchmarks.epochs import compare_epochs, compare_members
from scripts.benchmarks.passes import compare_shift_aware_fit, compare_swag

if __name__ == "__main__":
    if device_name() == "cpu":
        sys.exit("Keras sees no GPU. In Colab, choose one under Runtime, Change runtime type.")
    print(f"{keras.backend.backend()} on {keras.distribution.list_devices()}", file=sys.stderr)
    compare_epochs({"lenet5": 256, "resnet20": 128, "resnet50": 32})
    compare_members()
    compare_swag("resnet20", 10_000)
    compare_shift_aware_fit("resnet20", 32, 4000)
    compare_shift_aware_fit("resnet50", 224, 128)
