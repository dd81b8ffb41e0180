import itertools
import json

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.cli import main
from est_cert.corruptions import corrupt
from est_cert.studies._research._natural._domains import Embedder, open_family
from est_cert.studies._research._natural._pairs import Domain, Sizes, Source
from est_cert.studies._research._natural._protocol import (
    Thresholds,
    _figures,
    means_by_kind,
    pseudocal,
)
from tests.support import digits, overconfident


def outputs_of(logits):
    return Outputs.read(np.asarray(logits, float), True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root, (x, y) = tmp_path_factory.mktemp("field"), digits().test
    x, y = x[y < 5], y[y < 5]
    for domain, images in (("old", x), ("foggy", corrupt(x, "fog", 4, seed=0)[:150])):
        for row, image in enumerate(images):
            (folder := root / "family" / domain / "abcde"[y[row]]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image[..., 0]).save(folder / f"{row}.png")
    layers = [keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 64), keras.layers.Flatten()]
    keras.Sequential(layers).save(root / "pixels.keras")
    return root


def test_the_study_runs_on_a_tree_of_domains_and_resumes(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    sizes = "--image-size 8 8 --train-size 80 --calibration-size 80 --test-size 40"
    study = f"study natural --data family --backbone pixels.keras {sizes} --clean-only --out s"
    assert main(study.split()) == 0
    said = capsys.readouterr().out
    means = means_by_kind(json.loads((home / "s/results.json").read_text())["figures"])
    assert len(means.loc["cott"]) == 8
    brier = means.xs("whole domain", level="kind").top_label_brier
    assert brier["feature_aware_labels"] < brier["temperature"]
    assert f"{means.loc[('feature_aware', 'one class'), 'ece']:.3f}" in said
    monkeypatch.setattr(Embedder, "_network", None)
    assert main(study.split()) == 0 and capsys.readouterr().out == said
    for flags, words in (("family/old", "<domain>/<class>/"), ("family", "needs 450 images")):
        assert main(f"study natural --data {flags} --out s".split()) == 2
        assert words in capsys.readouterr().err


def test_a_blend_is_of_an_image_and_the_one_before_it(home, tmp_path):
    folder = open_family(home / "family", 70, 0)["old"]
    embedder = Embedder(str(home / "pixels.keras"), (8, 8, 3), tmp_path, 0, False)
    own, blends = embedder.features(folder), embedder.blends(folder)
    for row in (0, 1, 64):  # the network is linear
        np.testing.assert_allclose(blends[row], 0.65 * own[row] + 0.35 * own[row - 1], atol=0.005)


def test_the_kinds_of_batch_are_what_their_names_say():
    rng = np.random.default_rng(0)
    old, new = (Domain(rng.normal(size=(n, 4)), np.arange(n) % 6) for n in (480, 3000))
    source = Source(old, Sizes())
    counts = {
        kind: np.bincount(batch.labels, minlength=6) for kind, batch in source.batches(new, "a", 0)
    }
    assert [counts[kind].sum() for kind in ("whole domain", "30 images")] == [3000, 30]
    assert sorted(counts["one class"]) == [0, 0, 0, 0, 0, 200]
    assert sorted(counts["three classes"]) == [0, 0, 0, 500, 500, 500]
    assert 8 < counts["skewed 10:1"].max() / counts["skewed 10:1"].min() < 13
    assert counts["two sources"].sum() == 2 * 120
    parts = Sizes().split(481)
    assert sorted(np.concatenate(parts)) == list(range(481)) and len(parts[2]) == 241


def test_ece_by_hand_and_families_that_count_alike():
    confidence = np.repeat([0.6, 0.9], 20)
    correct = np.r_[np.arange(20) < 16, np.arange(20) < 16]
    assert _figures("m", correct, confidence)["ece"] == pytest.approx((0.2 + 0.1) / 2)
    records = [
        {"method": "m", "kind": "one class", "family": family, "ece": ece}
        for family, ece in (("a", 0.1), ("a", 0.3), ("b", 0.6))
    ]
    assert means_by_kind(records).ece.item() == pytest.approx(0.4)


def test_cott_sees_piled_up_errors_that_atc_misses():
    (logits, y), (new, new_y) = (overconfident(1000, seed=seed) for seed in (0, 1))
    thresholds = Thresholds(Scored(outputs_of(logits), y))
    truth = np.mean(new.argmax(axis=1) == new_y)
    for estimate in (thresholds.atc, thresholds.cott):
        assert estimate(outputs_of(new)) == pytest.approx(truth, abs=0.05)
    piled = outputs_of(new + 100 * np.eye(new.shape[1])[0])
    assert thresholds.atc(piled) == 1
    assert thresholds.cott(piled) == pytest.approx(np.mean(new_y == 0), abs=0.04)
    assert thresholds.confidence(outputs_of(new), 0.07).mean() == pytest.approx(0.07)


def test_the_transport_is_the_best_of_all_assignments():
    logits, y = np.random.default_rng(0).normal(size=(6, 3)), np.array([0, 0, 0, 1, 1, 2])
    thresholds = Thresholds(Scored(outputs_of(logits + np.eye(3)[y]), y))
    proba = softmax(logits / thresholds._scaling.temperature_, axis=1)
    best = max(proba[range(6), order].sum() for order in itertools.permutations(y))
    assert thresholds._transported(outputs_of(logits)).sum() == pytest.approx(best)


def test_pseudocal_is_as_sure_as_the_blends_keep_their_class():
    top = np.r_[np.arange(400) % 2, np.ones(100, int)]  # the last hundred have like partners
    kept = np.where(np.arange(500) % 8 < 2, 1 - top, top)
    kept[400:] = 0
    batch, blends = (outputs_of(3 * np.eye(2)[classes]) for classes in (top, kept))
    np.testing.assert_allclose(pseudocal(batch, blends), 0.75, atol=0.01)
