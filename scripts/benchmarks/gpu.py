"""The groups "epochs" and "passes" at sizes that keep a GPU busy. It has not been run on one."""

import sys
import warnings

from est_cert._base.process import configure_process
from scripts.benchmarks.epochs import compare_epochs, compare_members
from scripts.benchmarks.passes import compare_jobs, compare_swag

if __name__ == "__main__":
    configure_process()
    import keras

    from est_cert._keras.device import device_name

    if device_name() == "cpu":
        sys.exit("Keras sees no GPU. In Colab, choose one under Runtime, Change runtime type.")
    print(f"{keras.backend.backend()} on {keras.distribution.list_devices()}", file=sys.stderr)
    warnings.simplefilter("ignore")  # the networks are untrained, and the calibrators say so
    compare_epochs({"lenet5": 256, "resnet20": 128, "resnet50": 32})
    compare_members()
    compare_swag("resnet20", 10_000)
    compare_jobs("resnet20", 32, 4000)
    compare_jobs("resnet50", 224, 128)
