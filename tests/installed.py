"""What scripts/test_install.sh runs where only the wheel and one extra are installed."""

import contextlib
import sys
import tempfile

import numpy as np

import est_cert
from est_cert.cli import main
from est_cert.data import load_splits
from est_cert.model import UserJob
from est_cert.networks import mlp
from est_cert.training import Recipe, train


def calibrated():
    data = load_splits("digits")
    network = train(mlp((8, 8, 1), 10, seed=0), *data.train, recipe=Recipe(epochs=5), seed=0)
    return est_cert.CalibratedModel(network).fit(*data.calibration), data.test


def check_export(name, format):
    model, test = calibrated()
    model.export(name, format)
    found = UserJob.open(name, tuple(test), pixel_scale="0-255").scorer.scores(test.x)
    np.testing.assert_allclose(found, model.predict(test.x), atol=1e-4)
    return model, test


def without_extras():
    from est_cert.methods import SWAGPosterior

    posterior = SWAGPosterior(np.arange(3.0), np.ones(3), [np.ones(3)] * 2, 2)
    np.testing.assert_allclose(posterior.distribution().mean(), np.arange(3))
    model, test = check_export("m.tflite", "litert")
    model.model.save("m.keras")
    np.savez("data.npz", x=test.x, y=test.y)
    # Its report needs the templates, which are no Python files.
    assert not main(["audit", "m.keras", "--data", "data.npz", "--clean-only", "--out", "audit"])


def with_dask():
    from distributed import LocalCluster

    from est_cert.studies import certainty_study

    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        options = {"methods": ["temperature"], "epochs": 1, "progress": False}
        study = certainty_study("study", scheduler=cluster.scheduler_address, **options)
    assert study.results["figures"] and not study.results["failures"]


def with_hub():
    from est_cert._keras.backbones import open_backbone

    backbone = open_backbone("hf://timm/resnet18.a1_in1k", (32, 32, 3))
    assert backbone(np.zeros((1, 32, 32, 3))).shape == (1, 512)


CHECKS = {
    "": without_extras,
    "onnx": lambda: check_export("m.onnx", "onnx"),
    "dask": with_dask,
    "hub": with_hub,
}

if __name__ == "__main__":
    assert est_cert.__file__.startswith(sys.prefix), "this is not the wheel's est_cert"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        CHECKS[sys.argv[1]]()
