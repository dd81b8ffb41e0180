import csv
import json
import shlex
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import precision_score, recall_score, roc_auc_score

import est_cert
from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import TemperatureScaling
from est_cert.cli import main
from est_cert.cli._parser import build_parser
from est_cert.metrics import expected_calibration_error
from est_cert.studies._audit import _job
from est_cert.studies._audit._folder import Folder
from est_cert.studies._audit._measure import Audit, _rows_to_certify, _unchecked_ece, leaders
from est_cert.studies._audit._new_images import open_new_images
from est_cert.studies._audit._next import NextSteps, decision_flags
from est_cert.studies._audit._verdict import reach_verdict
from est_cert.studies._study import Recalibrations
from tests.support import overconfident


def scored_of(logits, y):
    return Scored(Outputs.read(logits, True), y)


@pytest.mark.parametrize(
    ("temperature", "n_rows", "answer", "words", "method"),
    [
        (3, 3000, "No.", "is overconfident", "temperature"),
        (0.4, 3000, "No.", "is underconfident", "temperature"),
        (1, 3000, "Yes.", "3,000 held-out images", "none"),
        (1, 50, "Not proven.", "too few to rule out", "none"),
    ],
)
def test_the_verdict_on_models_whose_truth_is_known(temperature, n_rows, answer, words, method):
    held_out, test = (
        scored_of(*overconfident(n_rows, temperature=temperature, seed=seed)) for seed in (0, 1)
    )
    verdict = reach_verdict(Audit(Recalibrations(held_out), test))
    first, _, _ = verdict.sentences
    assert first.startswith(answer) and words in first and verdict.method == method


def test_a_few_flawless_answers_prove_nothing_and_a_tiny_gain_is_none():
    y = np.arange(12) % 3
    held_out = scored_of(*overconfident(300, n_classes=3))
    audit = Audit(Recalibrations(held_out), scored_of(30 * np.eye(3)[y], y))
    assert reach_verdict(audit).sentences[0].startswith("Not proven.")
    assert leaders({"simple": np.full(50, 1e-6), "other": np.zeros(50)})[0] == "simple"


def test_per_class_figures_match_scikit_learns():
    logits, y = overconfident(300)
    audit = Audit(Recalibrations(scored := scored_of(logits, y)), scored)
    for key, peer in (("recall", recall_score), ("precision", precision_score)):
        found = [row[key] for row in audit.per_class("none")]
        np.testing.assert_allclose(found, peer(y, logits.argmax(axis=1), average=None))
    pair = audit.pair("none")
    assert _unchecked_ece(*pair) == pytest.approx(expected_calibration_error(*pair))


def test_a_flat_confidence_is_calibrated_and_called_useless():
    y = np.random.default_rng(0).integers(3, size=6000)
    scored = scored_of(np.tile([1e-3, 0, 0], (len(y), 1)), y)
    answer = reach_verdict(Audit(Recalibrations(scored), scored)).sentences[0]
    assert answer.startswith("No.") and "AUROC 0.50" in answer


def test_copies_of_an_image_count_once():
    logits, y = overconfident(200, temperature=1)
    fits, rows = Recalibrations(scored_of(logits, y)), np.repeat(np.arange(200), 16)
    alone, grouped, naive = (
        Audit(fits, scored_of(logits[some], y[some]), groups)
        for some, groups in ((slice(None), None), (rows, rows), (rows, None))
    )
    assert naive.is_faulty("none") and not grouped.is_faulty("none")
    assert grouped.leaders() == alone.leaders() != naive.leaders()
    np.testing.assert_allclose(grouped.claim("none").interval, alone.claim("none").interval)
    for key in ("ece_noise_limit", "brier_interval"):
        np.testing.assert_allclose(grouped.figures["none"][key], alone.figures["none"][key], 0.15)


def test_the_images_needed_for_a_threshold_follow_the_binomial_bound():
    right = np.ones(10, bool)
    # With no error, n rows certify 5% once 0.95^n is below 0.05 / 20, which is at n = 117.
    assert _rows_to_certify(right, np.full(10, 0.9), 0.05) == 120
    assert _rows_to_certify(np.arange(10) > 0, np.full(10, 0.9), 0.05) is None


