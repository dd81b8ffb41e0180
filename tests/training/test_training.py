from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import est_cert
from est_cert._keras.seeding import seeded
from est_cert.training import Recipe, train, train_ensemble, train_swag
from est_cert.training._trainer import Trainer
from tests.support import digits, state_of

X, Y = digits().train
SHORT = Recipe(epochs=2, learning_rate=0.1)
STILL = {"recipe": Recipe(epochs=1, learning_rate=0), "min_accuracy": 0, "n_members": 2}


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


def test_a_seeded_initialiser_is_detected():
    with pytest.raises(ValueError, match="identical weights"):
        train_ensemble(lambda: linear(keras.initializers.HeNormal(1)), X[:9], Y[:9], **STILL)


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


def noisy(seed=0):
    """With every kind of state: weights, moving statistics and a random stream."""
    with seeded(seed):
        steps = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2)]
        model = keras.Sequential([*linear().layers[:2], *steps, layers.Dense(10, "softmax")])
        model.build((None, 8, 8, 1))
    return model


@pytest.mark.portable
@pytest.mark.parametrize("method", ["ensemble", "swag"])
def test_a_killed_run_resumes_from_its_last_epoch(method, tmp_path, monkeypatch):
    recipe = Recipe(epochs=2 if method == "ensemble" else 4, optimizer="adam", shift=1, patience=2)

    def run(**options):
        options |= {"recipe": recipe, "seed": 0}
        if method == "swag":
            return train_swag(noisy(), X[:200], Y[:200], n_samples=2, **options)
        seeds = iter([0, 1])
        options |= {"n_members": 2, "min_accuracy": 0}
        return train_ensemble(lambda: noisy(next(seeds)), X[:200], Y[:200], **options)

    unbroken, run_epoch, epochs = run().predict_samples(X[:9]), Trainer.run_epoch, []

    def killed_once(trainer, epoch, advance):
        epochs.append(epoch)
        if len(epochs) == 4:
            raise KeyboardInterrupt
        return run_epoch(trainer, epoch, advance)

    monkeypatch.setattr(Trainer, "run_epoch", killed_once)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint_dir=tmp_path)
    resumed = run(checkpoint_dir=tmp_path).predict_samples(X[:9])
    assert epochs == ([0, 1, 0, 1, 1] if method == "ensemble" else [0, 1, 2, 3, 3])
    np.testing.assert_allclose(resumed, unbroken, atol=1e-6)


def test_early_stopping_goes_back_to_the_best_epoch():
    wrong = (X[:50], (Y[:50] + 1) % 10)  # learning only ever makes these worse
    model = train(linear(), X, Y, recipe=Recipe(epochs=9, patience=2), validation_data=wrong)
    losses = model.history.history["val_loss"]
    assert len(losses) == 3
    assert est_cert.metrics.negative_log_likelihood(wrong[1], model(wrong[0])) == pytest.approx(
        losses[0], rel=1e-5
    )


@pytest.mark.parametrize(("class_weight", "share"), [("balanced", 1 / 2), ({1: 6}, 2 / 3)])
def test_class_weights_set_the_learnt_prior(class_weight, share):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")])
    recipe = Recipe(epochs=12, learning_rate=2, momentum=0)
    train(model, np.zeros((8, 1)), [0, 0, 0, 1] * 2, recipe=recipe, class_weight=class_weight)
    assert float(model(np.zeros((1, 1)))[0, 0]) == pytest.approx(share, abs=0.01)


def kernels_of(models, place=2):
    return {np.asarray(model.layers[place].kernel).tobytes() for model in models}


def test_only_an_untrained_template_starts_afresh_by_default():
    template = noisy()
    members = train_ensemble(template, X[:9], Y[:9], **STILL).models
    assert len(kernels_of([template, *members])) == 3
    template.layers[3].gamma.assign(np.full(8, 1.1))
    members = train_ensemble(template, X[:9], Y[:9], **STILL).models
    assert len(kernels_of([template, *members])) == 1
    assert len(kernels_of([template, *members], -1)) == 3


def test_a_template_that_may_be_pretrained_is_refused():
    template = noisy()
    template.layers[2].kernel.assign(np.eye(64, 8))
    with pytest.raises(ValueError, match="fresh='head'"):
        train_ensemble(template, X[:9], Y[:9], **STILL)


def test_the_kernel_under_lora_is_kept_as_any_frozen_weight_is():
    (template := noisy()).layers[2].enable_lora(2)
    members = train_ensemble(template, X[:9], Y[:9], fresh="trainable", **STILL).models
    assert len(kernels_of([template, *members])) == 1


def test_swag_leaves_out_the_descent_unless_it_follows_the_paper():
    def trained(**options):
        with seeded(0):
            model, recipe = linear(), Recipe(epochs=5, learning_rate=0.05)
        swag = train_swag(model, X, Y, recipe=recipe, start_epoch=0, seed=0, **options)
        nll = partial(est_cert.metrics.negative_log_likelihood, Y)
        return swag.posterior.n_snapshots, nll(swag.predict(X)) / nll(model(X))

    (n_settled, settled), (n_all, whole) = trained(), trained(keep_descent=True)
    assert n_settled < n_all == 5
    assert settled < 1.1 and whole > 1.3


@pytest.mark.portable
@pytest.mark.parametrize("source", ["array", "data set", "sigmoid"])
def test_soft_labels_give_the_gradient_of_their_cross_entropy(source):
    n_outputs, activation = (1, "sigmoid") if source == "sigmoid" else (3, "softmax")
    rng = np.random.default_rng(0)
    x, shares = rng.normal(size=(20, 4)), rng.dirichlet(np.ones(3), 20)[:, :n_outputs]
    shares[:5] = np.eye(3)[0, :n_outputs]
    model = keras.Sequential([keras.Input((4,)), layers.Dense(n_outputs, activation)])
    expected = model.get_weights()[0] - x.T @ (np.asarray(model(x)) - shares) / 20
    batches = tf.data.Dataset.from_tensor_slices((x, shares)).batch(5)
    data = {"array": (x, shares), "data set": (batches,), "sigmoid": (x, shares[:, 0])}[source]
    train(model, *data, recipe=Recipe(epochs=1, learning_rate=1, momentum=0))
    np.testing.assert_allclose(model.get_weights()[0], expected, atol=1e-5)


def test_fractions_that_are_no_shares_are_refused():
    with pytest.raises(ValueError, match="row 0 sums to 5"):
        train(linear(), X[:4], np.full((4, 10), 0.5))


class Hidden(keras.Model):
    def __init__(self, activation):
        super().__init__()
        self.inner = keras.Sequential([layers.Flatten(), layers.Dense(10, activation)])
        self(X[:1].astype("float32"))

    def call(self, x):
        return self.inner(x / 255)


def test_logits_and_probabilities_are_not_taken_for_each_other():
    within_0_and_1 = layers.Dense(1, kernel_initializer="zeros", bias_initializer="ones")
    for model in (
        keras.Sequential([keras.Input((8, 8, 1)), layers.Flatten(), within_0_and_1]),
        Hidden(None),
    ):
        with pytest.raises(ValueError, match="set from_logits=True"):
            train(model, X, Y % 2)
    with pytest.raises(ValueError, match="ends in a softmax"):
        train_swag(linear(), X, Y, from_logits=True)
    for model, from_logits in ((Hidden(None), True), (Hidden("softmax"), False)):
        train(model, X, Y, recipe=SHORT, from_logits=from_logits)
        assert np.mean(np.argmax(model(X.astype("float32")), axis=1) == Y) > 0.8
