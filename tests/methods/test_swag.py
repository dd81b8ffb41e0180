import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from est_cert.methods import SWAG, SWAGModel, SWAGSchedule


def collect(snapshots, rank=20, start_epoch=0):
    snapshots = np.asarray(snapshots, np.float32)
    model = keras.Sequential([keras.Input((snapshots.shape[1],)), layers.Dense(1, use_bias=False)])
    swag = SWAG(start_epoch=start_epoch, rank=rank)
    swag.set_model(model)
    for epoch, weights in enumerate(snapshots):
        model.set_weights([weights[:, None]])
        swag.on_epoch_end(epoch)
    return swag


def posterior_around(model, spread=0.3):
    swag, rng, start = SWAG(start_epoch=0), np.random.default_rng(0), model.get_weights()
    swag.set_model(model)
    for epoch in range(3):
        for weight in model.trainable_weights:
            weight.assign_add(rng.normal(0, spread, weight.shape).astype("float32"))
        swag.on_epoch_end(epoch)
    model.set_weights(start)
    return swag.posterior


def test_one_weight_with_snapshots_0_and_6():
    posterior = collect([[99], [0], [6]], start_epoch=1).posterior
    assert (posterior.mean[0], posterior.variance[0]) == (3, 9)
    draws = [posterior.sample(1, diagonal=True, seed=seed)[0] for seed in range(2000)]
    assert np.std(draws) == pytest.approx(3, rel=0.05)
    assert posterior.sample(0)[0] == 3


def test_the_covariance_matches_the_dense_formula_and_tfp():
    rng = np.random.default_rng(0)
    snapshots = (rng.normal(size=(9, 4)) @ rng.normal(size=(4, 4))).astype(np.float32)
    posterior = collect(snapshots, rank=5).posterior
    running_means = snapshots.cumsum(axis=0) / np.arange(1, 10)[:, None]
    columns = (snapshots - running_means)[-5:].T
    dense = 0.5 * (np.diag(snapshots.var(axis=0)) + columns @ columns.T / 4)

    distribution = posterior.distribution()
    np.testing.assert_allclose(distribution.covariance(), dense, atol=1e-5)
    np.testing.assert_allclose(distribution.mean(), snapshots.mean(axis=0), atol=1e-6)
    draws = np.array([posterior.sample(seed=seed) for seed in range(12000)])
    np.testing.assert_allclose(np.cov(draws.T), dense, atol=0.04 * dense.max())


def test_keeping_the_latest_snapshots_equals_starting_later():
    snapshots = np.random.default_rng(0).normal(size=(9, 4))
    (swag := collect(snapshots, rank=5)).keep_latest(4)
    assert swag.n_snapshots == 4
    np.testing.assert_allclose(swag.posterior.mean, snapshots[5:].mean(axis=0), atol=1e-6)
    expected = collect(snapshots[5:]).posterior.deviations
    np.testing.assert_allclose(swag.posterior.deviations, expected, atol=1e-6)


def test_the_variance_survives_large_weights():
    snapshots = (1000 + np.random.default_rng(0).normal(0, 0.01, (30, 3))).astype(np.float32)
    expected = snapshots.astype(np.float64).var(axis=0)
    np.testing.assert_allclose(collect(snapshots).posterior.variance, expected, rtol=1e-4)


def test_a_posterior_is_not_changed_by_further_training():
    swag = collect([[0], [6]])
    earlier = swag.posterior
    swag.on_epoch_end(2)
    assert (earlier.mean[0], swag.posterior.mean[0]) == (3, 4)


