import json

import numpy as np
import pytest

import est_cert
from est_cert.cli import main
from est_cert.metrics import summarize
from tests.support import digits, modules_loaded_by, overconfident


def test_evaluate(tmp_path, capsys):
    logits, y = overconfident(500)
    np.savez(path := tmp_path / "p.npz", labels=y, scores=logits)
    assert main(["evaluate", str(path)]) == 2
    assert "--logits" in capsys.readouterr().err
    assert main(["evaluate", str(path), "--logits", "--bins", "7", "--json"]) == 0
    proba = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert json.loads(capsys.readouterr().out) == pytest.approx(summarize(y, proba, n_bins=7))
    code = (
        f"from est_cert.cli import main; assert not main(['evaluate', {str(path)!r}, '--logits'])"
    )
    assert not modules_loaded_by(code) & {"keras", "tensorflow"}


def test_a_bad_flag_gives_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--epochs", "0", "--out", "x"])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    "line", ["train --members 3", "train --method swag --schedule cosine", "study shift --logits"]
)
def test_a_flag_that_would_be_ignored_is_refused(line, tmp_path, capsys):
    assert main([*line.split(), "--out", str(tmp_path)]) == 2
    assert "does not apply" in capsys.readouterr().err


def train(folder, flags):
    command = f"train --network mlp --dataset digits --epochs 4 {flags}"
    assert main([*command.split(), "--out", str(folder)]) == 0
    return json.loads((folder / "results.json").read_text())["figures"]


def test_a_seed_repeats_a_run_and_the_files_agree(tmp_path):
    figures = train(tmp_path / "a", "--seed 0")
    assert figures == train(tmp_path / "b", "--seed 0")
    assert figures["after"]["accuracy"] == figures["before"]["accuracy"]
    saved = np.load(tmp_path / "a" / "predictions.npz")
    assert summarize(saved["labels"], saved["probs"])["nll"] == figures["after"]["nll"]
    model = est_cert.load(tmp_path / "a" / "model.estcert")
    np.testing.assert_allclose(model.predict(digits().test.x), saved["probs"], atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "flags",
    [
        "--method ensemble --members 2 --calibration isotonic --adversarial-epsilon 2.55",
        # Few images, since most CPUs only emulate bfloat16.
        "--method swag --samples 2 --calibration histogram --mixed-precision --train-size 384 "
        "--calibration-size 60 --test-size 100",
        "--method dropout --samples 3 --calibration surrogate",
        "--method ll_svi --calibration none",
    ],
)
def test_methods_combine_with_calibrations(tmp_path, flags):
    figures = train(tmp_path, flags)
    assert figures["before"]["accuracy"] > 0.85
    assert (tmp_path / "model.estcert").exists() == ("after" in figures) == ("none" not in flags)
    assert (tmp_path / "reliability.png").exists()


@pytest.mark.filterwarnings("ignore:Accuracy is", "ignore:These data cannot")
def test_a_model_that_learnt_nothing_is_not_sent_to_deployment(tmp_path, capsys):
    train(tmp_path, "--learning-rate 1e-9 --train-size 64")
    said = capsys.readouterr().out
    assert "learnt next to nothing" in said and "est-cert export" not in said


def test_the_demo_shows_the_gain_under_shift(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    records = json.loads((tmp_path / "results.json").read_text())["figures"]
    ece = {row["recalibration"]: row["ece"] for row in records if row["severity"] == 5}
    assert ece["feature_aware"] < ece["temperature"] / 2
