"""From a table of patients to flags: on a file of scores, and on a model with its images."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import est_cert
from est_cert.cli import main
from est_cert.metrics import operating_point
from tests.patients import screening
from tests.support import digits, trained_cnn


def table(seed, n_rows=1500, prevalence=0.5):
    """The sick class comes first, and the patients' numbers look like scores."""
    y, proba, who = screening(np.random.default_rng(seed), n_rows, "fives", prevalence)
    proba = 1 / (1 + (1 - proba) / proba * prevalence / (1 - prevalence))  # a model of 50%
    columns = {"label": np.where(y, "sick", "well"), "sick": proba, "well": 1 - proba}
    return pd.DataFrame({"patient_id": who / n_rows, "site": who % 3, **columns})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run_command(line, status=0):
        try:
            assert main(line.split()) == status
        except SystemExit as stop:
            assert stop.code == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    table(0).to_csv("held.csv", index=False)
    return run_command


def test_a_table_gets_a_mix_and_flags_whose_promise_is_judged(run):
    held, new = table(0), table(1, 10_000, 0.05)
    new.to_csv("new.csv", index=False)
    aim = "--sensitivity 0.9 --positive sick --groups patient_id"
    said = run(f"calibrate held.csv --class-mix 0.05 {aim} --out c").out
    assert "in 300 groups" in said and "5% 'sick'" in said and "at least 90%" in said
    run("predict c new.csv --out p.csv")
    point = operating_point(
        held.label == "sick", held.sick, sensitivity=0.9, groups=held.patient_id
    )
    flags, is_sick = pd.read_csv("p.csv").flag, new.label == "sick"
    assert (flags == (new.sick >= point.threshold)).all()
    proba = est_cert.load("c").predict_proba(new[["sick", "well"]])
    assert proba[:, 0].mean() == pytest.approx(0.05, abs=0.01)

    output = run("evaluate c --data new.csv --json")
    figures, exact = json.loads(output.out), binomtest(flags[is_sick].sum(), is_sick.sum())
    assert [*figures["binary"]["sensitivity"].values()] == pytest.approx(
        [exact.statistic, *exact.proportion_ci()]
    )
    assert figures["binary"]["auroc"]["value"] == pytest.approx(roc_auc_score(is_sick, new.sick))
    assert figures["promise"] == "kept"
    assert "Weighted to it" in run("evaluate c --data held.csv --json").err
    held.assign(sick=held.sick**4, well=1 - held.sick**4).to_csv("worse.csv", index=False)
    assert "missed, by more than chance" in run("evaluate c --data worse.csv").out


def test_what_the_rows_cannot_show_is_said(run):
    run("calibrate held.csv --class-mix 1,0 --out c")
    assert "Flagging 'well'" in run("evaluate c --data held.csv").out
    run("calibrate held.csv --sensitivity 0.9 --positive sick --out c")
    table(1).query("label == 'well'").to_csv("well.csv", index=False)
    assert "can't be judged" in run("evaluate c --data well.csv").err


