"""calibrate, predict and evaluate on files of scores alone."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

import est_cert
from est_cert.calibration import TemperatureScaling
from est_cert.cli import main
from est_cert.metrics import summarize, summarize_confidence
from tests.support import modules_loaded_by

RNG = np.random.default_rng(0)
NAMES, FILES = np.array(["fox", "=cat", "dög"]), [f"{row:03}.png" for row in range(200)]
Y = RNG.integers(0, 3, 200)
Z = 3 * (RNG.normal(size=(200, 3)) + np.eye(3)[Y])
FITTED = TemperatureScaling(from_logits=True).fit(Z, Y)


def write(path, **columns):
    with Path(path).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([columns, *zip(*columns.values())])


def scores(values, order=(0, 1, 2)):
    return {NAMES[k]: values[:, k] for k in order}


def predicted(column):
    with Path("p.csv").open(encoding="utf-8") as stream:
        return [row[column] for row in csv.DictReader(stream)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run_command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    write("held.csv", label=NAMES[Y], **scores(Z))
    write("new.csv", file=FILES, **scores(Z, order=(2, 0, 1)))
    write("labels.csv", id=[name[:3] for name in FILES[::-1]], species=NAMES[Y[::-1]])
    write("probs.csv", label=NAMES[Y], **scores(softmax(Z, axis=1)))
    run_command("calibrate held.csv --logits --out c.estcert")
    return run_command


def test_the_loop_closes_without_keras(run, tmp_path):
    assert est_cert.load("c.estcert").temperature_ == pytest.approx(FITTED.temperature_)
    assert "'dög', 'fox', '=cat' as logits" in run("predict c.estcert new.csv --out p.csv").err
    assert predicted("file") == FILES
    assert predicted("class") == [name.replace("=", "'=") for name in NAMES[Z.argmax(axis=1)]]
    output = run("evaluate p.csv --labels labels.csv --json")
    assert "'class' as the predicted class" in output.err
    figures = json.loads(output.out)
    expected = summarize_confidence(Z.argmax(axis=1) == Y, FITTED.predict_confidence(Z))
    assert figures == pytest.approx(expected)
    figures = json.loads(run("evaluate c.estcert --data new.csv --labels labels.csv --json").out)
    assert figures == pytest.approx(summarize(Y, FITTED.predict_proba(Z)))
    lines = [
        "calibrate probs.csv --out d",
        "predict d probs.csv --out e",
        "evaluate d --data probs.csv",
    ]
    code = f"assert not any(main(line.split()) for line in {lines})"
    code = f"import os; os.chdir({str(tmp_path)!r}); from est_cert.cli import main; {code}"
    assert not modules_loaded_by(f"import est_cert; {code}") & {"keras", "tensorflow"}


def test_saving_again_keeps_the_names_and_sets_of_either_format_and_refitting_drops_them(run):
    run("predict c.estcert new.csv --coverage 0.95 --out p.csv")
    expected, calibrator = predicted("set"), est_cert.load("c.estcert")
    assert np.mean([name in cell for name, cell in zip(NAMES[Y], expected)]) >= 0.95
    calibrator.save("again.estcert")
    run("predict again.estcert new.csv --coverage 0.95 --out p.csv")
    assert predicted("set") == expected
    calibrator.fit(Z[:50], Y[:50]).save("refitted.estcert")
    assert (
        "no prediction sets" in run("predict refitted.estcert new.csv --coverage .9 --out q", 2).err
    )

    est_cert.load(Path(__file__).with_name("scores_v2.estcert")).save("old.estcert")
    run("predict old.estcert new.csv --coverage 0.8 --out p.csv")
    assert (
        predicted("set")
        == Path(__file__).with_name("scores_v2.txt").read_text("utf-8").splitlines()
    )


def test_logits_reach_a_calibrator_of_probabilities_only_when_declared(run):
    run("calibrate probs.csv --out d.estcert")
    assert "--logits" in run("predict d.estcert new.csv --out p.csv", 2).err
    run("predict d.estcert new.csv --logits --out p.csv")
    found = np.array(predicted("confidence"), float)
    np.testing.assert_allclose(found, FITTED.predict_confidence(Z), atol=1e-5)


def test_one_score_keeps_its_class(run):
    margin, labels = Z[:, 0] - Z[:, 1], np.where(Y == 0, "cat", "dog")
    write("one.csv", label=labels, p_cat=expit(margin))
    run("calibrate one.csv --out d.estcert")
    run("predict d.estcert one.csv --out p.csv")
    assert predicted("class") == np.where(margin > 0, "cat", "dog").tolist()
    write("other.csv", p_dog=expit(-margin))
    assert "must be the score of 'cat'" in run("predict d.estcert other.csv --out p.csv", 2).err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("predict c.estcert probs.csv --out x", "fitted on logits"),
        ("predict c.estcert new.csv --adapt --out x", "can't adapt"),
        ("evaluate c.estcert --data held.csv --reclassify", "can't adapt"),
        ("evaluate probs.csv --reclassify", "--reclassify applies only to a calibrated model"),
        ("export c.estcert --format keras --out x", "and no network"),
        ("predict c.estcert new.csv --foreign --out x", "can't work on scores"),
        ("predict c.estcert new.csv --resize crop --out x", "--resize applies to images"),
        ("predict c.estcert new.csv --score-columns fox dög --out x", "2 classes, not for 3"),
        ("calibrate probs.csv --logits --out x", "leave out --logits"),
        ("calibrate new.csv --logits --out x", "--label-column"),
        ("calibrate held.csv --calibration shift_aware --out x", "needs a model and --data"),
        ("calibrate model.keras --out x", "with --data"),
        ("evaluate c.estcert", "with --data"),
    ],
)
def test_a_mix_up_is_refused(run, line, words):
    assert words in run(line, 2).err.splitlines()[-1]
    assert not Path("x").exists()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        type("ResourceExhaustedError", (Exception,), {})("OOM when allocating tensor"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate"),
    ],
)
def test_running_out_of_memory_gives_one_line(run, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("est_cert.cli._commands.evaluate.read_predictions", fail)
    (line,) = run("evaluate held.csv", 2).err.splitlines()
    assert "Out of memory" in line and ("GPU" in line or isinstance(error, MemoryError))
