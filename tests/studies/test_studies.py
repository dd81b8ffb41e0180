import csv
import json
from functools import partial

import numpy as np
import pytest

from est_cert.cli import main
from est_cert.corruptions import corrupt
from est_cert.metrics import expected_calibration_error
from est_cert.studies import shift_study
from est_cert.studies._research._certainty._job import PRESETS as LINES
from est_cert.studies._research._certainty._job import Line, _cautions
from est_cert.studies._research._shift._analysis import SHIFT_AWARE, CaseLogits
from est_cert.studies._research._shift._plan import PRESETS
from est_cert.studies._study import mean_of
from est_cert.studies._train._methods import MethodSettings, train_method
from est_cert.training import Recipe
from est_cert.training._fitter import Fitter
from tests.support import SimulatedNetwork, digits, trained_cnn


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_quick_certainty_study_and_its_redrawing(tmp_path, capsys):
    flags = "--preset quick --members 2 --samples 2"
    command = ["study", "certainty", *flags.split(), "--out", str(tmp_path)]
    assert main(command) == 0
    figures = {row["method"]: row for row in results_of(tmp_path)["figures"]}
    assert list(figures) == ["baseline", "temperature", "ensemble", "swag", "dropout"]
    assert min(row["accuracy"] for row in figures.values()) > 0.75
    assert figures["temperature"]["accuracy"] == figures["baseline"]["accuracy"]
    with (tmp_path / "tables" / "lenet5.csv").open(encoding="utf-8") as stream:
        assert float(next(csv.DictReader(stream))["NLL"]) == figures["baseline"]["nll"]
    assert "train lenet5" in capsys.readouterr().err

    (tmp_path / "lenet5_reliability.png").unlink()
    assert main(command) == 0
    assert "train lenet5" not in capsys.readouterr().err
    assert (tmp_path / "lenet5_reliability.png").exists()


def test_a_dropout_network_that_failed_to_learn_is_retrained(monkeypatch):
    fit, attempts = Fitter.fit, []

    def learns_at_the_second_attempt(fitter, model, *arguments, **options):
        attempts.append(model)
        if len(attempts) == 1:
            model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
        else:
            fit(fitter, model, *arguments, **options)

    monkeypatch.setattr(Fitter, "fit", learns_at_the_second_attempt)
    data = digits()
    settings = MethodSettings(network="mlp", method="dropout", recipe=Recipe(epochs=6), n_samples=2)
    dropout = train_method(settings, data.train, data.calibration, 10, as_in_papers=True)
    assert len(attempts) == 2
    assert np.mean(dropout.predict(data.test.x).argmax(axis=1) == data.test.y) > 0.75


def test_a_network_that_failed_to_learn_is_pointed_out():
    line = Line(name="deep", title="Deep", network="vgg16", train_size=640)
    records = [
        {"line": "deep", "seed": 0, "method": method, "accuracy": accuracy}
        for method, accuracy in (("baseline", 0.8), ("swag", 0.7), ("dropout", 0.12))
    ]
    assert _cautions(line, records) == [
        "Deep: Dropout (seed 0) is only 12% accurate, so its calibration error says little."
    ]


@pytest.mark.usefixtures("few_simulated_batches")
@pytest.mark.parametrize(
    ("flags", "n_analyses"),
    [("--methods vanilla", 2), pytest.param("", 8, marks=pytest.mark.thorough)],
)
def test_the_quick_shift_study(flags, n_analyses, tmp_path):
    assert main([*f"study shift --preset quick {flags} --out".split(), str(tmp_path)]) == 0
    figures = results_of(tmp_path)["cases"][0]["figures"]
    assert len(figures) == n_analyses
    sets = figures["vanilla"]["sets"]
    assert {row["corruption"] for row in sets} == {"clean", "impulse_noise", "translation"}
    none, multi, ours = (
        mean_of(sets, "ece", recalibration=name, severity=5)
        for name in ("none", "multi_image", "shift_aware")
    )
    assert ours < multi < none
    assert mean_of(sets, "ece", recalibration="feature_aware", severity=5) < none
    assert "://" not in (tmp_path / "report.html").read_text()
    assert (tmp_path / "tables" / "digits_ece_by_batch.csv").exists()


def test_a_given_model_on_published_sets(tmp_path):
    x, y = digits().test
    np.savez(tmp_path / "data.npz", x=x, y=y)
    np.save(tmp_path / "labels.npy", np.tile(y, 5))
    # Upside down: something that none of our corruptions would give.
    np.save(tmp_path / "fog.npy", np.tile(x[:, ::-1], (5, 1, 1, 1)))
    np.save(tmp_path / "contrast.npy", np.vstack([corrupt(x, "contrast", s) for s in range(1, 6)]))
    trained_cnn().save(tmp_path / "model.keras")
    study = partial(
        shift_study,
        tmp_path / "out",
        model=tmp_path / "model.keras",
        data=tmp_path / "data.npz",
        published=tmp_path,
        methods=["vanilla"],
        corruptions=["fog", "contrast"],
        progress=False,
    )
    sets = study().results["cases"][0]["figures"]["vanilla"]["sets"]
    cached = set((tmp_path / "out" / "cache").iterdir())
    study()
    assert set((tmp_path / "out" / "cache").iterdir()) == cached
    assert {row["corruption"] for row in sets} == {"clean", "fog"}
    assert mean_of(sets, "ece", recalibration="feature_aware") < mean_of(
        sets, "ece", recalibration="none"
    )

    rows = np.random.default_rng(0).permutation(len(y))[len(y) // 2 :]
    proba = trained_cnn().predict(x[rows, ::-1], verbose=0)
    expected = expected_calibration_error(y[rows], proba, n_bins=30, strategy="quantile")
    assert mean_of(sets, "ece", recalibration="none", severity=3) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_tested_family_never_reaches_the_shift_aware_fit(monkeypatch):
    network = SimulatedNetwork(4)
    y = network.labels(50)
    inputs = {
        f"calibration/{name}/0": {
            "logits": np.stack([network.logits(y)] * n),
            "features": np.empty((n, 50, 0)),
        }
        for name, n in (dict.fromkeys(SHIFT_AWARE.corruptions, 3) | {"clean": 1}).items()
    }
    monkeypatch.setattr(
        "est_cert.calibration.ShiftAwareCalibration.fit", lambda *_, groups, shifted: shifted
    )
    fits = CaseLogits(inputs | {"labels": {"calibration": y}}).recalibrations("contrast")
    seen = fits.calibrator("shift_aware", "shot_noise")
    assert {name for name, _ in seen} == set(SHIFT_AWARE.corruptions) - {
        "gaussian_noise",
        "impulse_noise",
    }


def test_the_full_presets_test_on_the_papers_corruptions_and_never_on_the_surrogate():
    table_6 = """brightness defocus_blur elastic_transform fog frost gaussian_blur gaussian_noise
        glass_blur impulse_noise pixelate saturate shot_noise spatter speckle_noise translation
        zoom_blur"""
    for case in (PRESETS["cpu"][0], PRESETS["paper"][0]):
        assert (case.surrogate, sorted(case.tested)) == ("contrast", table_6.split())


def test_swag_has_the_reports_momentum_for_each_network():
    momenta = {line.name: line.training_of("swag", 0).recipe.momentum for line in LINES["paper"]}
    assert (momenta["lenet5"], momenta["vgg16"]) == (0.9, 0.5)
