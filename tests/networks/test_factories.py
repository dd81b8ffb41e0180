import random
from threading import Thread

import keras
import numpy as np
import pytest

from est_cert._base import choices
from est_cert._keras.seeding import seeded
from est_cert.networks import FACTORIES, lenet5, resnet20
from tests.support import state_of


def test_the_command_line_offers_what_exists():
    assert tuple(FACTORIES) == choices.NETWORKS


@pytest.mark.parametrize(
    ("name", "shape", "n_convolutions"),
    [
        ("lenet5", (28, 28), 2),
        ("vgg16", (28, 28, 1), 13),
        ("resnet50", (28, 28, 1), 53),
        ("resnet20", (20, 37, 3), 21),
        ("small_cnn", (9, 8, 3), 4),
        ("mlp", (8, 8, 1), 0),
    ],
)
def test_each_is_a_stock_softmax_classifier(name, shape, n_convolutions):
    model = FACTORIES[name](shape, 7, dropout_rate=0.1, seed=0)
    proba = model(np.random.default_rng(0).uniform(0, 255, (2, *shape))).numpy()
    np.testing.assert_allclose(proba.sum(axis=1), [1, 1], rtol=1e-5)
    assert proba.shape == (2, 7)
    assert sum(type(layer) is keras.layers.Conv2D for layer in model.layers) == n_convolutions
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)


def test_resnet20_has_its_published_size():
    assert resnet20((32, 32, 3), 10).count_params() == 274_442  # as in Keras's CIFAR-10 example


def test_a_seed_repeats_the_weights():
    first, again, other = (state_of(lenet5((28, 28), 10, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_other_threads_draws_do_not_disturb_a_seed():
    def weights(meanwhile):
        with seeded(3):
            assert random.randint.__self__ is random.random.__self__  # nothing is patched
            (thread := Thread(target=meanwhile)).start()
            thread.join()
            return state_of(lenet5((8, 8), 3, dropout_rate=0.1, variational="last", train_size=9))

    before = random.getstate()
    assert weights(lambda: (random.random(), random.randint(1, 9))) == weights(lambda: None)
    assert random.getstate() == before