def test_results_by_site_and_one_calibration_error(run):
    rows = table(0)
    rows.loc[(rows.site == 2) & (rows.index < 900), "label"] = "well"
    rows.to_csv("sites.csv", index=False)
    line = "evaluate sites.csv --groups patient_id --by site --positive sick"
    figures, text = json.loads(run(f"{line} --json").out), run(line).out
    accuracy = ((rows.sick > 0.5) == (rows.label == "sick")).groupby(rows.site).mean()
    found = {int(site): one["accuracy"] for site, one in figures["by"].items()}
    assert found == pytest.approx(accuracy.to_dict()) and next(iter(found)) == 2
    assert "overconfident" in text and "Flagging 'sick'" in text and "in 300 groups" in text
    assert "aece" in figures and "aece" not in text
    assert "aece" in run("evaluate held.csv --all-metrics").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--class-mix 0.5,0.6", "must sum to 1, but sum to 1.1"),
        ("--class-mix 5%", "must be each class's share"),
        ("--class-mix ill=0.1", "'ill' of the class mix is not among"),
        ("--sensitivity 0.9 --positive ill", "one of 'sick', 'well'; got 'ill'"),
        ("--sensitivity 0.9 --specificity 0.9", "not allowed with argument --sensitivity"),
        ("--sensitivity 0.999", "needs at least 2,995 positives"),
        ("--sensitivity 1", "sensitivity"),
        ("--sensitivity 95%", "must be from 0 to 1"),
        ("--costs 0 1", "both above 0"),
        ("--positive sick", "goes with an aim"),
        ("--groups nurse", "no column 'nurse'"),
        ("--groups ward", "only one value"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(run, tmp_path, flags, message):
    table(0).assign(ward="east").to_csv("held.csv", index=False)
    assert message in run(f"calibrate held.csv {flags} --out c", status=2).err
    assert not (tmp_path / "c").exists()


def write_scans(folder, x, y, patients):
    folder.mkdir()
    files = [f"{row:03}.png" for row in range(len(x))]
    for name, image in zip(files, x):
        Image.fromarray(image[..., 0]).save(folder / name)
    pd.DataFrame({"file": files, "patient": patients, "label": y}).to_csv("scans.csv", index=False)


@pytest.mark.slow
def test_a_model_and_a_table_of_patients_give_an_export_that_flags(run, tmp_path):
    import keras

    (x, y), patients = digits().calibration, np.arange(len(digits().calibration.y)) // 2
    write_scans(tmp_path / "scans", x, y, patients)
    trained_cnn().save("network.keras")
    reading, shares = "--data scans --labels scans.csv --groups patient", [0.55] + [0.05] * 9
    aim = f"--class-mix {','.join(map(str, shares))} --sensitivity 0.7 --positive 3"
    run(f"calibrate network.keras {reading} {aim} --out m")
    model = est_cert.load("m")
    own = trained_cnn().predict_on_batch(x)
    point = operating_point(y, own, sensitivity=0.7, positive=3, groups=patients)
    assert (model.predict_all(x)["flag"] == (flags := own[:, 3] >= point.threshold)).all()
    assert model.conformal_sets_.group_sizes_.max() == 2
    assert json.loads(run(f"evaluate m {reading} --json").out)["promise"] != "broken"

    assert "'flag', is 1 for class 3" in run("export m --format keras --out e.keras").out
    assert (np.asarray(keras.models.load_model("e.keras")(x)[1]) == flags).all()
    assert json.loads(zipfile.ZipFile("e.keras").read("flag.json"))["target"] == 0.7

    rows = np.r_[np.flatnonzero(y == 0).repeat(10), np.arange(len(y))]  # about the stated mix
    estimate = model.estimate_accuracy(seen := model.observe(x[rows]))
    assert estimate.low < model.evaluate(seen, y[rows])["accuracy"] < estimate.high
    assert model.estimate_confusion(seen).trace() / len(rows) == pytest.approx(estimate.accuracy)
    with pytest.raises(ValueError, match="groups goes with an array"):
        model.fit("scans", "scans.csv", groups=patients)


def test_training_keeps_patients_and_copies_in_one_part(run, tmp_path):
    from est_cert.studies._train._data import own_data

    def parts_of(**reading):
        data = own_data("scans", (None,) * 3, True, 0, None, {"labels": "scans.csv", **reading})
        part = pd.concat(pd.Series(name, rows) for name, rows in data.rows.items()).sort_index()
        assert len(part) == 200 and "20 images are copies" in data.notes[-1]
        assert (part[:20].to_numpy() == part[180:].to_numpy()).all() and part[:20].nunique() > 1
        return part

    (x, y), patients = digits().train.take(np.r_[:180, :20]), np.arange(200) // 2
    write_scans(tmp_path / "scans", x, y, patients)
    assert parts_of().groupby(patients).nunique().max() > 1
    assert parts_of(groups="patient").groupby(patients).nunique().max() == 1
    pd.read_csv("scans.csv").assign(patient=patients % 4).to_csv("scans.csv", index=False)
    with pytest.raises(ValueError, match="too few to give each part several"):
        parts_of(groups="patient")


@pytest.mark.slow
@pytest.mark.thorough
def test_the_training_command_counts_patients(run, tmp_path):
    write_scans(tmp_path / "scans", *digits().train.take(slice(200)), np.arange(200) // 2)
    run("train --data scans --labels scans.csv --groups patient --network mlp --epochs 1 --out t")
    parts = pd.read_csv("t/split.csv").merge(pd.read_csv("scans.csv"))
    assert len(parts) == 200 and parts.groupby("patient").part.nunique().max() == 1
    assert est_cert.load("t/model.estcert").conformal_sets_.group_sizes_.max() == 2
