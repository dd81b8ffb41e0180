import shlex

import keras
import numpy as np
import pytest

import est_cert
from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.cli._parser import build_parser
from est_cert.studies._audit._measure import Audit, _rows_to_certify, leaders
from est_cert.studies._audit._verdict import flags_of, next_commands, reach_verdict
from est_cert.studies._study import Recalibrations
from tests.support import overconfident


def scored_of(logits, y):
    return Scored(Outputs.read(logits, True), y)


def verdict_for(temperature, n_rows):
    held_out, test = (
        scored_of(*overconfident(n_rows, temperature=temperature, seed=seed)) for seed in (0, 1)
    )
    return reach_verdict(Audit(Recalibrations(held_out), test, [0.1]))


@pytest.mark.parametrize(
    ("temperature", "n_rows", "words", "recommended"),
    [
        (3, 3000, "It is overconfident", "temperature"),
        (0.4, 3000, "It is underconfident", "temperature"),
        (1, 3000, "can be trusted", "none"),
        (1, 50, "too few to rule out", "none"),
    ],
)
def test_the_verdict_on_models_whose_truth_is_known(temperature, n_rows, words, recommended):
    verdict = verdict_for(temperature, n_rows)
    assert words in verdict.sentences[0]
    assert verdict.recommended == recommended


def test_no_winner_is_named_within_noise():
    assert "there is no winner" in " ".join(verdict_for(1, 300).comparisons)


def test_per_class_figures_match_a_count():
    logits, y = overconfident(300)
    scored = scored_of(logits, y)
    row = Audit(Recalibrations(scored), scored, []).per_class("none")[2]
    hits = np.sum((logits.argmax(axis=1) == 2) & (y == 2))
    assert row["recall"] == hits / np.sum(y == 2)
    assert row["precision"] == hits / np.sum(logits.argmax(axis=1) == 2)


def test_a_flat_confidence_is_calibrated_and_called_useless():
    y = np.random.default_rng(0).integers(3, size=6000)
    scored = scored_of(np.tile([1e-3, 0, 0], (len(y), 1)), y)
    audit = Audit(Recalibrations(scored), scored, [])
    verdict = reach_verdict(audit)
    assert "of no use" in verdict.sentences[0] and "AUROC 0.50" in verdict.sentences[0]
    assert "tells right answers from wrong" in verdict_for(1, 3000).sentences[0]


def test_the_images_needed_for_a_threshold_follow_the_binomial_bound():
    right = np.ones(10, bool)
    # With no error, n rows certify 5% once 0.95^n is below 0.05 / 20, which is at n = 117.
    assert _rows_to_certify(right, np.full(10, 0.9), 0.05) == 120
    assert _rows_to_certify(np.arange(10) > 0, np.full(10, 0.9), 0.05) is None


def test_the_next_command_repeats_how_the_audit_read_its_inputs():
    reading = {"pixel_scale": "0-1", "from_logits": True, "class_names": ["a b", "c"]}
    flags = flags_of(reading | {"image_size": (9, 7), "labels": None, "resize": "bilinear"})
    calibrate, predict = next_commands("multi_image", "my net.h5", "photos", flags)
    parsed = vars(build_parser().parse_args(shlex.split(calibrate)[1:]))
    wanted = {"model": "my net.h5", "calibration": "surrogate", "image_size": [9, 7]}
    assert parsed.items() >= (reading | wanted | {"class_names": "a b,c"}).items()
    assert parsed["out"] in shlex.split(predict) and "--adapt" in predict


def test_among_many_equal_methods_luck_seldom_leaves_the_simplest_out():
    rng = np.random.default_rng(0)
    trials = (dict(enumerate(rng.random((11, 200)))) for _ in range(400))
    assert np.mean([0 not in leaders(losses) for losses in trials]) < 0.05


def colours(n_images, tint=(0, 0, 0), seed=0):
    """A class is a channel that is brighter. The second half of an image shows only its source."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n_images)
    left = 2.5 * np.eye(3)[y] + rng.normal(size=(n_images, 3)) + tint
    right = rng.normal(size=(n_images, 3)) + 3 * np.any(tint)
    return np.rint(90 + 10 * np.stack([left, right], 1)[:, None]).astype("uint8"), y


def bayes_classifier(sharpness=1.0):
    head = keras.layers.Dense(3, activation="softmax")
    network = keras.Sequential([keras.Input((1, 2, 3)), keras.layers.Flatten(), head])
    head.set_weights([sharpness * np.eye(6, 3) / 4, np.zeros(3)])
    return network


def audit_of(model, **options):
    return est_cert.audit(model, colours(1200), corruptions=(), progress=False, **options)


def test_with_new_labelled_images_the_verdict_and_the_decisions_are_about_them():
    x, y = colours(500, (0, 3, 0), seed=1)
    report = audit_of(network := bayes_classifier(), new_data=(x, y))
    said = network.predict(x, verbose=0).argmax(axis=1)
    assert report.summary[0].startswith("On the new images, don't take")
    assert f"is right {np.mean(said == y):.1%}" in report.summary[0]
    assert not any(words in str(report) for words in ("trusted", "o fault", "leave the model"))
    figures = report.results["figures"]
    assert [row["images"] for row in figures["per_class"]] == np.bincount(y).tolist()
    gained = figures["new"]["reclassified"]["accuracy"]
    assert gained > np.mean(said == y) + 0.1
    assert f"from {np.mean(said == y):.1%} to {gained:.1%}." in str(report)
    assert "--reclassify" in report.results["next"][1]


@pytest.mark.parametrize(("tint", "words"), [(0, "show no shift"), (3, "have shifted")])
def test_without_labels_a_shift_is_never_given_the_all_clear(tint, words):
    report = audit_of(bayes_classifier(), new_data=colours(500, (0, 0, tint), seed=1)[:1])
    assert f"The 500 new images {words}" in report.summary[0]
    is_cleared = any(words in str(report) for words in ("trusted", "o fault", "leave the model"))
    assert is_cleared == (tint == 0) == (report.results["verdict"]["recommended"] == "none")


def test_a_calibrated_file_is_judged_by_the_confidence_that_it_gives(tmp_path):
    est_cert.CalibratedModel(bayes_classifier(5)).fit(*colours(1200, seed=2)).save(
        path := tmp_path / "model.estcert"
    )
    report = audit_of(path)
    clean = report.results["figures"]["clean"]
    assert clean["saved"]["ece"] < 0.04 < clean["none"]["ece"]
    assert f"claims {clean['saved']['confidence']:.1%}" in report.summary[0]
    assert "leave the model as it is" in str(report)
