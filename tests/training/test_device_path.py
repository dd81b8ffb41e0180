"""What would starve a GPU, and can be counted without one."""

import os
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from est_cert._keras import device, inference
from est_cert._keras.inference import Inference
from est_cert._keras.prefetch import one_ahead
from est_cert._keras.seeding import seeded
from est_cert.methods import SWAGModel, SWAGPosterior, _swag_model
from est_cert.training import Recipe, train, train_ensemble
from est_cert.training._fitter import Fitter
from est_cert.training._trainer import Trainer, _Step
from tests.support import digits, small_cnn

X, Y = (part[:200] for part in digits().train)


def linear(*first):
    with seeded(0):
        steps = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(10, "softmax")]
        return keras.Sequential([keras.Input((8, 8, 1)), *first, *steps])


def calls_of(owner, name, monkeypatch):
    function, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_members_share_one_trace_and_still_learn_what_they_would_alone(monkeypatch):
    traces = calls_of(_Step, "train_step", monkeypatch)
    syncs = calls_of(keras.callbacks.CallbackList, "on_train_batch_end", monkeypatch)
    fits, seeds = calls_of(Fitter, "fit", monkeypatch), iter([0, 1])
    recipe = Recipe(epochs=1, batch_size=5, optimizer="adam")
    ensemble = train_ensemble(lambda: small_cnn(next(seeds)), X, Y, n_members=2, recipe=recipe)
    assert (len(traces), len(syncs)) == (1, 2 * 2)  # for 40 steps of each member
    alone = train(small_cnn(1), X, Y, recipe=recipe, seed=fits[1][2])
    np.testing.assert_allclose(ensemble.predict_samples(X)[1], alone(X, training=False), atol=1e-5)


def test_a_gpu_gets_large_batches_of_few_sizes_and_is_read_once(monkeypatch):
    for module in (device, inference):
        monkeypatch.setattr(module, "device_name", lambda: "gpu")
    launches = calls_of(Inference, "_launch", monkeypatch)
    transfers = calls_of(keras.ops, "convert_to_numpy", monkeypatch)
    images, network = np.resize(X, (2100, 8, 8, 1)), Inference([model := linear()])
    np.testing.assert_allclose(network.run(images), model(images), atol=1e-6)
    assert [len(batch) for _, batch in launches] == [1024, 1024, 64]
    assert (len(network._traces), len(transfers)) == (1, 1)
    assert device.suited_batch_size(224 * 224 * 3) == 64


def out_of_memory():
    return tf.errors.ResourceExhaustedError(None, None, "OOM")


def test_prediction_halves_its_batches_when_memory_runs_out(monkeypatch):
    launch = Inference._launch

    def cramped(self, batch):
        if len(batch) > 20:
            raise out_of_memory()
        return launch(self, batch)

    monkeypatch.setattr(Inference, "_launch", cramped)
    with pytest.warns(UserWarning, match="batches of (32|16)"):
        np.testing.assert_allclose(Inference([linear()]).run(X), linear()(X), atol=1e-6)


@pytest.mark.portable
def test_training_in_half_batches_takes_the_same_steps(monkeypatch):
    recipe, fit = Recipe(epochs=2, batch_size=70, learning_rate=0.5, decay=0.3), Trainer._fit
    roomy = train(linear(), X, Y, recipe=recipe, seed=0)

    def cramped(self, *arguments):
        if self._n_parts == 1:
            raise out_of_memory()
        return fit(self, *arguments)

    monkeypatch.setattr(Trainer, "_fit", cramped)
    with pytest.warns(UserWarning, match="2 parts"):
        halved = train(linear(), X, Y, recipe=recipe, seed=0)
    np.testing.assert_allclose(halved(X), roomy(X), atol=1e-5)


@pytest.mark.portable
def test_swag_draws_again_only_the_samples_that_have_no_room(monkeypatch):
    monkeypatch.setattr(_swag_model, "_KEPT_BYTES_ON_CPU", 3 * 4 * 650)
    draws = calls_of(SWAGPosterior, "sample", monkeypatch)
    posterior = SWAGPosterior(np.zeros(650), np.ones(650), [np.ones(650)] * 2, 2)
    swag = SWAGModel(linear(), posterior, n_samples=4)
    np.testing.assert_array_equal(swag.predict_samples(X), swag.predict_samples(X))
    assert len(draws) == 4 + 1


def test_the_next_item_is_made_while_this_one_is_in_use():
    is_made = threading.Event()

    def items():
        yield 0
        is_made.set()
        raise ValueError("broken")

    ahead = one_ahead(items())
    assert next(ahead) == 0 and is_made.wait(10)
    with pytest.raises(ValueError, match="broken"):
        next(ahead)


ON_TWO_DEVICES = """
import keras, numpy as np, tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
from est_cert.training import Recipe, train_ensemble
from tests.support import digits

def samples():
    options = {"n_members": 2, "recipe": Recipe(epochs=1), "min_accuracy": 0, "seed": 0}
    x, y = (part[:99] for part in digits().train)
    template = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Rescaling(1 / 255),
                                 keras.layers.Flatten(), keras.layers.Dense(10, "softmax")])
    ensemble = train_ensemble(template, x, y, **options)
    return ensemble.predict_samples(x[:5]), ensemble.models[1].weights[0].value

on_one, _ = samples()
if keras.backend.backend() == "jax":
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    on_two, kernel = samples()
    assert len(kernel.devices()) == 2
else:
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        on_two, kernel = samples()
    assert len(kernel.values) == 2
np.testing.assert_allclose(on_two, on_one, atol=1e-5)
"""


@pytest.mark.portable
def test_two_devices_learn_what_one_does():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=os.environ | flags, check=True)
