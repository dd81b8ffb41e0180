"""What all predictors promise, on a model with batch norm, dropout and augmentation."""

import random
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import keras
import numpy as np
import pytest

import est_cert
from est_cert import metrics
from est_cert.methods import (
    SWAG,
    DeepEnsemble,
    LastLayerLaplace,
    MCDropout,
    Predictor,
    SWAGModel,
    VariationalModel,
)
from est_cert.model._user._job import load_user_model
from tests.support import digits, small_cnn, state_of, trained_cnn

pytestmark = pytest.mark.portable

S = 3
X, Y = (part[:70] for part in digits().test)


@cache
def swag_parts():
    model, swag = small_cnn(), SWAG(start_epoch=1, rank=3)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*digits().train, epochs=5, callbacks=[swag], verbose=0, shuffle=False)
    return model, swag.posterior


def runtime_model():
    images = keras.Input((8, 8, 1))
    with tempfile.TemporaryDirectory() as folder:
        keras.Model(images, trained_cnn()(images, training=False)).export(folder, verbose=False)
        return load_user_model(folder)


MAKERS = {
    "runtime": lambda seed: runtime_model(),
    "laplace": lambda seed: LastLayerLaplace(trained_cnn(), X, Y, n_samples=S, seed=seed),
    "ensemble": lambda seed: DeepEnsemble([trained_cnn(), swag_parts()[0]]),
    "dropout": lambda seed: MCDropout(trained_cnn(), n_samples=S, seed=seed),
    "ll_dropout": lambda seed: MCDropout(
        trained_cnn(), n_samples=S, last_layer_only=True, seed=seed
    ),
    "swag": lambda seed: SWAGModel(
        *swag_parts(), n_samples=S, batch_norm_data=digits().train.x[:200], seed=seed
    ),
    "svi": lambda seed: VariationalModel(trained_cnn(variational=True), n_samples=S, seed=seed),
}


@pytest.fixture(scope="module", params=MAKERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def predictor(name):
    return MAKERS[name](1)


def test_every_kind_that_can_be_saved_is_checked_here():
    def kinds(base):
        return {kind for one in base.__subclasses__() for kind in (one, *kinds(one))}

    ours = (kind for kind in kinds(Predictor) if kind.__module__.startswith("est_cert."))
    assert sum("key" in vars(kind) for kind in ours) == len(MAKERS.keys() - {"ll_dropout"})


def test_it_declares_its_networks_and_gives_their_graph_or_refuses(name, predictor):
    assert len(predictor.networks) == {"runtime": 0, "ensemble": 2}.get(name, 1)
    np.testing.assert_allclose(predictor.scores(X), predictor.predict(X), atol=1e-6)
    if name == "ensemble":
        graph = predictor.to_graph(lambda network, _: network(X, training=False))
        np.testing.assert_allclose(graph, predictor.predict(X), atol=1e-5)
    else:
        with pytest.raises(ValueError, match=f"{type(predictor).__name__} can't be exported"):
            predictor.to_graph(lambda network, _: network(X))


def test_predict_is_the_mean_of_samples_that_differ(predictor):
    samples, mean = predictor.predict_samples(X), predictor.predict(X)
    assert samples.shape == (predictor.n_samples, 70, 10)
    np.testing.assert_allclose(samples.sum(axis=2), 1, atol=1e-5)
    np.testing.assert_allclose(mean, samples.mean(axis=0), atol=1e-6)
    assert all(np.abs(change).max() > 1e-3 for change in np.diff(samples, axis=0))
    assert np.mean(mean.argmax(axis=1) == Y) > 0.6


def test_entropy_and_mutual_information_match_the_samples(predictor):
    samples = predictor.predict_samples(X)
    expected = metrics.predictive_entropy(samples.mean(axis=0))
    np.testing.assert_allclose(predictor.predict_entropy(X), expected, atol=1e-5)
    expected = metrics.mutual_information(samples)
    np.testing.assert_allclose(predictor.predict_mutual_information(X), expected, atol=1e-5)


def test_an_image_gets_the_same_result_in_any_batch(predictor):
    np.testing.assert_allclose(predictor.predict(X[64:]), predictor.predict(X)[64:], atol=1e-5)
    np.testing.assert_allclose(predictor.predict(X[::-1]), predictor.predict(X)[::-1], atol=1e-5)


def test_a_seed_repeats_and_nothing_else_is_touched(name, predictor):
    models = predictor.networks
    before = [state_of(model) for model in models], random.getstate()
    np.testing.assert_array_equal(MAKERS[name](1).predict(X[:6]), predictor.predict(X[:6]))
    assert ([state_of(model) for model in models], random.getstate()) == before
    if name not in ("ensemble", "runtime"):
        assert not np.allclose(MAKERS[name](2).predict(X[:6]), predictor.predict(X[:6]))


def test_it_saves_and_loads(predictor, tmp_path):
    predictor.save(tmp_path / "saved.estcert")
    loaded = est_cert.load(tmp_path / "saved.estcert")
    assert type(loaded) is type(predictor)
    np.testing.assert_allclose(loaded.predict(X[:6]), predictor.predict(X[:6]), atol=1e-6)


def test_it_can_be_calibrated(predictor):
    calibrated = est_cert.CalibratedModel(predictor).fit(X, Y)
    assert (calibrated.predict(X).argmax(axis=1) == predictor.predict(X).argmax(axis=1)).all()
    assert calibrated.evaluate(X, Y)["nll"] < metrics.summarize(Y, predictor.predict(X))["nll"]


def test_a_wrong_shape_is_named(predictor):
    with pytest.raises(ValueError, match=r"shape \(8, 8, 1\).*\(9, 9, 1\)"):
        predictor.predict(np.zeros((2, 9, 9, 1)))


def test_memory_does_not_grow_with_the_sample_count():
    def peak(n_samples):
        predictor = MCDropout(trained_cnn(), n_samples=n_samples, batch_size=1000)
        predictor.predict(digits().train.x)
        tracemalloc.start()
        predictor.predict(digits().train.x)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(60) < 1.5 * peak(4)


def test_threads_get_what_one_thread_gets(predictor):
    parts = [X, X[::-1]]
    alone = [predictor.predict(part) for part in parts]
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(
            list(pool.map(predictor.predict, parts * 5)), alone * 5, atol=1e-6
        )