def test_memory_stays_near_rank_plus_four_copies():
    n_weights, rank = 2_000_000, 5
    swag = SWAG(start_epoch=0, rank=rank)
    swag.set_model(
        keras.Sequential([keras.Input((1000,)), *(layers.Dense(1000) for _ in range(2))])
    )
    tracemalloc.start()
    for epoch in range(9):
        swag.on_epoch_end(epoch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (rank + 5.5) * 4 * n_weights  # one more while Keras hands over a layer's kernel


def test_too_few_snapshots_and_divergence_are_explained():
    with pytest.raises(ValueError, match="at least 2 snapshots, and has 1"):
        _ = collect([[0], [1]], start_epoch=1).posterior
    with pytest.raises(ValueError, match="not finite"):
        collect([[np.nan]])


def normalising_model(call=lambda norm, x: norm(x), **norm_options):
    inputs = keras.Input((3,))
    x = call(layers.BatchNormalization(**norm_options), layers.Dense(4)(inputs))
    return keras.Model(inputs, layers.Dense(2, activation="softmax")(x))


def with_sample(model, predictor, index):
    """The sample, built by hand on a clone."""
    clone, flat = keras.models.clone_model(model), predictor.posterior.sample(seed=[0, index])
    clone.set_weights(model.get_weights())
    for weight in clone.trainable_weights:
        size = int(np.prod(weight.shape))
        weight.assign(flat[:size].reshape(weight.shape))
        flat = flat[size:]
    return clone


DATA = np.random.default_rng(0).normal(3, 2, (50, 3)).astype("float32")


@pytest.mark.portable
def test_batch_norm_is_refreshed_for_each_sample():
    model = normalising_model()
    posterior = posterior_around(model)
    with pytest.raises(ValueError, match="batch_norm_data"):
        SWAGModel(model, posterior)
    in_order = DATA[np.argsort(DATA[:, 0])]  # as a set that is sorted by class
    for batch_size, tolerance in ((50, 2e-4), (17, 0.03)):
        options = {"batch_norm_data": in_order, "batch_size": batch_size}
        predictor = SWAGModel(model, posterior, n_samples=2, seed=0, **options)
        for index, sample in enumerate(predictor.predict_samples(DATA)):
            expected = with_sample(model, predictor, index)(DATA, training=True)
            np.testing.assert_allclose(sample, expected, atol=tolerance)


def test_frozen_batch_norm_keeps_its_statistics_and_needs_no_data():
    model = normalising_model(trainable=False, moving_mean_initializer="ones")
    predictor = SWAGModel(model, posterior_around(model), n_samples=1, seed=0)
    expected = with_sample(model, predictor, 0)(DATA, training=False)
    np.testing.assert_allclose(predictor.predict(DATA), expected, atol=1e-6)


def test_a_shared_batch_norm_layer_gets_the_right_statistics():
    model = normalising_model(lambda norm, x: norm(x) + norm(x))
    predictor = SWAGModel(model, posterior_around(model), n_samples=1, batch_norm_data=DATA, seed=0)
    expected = with_sample(model, predictor, 0)(DATA, training=True)
    np.testing.assert_allclose(predictor.predict(DATA), expected, atol=2e-4)


def test_swa_is_one_network_and_keeps_an_adapted_normalization():
    scaler = layers.Normalization()
    scaler.adapt(DATA)
    model = keras.Sequential([keras.Input((3,)), scaler, layers.Dense(2, activation="softmax")])
    swa = SWAGModel(model, posterior_around(model, spread=0), scale=0)
    np.testing.assert_allclose(swa.predict_samples(DATA), [model(DATA)], atol=1e-6)


def test_another_models_posterior_is_refused():
    with pytest.raises(ValueError, match="posterior is over 1"):
        SWAGModel(normalising_model(), collect([[0], [6]]).posterior)


def test_the_schedule_drives_an_optimizer_and_is_saved():
    schedule = SWAGSchedule(0.1, 0.02, start_epoch=10, steps_per_epoch=2)
    restored = keras.optimizers.deserialize(
        keras.optimizers.serialize(keras.optimizers.SGD(schedule))
    )
    rates = []
    for step in (0, 11, 14, 15, 18, 99):
        restored.iterations.assign(step)
        rates.append(float(restored.learning_rate))
    assert rates == pytest.approx([0.1, 0.1, 0.06, 0.06, 0.02, 0.02])