def test_the_next_commands_repeat_how_the_audit_read_its_inputs():
    reading = {"pixel_scale": "0-1", "from_logits": True, "image_size": [9, 7], "resize": "crop"}
    given = {"model": "my net.onnx", "data": "photos", "new_data": (), "witness": None}
    steps = NextSteps(given | reading | {"class_names": ["-a b", "c"]}, "out", can_export=False)
    commands = steps.deploying("multi_image")
    calibrate, predict = (
        vars(build_parser().parse_args(shlex.split(one)[1:])) for one in commands.lines
    )
    wanted = {"model": "my net.onnx", "calibration": "surrogate", "class_names": "-a b,c"}
    assert calibrate.items() >= (reading | wanted).items()
    assert (predict["file"], predict["adapt"]) == (calibrate["out"], True)
    assert predict["source"] in commands.caption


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


def test_with_new_labelled_images_the_first_screen_leads_to_the_file_it_promises(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    x, y = colours(500, (0, 3, 0), seed=1)
    (network := bayes_classifier()).save("my net.keras")
    np.savez("old.npz", **dict(zip("xy", colours(1200))))
    np.savez("it's new.npz", x=x, y=y)
    report = est_cert.audit(
        "my net.keras", "old.npz", new_data="it's new.npz", out="a $b", progress=False
    )
    said = np.asarray(network(x)).argmax(axis=1)
    assert report.summary[0].startswith("No. On the 500 new images")
    assert f"is right {np.mean(said == y):.1%}" in report.summary[0]
    assert not report.results["settings"]["tested_on"]
    figures = report.results["figures"]
    assert [row["images"] for row in figures["per_class"]] == np.bincount(y).tolist()
    gained = figures["new"]["reclassified"]["accuracy"]
    assert (
        gained > np.mean(said == y) + 0.1 and f"accuracy to about {gained:.1%}" in report.summary[2]
    )
    for line in report.results["next"]:
        assert main(shlex.split(line)[1:]) == 0
    proba, _ = keras.saving.load_model("a $b/my net.deployed.keras")(x)
    assert np.mean(np.argmax(proba, axis=1) == y) == pytest.approx(gained, abs=0.03)


@pytest.mark.parametrize(("tint", "words"), [(0, "show no shift"), (3, "have shifted")])
def test_without_labels_a_shift_is_never_given_the_all_clear(tint, words):
    (x, y), network = colours(500, (0, 0, tint), seed=1), bayes_classifier()
    report = audit_of(network, new_data=(x,))
    assert f"500 new images {words}" in report.summary[0]
    is_cleared = any(words in str(report) for words in ("Yes.", "Not proven", "leave the model"))
    assert is_cleared == (tint == 0) == (report.results["verdict"]["recommended"] == "none")
    said = np.asarray(network(x)).argmax(axis=1)
    for key, peer in (("recall", recall_score), ("precision", precision_score)):
        found = [row[key] for row in report.results["figures"]["new"]["estimated_per_class"]]
        np.testing.assert_allclose(found, peer(y, said, average=None), atol=0.1)


def test_a_calibrated_file_is_judged_by_the_confidence_that_it_gives(tmp_path):
    est_cert.CalibratedModel(bayes_classifier(5)).fit(*colours(1200, seed=2)).save(
        path := tmp_path / "model.estcert"
    )
    report = audit_of(path)
    clean = report.results["figures"]["clean"]
    assert clean["saved"]["ece"] < 0.04 < clean["none"]["ece"]
    assert f"claims {clean['saved']['confidence']:.1%}" in report.summary[0]
    assert "leave the model as it is" in str(report)


def test_a_saved_threshold_and_class_mix_are_judged_and_kept():
    model = est_cert.CalibratedModel(bayes_classifier(), class_names=[*"abc"])
    model = model.fit(*(fit := colours(1200, seed=2))).for_class_mix([0.98, 0.01, 0.01])
    model = model.with_operating_point(*fit, sensitivity=0.97, positive="c")
    report = est_cert.audit(model, colours(1200), corruptions=(), progress=False)
    assert not report.summary[0].startswith("No.") and "judged at theirs" in str(report)
    assert "The promised sensitivity of 97% was" in str(report) and "of 'c'" in report.summary[1]
    x, y = colours(1200)
    found = report.results["figures"]["clinical"]["specificity"]
    assert found["low"] < 1 - model.predict_flag(x)[y != 2].mean() < found["high"] < 0.95
    given = dict.fromkeys(["new_data", "witness", "class_names", "from_logits"])
    decision = decision_flags(model.calibrator_, model.class_names)
    steps = NextSteps(given | {"model": "m", "data": "d"}, "out", True, decision)
    flags = vars(build_parser().parse_args(shlex.split(steps.deploying("platt").lines[0])[1:]))
    wanted = {"class_mix": [0.98, 0.01, 0.01], "sensitivity": 0.97, "positive": "c"}
    assert flags.items() >= wanted.items()


def test_no_method_is_recommended_that_would_lose_a_stated_class_mix():
    (logits, y), test = overconfident(600, seed=0), scored_of(*overconfident(600, seed=1))
    faded = {("contrast", level): Outputs.read(logits / level, True) for level in range(1, 6)}
    held_out = replace(scored_of(logits, y), shifted=faded)
    saved = TemperatureScaling(from_logits=True).fit(logits, y)
    mixed = saved.for_class_mix(np.full(saved.n_classes_, 1 / saved.n_classes_))
    ranked = [Audit(Recalibrations(held_out, saved=one), test).ranked for one in (saved, mixed)]
    assert "multi_image" in ranked[0] and "multi_image" not in ranked[1]
    assert {"single_image", "shift_aware"} <= set(ranked[1])


def test_a_screening_model_by_patient_and_site_with_wrong_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_job, "_USUAL_LIMIT", 400)  # so that some images serve only the review
    rng, names = np.random.default_rng(0), ["=healthy", "<b>肺炎"]
    patients = np.arange(480) // 4
    y, sites = patients % 2, np.array(["north", "south", "west"])[patients % 3]
    pixels = 128 + np.where(sites == "west", 2, 25) * (2 * y - 1) + 10 * rng.normal(size=480)
    planted = np.flatnonzero(sites != "west")[::40]
    y[planted] ^= 1
    Path("scans").mkdir()
    with Path("table.csv").open("w", encoding="utf-8", newline="") as stream:
        (table := csv.writer(stream)).writerow(["file", "label", "patient", "site"])
        for row, value in enumerate(pixels):
            Image.new("L", (1, 1), round(value)).save(f"scans/{row}.png")
            table.writerow([f"{row}.png", names[y[row]], f"p{patients[row]}", sites[row]])
    head = keras.layers.Dense(1, activation="sigmoid")
    network = keras.Sequential([keras.Input((1, 1, 1)), keras.layers.Flatten(), head])
    head.set_weights([np.array([[0.15]]), np.array([-0.15 * 127.5])])
    halves, split = [], Folder.halves
    monkeypatch.setattr(Folder, "halves", lambda *given: halves.extend(split(*given)) or halves)
    options = {"labels": "table.csv", "class_names": names, "groups": "patient", "by": "site"}
    report = est_cert.audit(network, "scans", **options, corruptions=(), out="a", progress=False)

    files = est_cert.data.open_images("scans", labels="table.csv").names
    fitted, tested = (np.array([int(Path(files[row]).stem) for row in rows]) for rows in halves)
    assert not set(patients[fitted]) & set(patients[tested])
    figures = json.loads(Path("a/results.json").read_text(encoding="utf-8"))["figures"]
    assert [row["worse"] for row in figures["sites"].values()] == [True, False, False]
    assert "worse at 'west'" in report.summary[1] and "--groups patient" in str(report)
    area = roc_auc_score(y[tested], pixels[tested].round())
    assert figures["clinical"]["auroc"]["value"] == pytest.approx(area, abs=0.01)
    assert Path("a/decision_curve.png").exists()
    queue = list(csv.DictReader(Path("a/tables/review.csv").read_text("utf-8").splitlines()))
    assert {f"{row}.png" for row in planted} <= {row["file"] for row in queue[:24]}
    assert len(queue) == np.sum((pixels.round() > 127.5) != y)
    assert {row["label"] for row in queue} == {"'=healthy", "<b>肺炎"}
    assert "<b>" not in report.to_html()


def test_labelled_new_images_need_their_groups_too():
    job = est_cert.model.UserJob.open(bayes_classifier(), colours(60))
    with pytest.raises(ValueError, match="column 'patient'.*new_labels"):
        open_new_images(colours(60), job, None, "patient", None)
