import json
import zipfile
from dataclasses import astuple
from pathlib import Path

import keras
import numpy as np
import pytest

import est_cert
from est_cert._base.pixels import pixel_statistics
from est_cert._base.saving import FORMAT_VERSION, MANIFEST
from est_cert.calibration import (
    CALIBRATORS,
    ShiftAwareCalibration,
    SurrogateCalibration,
    TemperatureScaling,
)
from tests.support import calibrated_cnn, digits, modules_loaded_by, trained_cnn

SAVED = Path(__file__).parent / "saved"
X = digits().test.x[:60]
METHODS = [
    *CALIBRATORS,
    SurrogateCalibration(per_set="temperature", top_k=2),
    ShiftAwareCalibration(class_mix=np.arange(1, 11)),
]


@pytest.mark.filterwarnings("ignore:The corruption")
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_round_trip_keeps_every_result(tmp_path, method):
    model = calibrated_cnn(method)
    for saved in [model, model.adapted_to(X[:, ::-1])] if model.calibrator_.adapts else [model]:
        saved.save(tmp_path / "model.estcert")
        loaded = est_cert.load(tmp_path / "model.estcert")
        assert (loaded.predict(X) == saved.predict(X)).all()
        assert loaded.estimate_accuracy(X) == saved.estimate_accuracy(X)
        assert loaded.class_names == list("ab" if method == "platt" else "abcdefghij")


def test_saved_shift_aware_files_still_read_new_images_as_they_did():
    """Their weights mean nothing if the features that they weigh change."""
    folder = SAVED / "v1"
    expected = np.load(folder / "expected.npz")
    model, batch = est_cert.load(folder / "shift_aware_unadapted.estcert"), expected["batch"]
    adapted, estimate = model.adapted_to(batch), model.estimate_accuracy(batch)
    assert adapted.calibrator_.regime_weights_["clean"] == 0
    np.testing.assert_allclose(adapted.predict_confidence(batch), expected["adapted"], atol=1e-3)
    np.testing.assert_allclose(astuple(estimate), expected["estimate"], atol=1e-3)
    np.testing.assert_allclose(pixel_statistics(expected["rgb"]), expected["statistics"], atol=1e-4)


def test_every_format_version_has_its_files():
    for version in range(1, FORMAT_VERSION + 1):
        assert list((SAVED / f"v{version}").glob("*.estcert"))


def test_a_calibrator_opens_without_keras(tmp_path):
    TemperatureScaling().fit([0.99] * 5, [1, 1, 1, 1, 0]).save(path := tmp_path / "t.estcert")
    code = f"import est_cert; assert 3.3 < est_cert.load({str(path)!r}).temperature_ < 3.4"
    assert not modules_loaded_by(code) & {"keras", "tensorflow"}


def test_files_that_cannot_be_opened_say_why(tmp_path):
    path, source = tmp_path / "bad.estcert", SAVED / "v1" / "temperature.estcert"
    path.write_bytes(source.read_bytes()[:2000])
    with pytest.raises(ValueError, match="bad.estcert is damaged"):
        est_cert.load(path)
    for manifest, cause in (
        ({"format_version": 99}, "version 99.*Upgrade"),
        ({"format_version": 1, "content": {"class": "Path", "fields": {}}}, "not valid"),
    ):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(MANIFEST, json.dumps(manifest))
        with pytest.raises(ValueError, match=f"bad.estcert.*{cause}"):
            est_cert.load(path)


def test_a_model_that_safe_mode_would_refuse_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.estcert").write_text("old")
    model = est_cert.CalibratedModel(trained_cnn(), preprocess=keras.layers.Lambda(lambda x: x))
    with pytest.raises(ValueError, match="Lambda"):
        model.fit(*digits().calibration).save(path)
    assert path.read_text() == "old"
