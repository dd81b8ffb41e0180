import keras
import numpy as np
import pytest
from keras import layers

from est_cert._keras.seeding import seeded
from est_cert.training import Recipe, _ensemble, train, train_ensemble
from tests.support import digits, state_of

X, Y = digits().train
SHORT = Recipe(epochs=2, learning_rate=0.1)


def linear(initializer="glorot_uniform"):
    head = layers.Dense(10, "softmax", kernel_initializer=initializer)
    return keras.Sequential(
        [keras.Input((8, 8, 1)), layers.Rescaling(1 / 255), layers.Flatten(), head]
    )


def test_the_default_recipe_is_the_reports():
    recipe = Recipe()
    assert (recipe.epochs, recipe.batch_size, recipe.momentum) == (10, 64, 0.9)
    assert float(recipe.make_schedule(15)(5000)) == pytest.approx(0.01 / 1.5)


def test_a_seed_repeats_training_with_augmentation():
    def trained(seed):
        with seeded(0):
            model = linear()
        return state_of(train(model, X, Y, recipe=Recipe(epochs=1, flip=True, shift=1), seed=seed))

    assert trained(1) == trained(1) != trained(2)


@pytest.mark.portable
def test_an_adversarial_step_matches_its_formula():
    with seeded(0):
        model = linear()
    (kernel, bias), x, targets = (
        model.get_weights(),
        X[:32].reshape(32, -1) / 255,
        np.eye(10)[Y[:32]],
    )

    def errors(pixels):
        odds = np.exp(pixels @ kernel + bias)
        return odds / odds.sum(axis=1, keepdims=True) - targets

    attack = x + 20 / 255 * np.sign(errors(x) @ kernel.T)
    gradient = (x.T @ errors(x) + attack.T @ errors(attack)) / 2 / 32
    recipe = Recipe(epochs=1, learning_rate=1, momentum=0, adversarial_epsilon=20)
    train(model, X[:32], Y[:32], recipe=recipe)
    np.testing.assert_allclose(model.get_weights()[0], kernel - gradient, atol=1e-5)


def test_members_differ_and_keep_a_frozen_backbone():
    backbone = layers.Dense(64, trainable=False)
    template = keras.Sequential([*linear().layers[:2], backbone, layers.Dense(10, "softmax")])
    template.build((None, 8, 8, 1))
    first, second = train_ensemble(template, X, Y, n_members=2, recipe=SHORT, seed=0).models
    assert state_of(first.layers[2]) == state_of(second.layers[2]) == state_of(backbone)
    assert state_of(first.layers[3]) != state_of(second.layers[3])


def test_a_seeded_initialiser_is_detected():
    with pytest.raises(ValueError, match="identical weights"):
        train_ensemble(lambda: linear(keras.initializers.HeNormal(1)), X, Y, recipe=SHORT)


def test_a_weak_member_is_retrained_a_bounded_number_of_times():
    def dead():
        model = linear()
        model.layers[0].scale = 0.0
        return model

    attempts = iter([dead, linear])
    ensemble = train_ensemble(lambda: next(attempts)(), X, Y, n_members=1, recipe=SHORT)
    assert np.mean(ensemble.predict(X).argmax(axis=1) == Y) > 0.8
    with pytest.raises(ValueError, match="0.200 in 2 attempts"):
        train_ensemble(dead, X, Y, recipe=SHORT, max_attempts=2)


def test_finished_members_survive_an_interruption(tmp_path, monkeypatch):
    fit, fitted = _ensemble.fit, []

    def interrupted_once(model, *arguments):
        fitted.append(model)
        if len(fitted) == 2:
            raise KeyboardInterrupt
        fit(model, *arguments)

    monkeypatch.setattr(_ensemble, "fit", interrupted_once)
    options = {"n_members": 2, "recipe": SHORT, "checkpoint_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        train_ensemble(linear, X, Y, **options)
    resumed = train_ensemble(linear, X, Y, **options)
    assert len(fitted) == 3
    assert state_of(resumed.models[0]) == state_of(fitted[0])
