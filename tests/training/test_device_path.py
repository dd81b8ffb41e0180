"""A GPU's settings, and what would starve one, as far as a CPU can show them."""

import itertools
import os
import subprocess
import sys
import threading
from dataclasses import replace
from functools import cache, partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from est_cert._keras import device
from est_cert._keras._graph import fast_cpu
from est_cert._keras._running import inference
from est_cert._keras._running.inference import Inference
from est_cert._keras.device import one_ahead
from est_cert._keras.seeding import seeded
from est_cert.methods import (
    LastLayerLaplace,
    SWAGModel,
    SWAGPosterior,
    VariationalModel,
    _swag_model,
)
from est_cert.networks import FlipoutDense
from est_cert.studies._train import _methods
from est_cert.training import Recipe, train, train_ensemble, train_swag
from est_cert.training._fitter import Fitter
from est_cert.training._trainer import _Step
from tests.support import digits, small_cnn, state_of

X, Y = (part[:200] for part in digits().train)


def linear(*first, dense=layers.Dense):
    with seeded(0):
        steps = [layers.Rescaling(1 / 255), layers.Flatten(), dense(10, activation="softmax")]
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


class Cramped(layers.Layer):
    """Fails while the compiled step runs, as a full device does."""

    def __init__(self, room):
        super().__init__()
        self.room = room  # how many images the device holds, asked at each step

    def call(self, x):
        def on_device(batch):
            if len(batch) > self.room():
                raise tf.errors.ResourceExhaustedError(None, None, "RESOURCE_EXHAUSTED")
            return batch

        if keras.backend.backend() == "tensorflow":
            return tf.ensure_shape(tf.py_function(on_device, [x], x.dtype), x.shape)
        import jax

        return jax.pure_callback(on_device, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.portable
def test_memory_that_runs_out_in_a_later_epoch_changes_no_step():
    recipe, steps = Recipe(epochs=2, batch_size=70, learning_rate=0.5, decay=0.3), itertools.count()
    cramped = linear(Cramped(lambda: 70 if next(steps) < 4 else 40))
    with pytest.warns(UserWarning, match="2 parts"):
        train(cramped, X, Y, recipe=recipe, seed=0)
    roomy = train(linear(), X, Y, recipe=recipe, seed=0)
    np.testing.assert_allclose(cramped.get_weights()[0], roomy.get_weights()[0], atol=1e-5)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("room", "rate", "cause"), [(0, 0.1, "RESOURCE_EXHAUSTED"), (99, 1e38, "diverged")]
)
def test_a_failed_epoch_leaves_the_weights_as_they_were(room, rate, cause):
    model = linear(Cramped(lambda: room), layers.BatchNormalization())
    before = state_of(model)
    with pytest.raises(Exception, match=cause):
        train(model, X, Y, recipe=Recipe(batch_size=7, learning_rate=rate))
    assert state_of(model) == before


def with_all_state():
    """A frozen layer, batch norm and a head that stays in float32."""
    with seeded(0):
        steps = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(32, trainable=False)]
        steps += [layers.Dense(16), layers.BatchNormalization(momentum=0.5)]
        head = layers.Dense(10, "softmax", dtype="float32")
        return keras.Sequential([keras.Input((8, 8, 1)), *steps, head])


RECIPE = Recipe(epochs=2, batch_size=50, learning_rate=0.1, patience=2)
WAYS = {
    "ensemble": lambda: train_ensemble(with_all_state(), X, Y, n_members=2, recipe=RECIPE, seed=0),
    "swag": lambda: train_swag(
        with_all_state(), X, Y, recipe=RECIPE, start_epoch=0, n_samples=2, seed=0
    ),
    "adversarial": lambda: LastLayerLaplace(
        train(linear(), X, Y, recipe=replace(RECIPE, adversarial_epsilon=20), seed=0), X, Y, seed=0
    ),
    "svi": lambda: VariationalModel(
        train(linear(dense=partial(FlipoutDense, train_size=200)), X, Y, recipe=RECIPE, seed=0),
        seed=0,
    ),
}


@cache
def in_float32(way):
    return WAYS[way]().predict(X)


@pytest.mark.portable
@pytest.mark.thorough
@pytest.mark.parametrize("way", WAYS)
def test_float16_under_xla_learns_what_float32_does(way, monkeypatch):
    """As on a GPU, where Keras turns XLA on and the CPU's fast path is not used."""
    expected = in_float32(way)
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: True)
    monkeypatch.setattr(fast_cpu, "device_name", lambda: "gpu")
    monkeypatch.setattr(_methods, "device_name", lambda: "gpu")
    fits = calls_of(_Step, "fit", monkeypatch)
    with _methods._precision(True):
        found = WAYS[way]().predict(X)
    assert fits[0][0].jit_compile and fits[0][0].network.layers[1].compute_dtype == "float16"
    assert np.mean(found.argmax(axis=1) == Y) > 0.4
    assert np.abs(found - expected).mean() < (0.01 if way == "svi" else 0.003)  # its noise differs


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
from est_cert.training import Recipe, train_ensemble, train_swag
from tests.support import digits

def network(*first):
    keras.utils.set_random_seed(0)
    steps = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), *first]
    return keras.Sequential([keras.Input((8, 8, 1)), *steps, keras.layers.Dense(10, "softmax")])

x, y = (part[:99] for part in digits().train)

def samples():
    options = {"n_members": 2, "recipe": Recipe(epochs=1), "min_accuracy": 0, "seed": 0}
    ensemble = train_ensemble(network(), x, y, **options)
    return ensemble.predict_samples(x[:5]), ensemble.models[1].weights[0].value

def swag(policy):
    keras.config.set_dtype_policy(policy)
    model, recipe = network(keras.layers.BatchNormalization()), Recipe(epochs=3, learning_rate=0.1)
    predictor = train_swag(model, x, y, recipe=recipe, keep_descent=True, n_samples=2, seed=0)
    keras.config.set_dtype_policy("float32")
    return predictor.predict(x)

swag_on_one = swag("float32")
on_one, _ = samples()
if keras.backend.backend() == "jax":
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    (on_two, kernel), swag_on_two = samples(), swag("mixed_float16")
    assert len(kernel.devices()) == 2
else:
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        (on_two, kernel), swag_on_two = samples(), swag("mixed_float16")
    assert len(kernel.values) == 2
np.testing.assert_allclose(on_two, on_one, atol=1e-5)
assert (gap := np.abs(swag_on_two - swag_on_one).mean()) < 0.01, gap
"""


@pytest.mark.portable
@pytest.mark.thorough
def test_two_devices_learn_what_one_does():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=os.environ | flags, check=True)
