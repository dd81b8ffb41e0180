"""Every export, in its real runtime, against predict and predict_confidence."""

import subprocess
import sys
from functools import cache
from itertools import product

import keras
import numpy as np
import pytest
from keras import layers

from est_cert import CalibratedModel
from est_cert._base.pixels import pixel_statistics, statistics_with
from est_cert.calibration import CALIBRATORS, SurrogateCalibration
from est_cert.corruptions import corrupt
from est_cert.methods import DeepEnsemble, MCDropout
from est_cert.model._export._formats import convert, to_litert, to_onnx
from tests.support import calibrated_cnn, digits, small_cnn, trained_cnn, with_pixel_strength

CALIBRATION = digits().calibration
SHIFTED = corrupt(digits().test.x, "rotation", 2)
X = np.concatenate([digits().test.x[:20], SHIFTED[:20]]).astype("float32")
# The labels of X's last four images are false, so that only looking them up can give them.
FEW_LABELS = np.full(len(SHIFTED), -1)
FEW_LABELS[16:46] = (digits().test.y[16:46] + 5 * (np.arange(30) < 4)) % 10
RECLASSIFYING = ["reclassifying", "reclassifying with labels"]
CASES = [*CALIBRATORS, "adapted shift_aware", *RECLASSIFYING, "ensemble"]
MORE_CASES = ["adapted surrogate", "set temperatures", "sigmoid", "saturated", "preprocess"]


@cache
def fitted(case):
    if case == "ensemble":
        return CalibratedModel(DeepEnsemble([trained_cnn(0), trained_cnn(1)])).fit(*CALIBRATION)
    if case == "sigmoid":
        model = CalibratedModel(small_cnn(activation="sigmoid", n_outputs=1), method="isotonic")
        return model.fit(CALIBRATION.x, CALIBRATION.y > 4)
    if case == "preprocess":
        steps = keras.Sequential([layers.RandomFlip(), layers.Rescaling(0.5)])
        return CalibratedModel(trained_cnn(), preprocess=steps).fit(*CALIBRATION)
    if case == "saturated":
        # The last step hides the softmax from the graph, so its zeros reach the calibrator.
        steps = [small_cnn(activation=None), layers.Rescaling(300), layers.Softmax(), layers.ReLU()]
        network = keras.Sequential([keras.Input((8, 8, 1)), *steps])
        steps[0].set_weights(trained_cnn().get_weights())
        return CalibratedModel(network).fit(*CALIBRATION)
    if case.startswith("reclassifying"):
        labels = FEW_LABELS if "labels" in case else None
        return fitted("feature_aware").adapted_to(SHIFTED, labels, reclassify=True)
    if case.startswith("adapted"):
        return fitted(case.split()[1]).adapted_to(SHIFTED)
    if case == "set temperatures":
        return calibrated_cnn(SurrogateCalibration(per_set="temperature"))
    model = calibrated_cnn(case)
    return with_pixel_strength(model, 2.0) if case == "shift_aware" else model


def assert_matches(calibrated, proba, confidence):
    np.testing.assert_allclose(proba, calibrated.predict(X), atol=1e-4)
    np.testing.assert_allclose(confidence, calibrated.predict_confidence(X), atol=1e-4)


def run_saved_model(path):
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))  # kept, since it owns the variables
    return loaded.serve(X)


def run_litert(path, x=X):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    outputs = runner(**{next(iter(runner.get_input_details())): x})
    return [outputs[name] for name in ("probabilities", "confidence", "flag") if name in outputs]


def run_onnx(path, x=X):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})


RUNTIMES = {
    "saved_model": ("model", run_saved_model),
    "litert": ("model.tflite", run_litert),
    "onnx": ("model.onnx", run_onnx),
}


# A SavedModel runs TensorFlow's own ops, so no calibrator can fail there alone.
@pytest.mark.parametrize(
    ("case", "format"),
    [*product(CASES, ["litert", "onnx"]), *product(RECLASSIFYING, ["saved_model"])],
)
def test_export(case, format, tmp_path):
    name, run = RUNTIMES[format]
    fitted(case).export(tmp_path / name, format=format, with_confidence=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_matches(fitted(case), *run(tmp_path / name))


@pytest.mark.parametrize("format", RUNTIMES)
def test_an_export_gives_the_class_mix_and_the_flag(format, tmp_path):
    model = fitted("sigmoid").for_class_mix(0.1)
    model = model.with_operating_point(CALIBRATION.x, CALIBRATION.y > 4, sensitivity=0.5)
    name, run = RUNTIMES[format]
    model.export(tmp_path / name, format, with_confidence=True)
    *outputs, flags = run(tmp_path / name)
    assert_matches(model, *outputs)
    assert 0 < np.mean(flags) < 1 and (np.asarray(flags) == model.predict_flag(X)).all()


def test_the_reclassifying_cases_change_classes_and_keep_the_given_labels():
    own = np.argmax(trained_cnn()(X), axis=1)
    alone, helped = (fitted(case).predict(X).argmax(axis=1) for case in RECLASSIFYING)
    assert (alone != own).any() and (helped != own)[:-4].any()
    assert helped[-4:].tolist() == FEW_LABELS[16:20].tolist()


class Dimming(layers.Layer):
    def call(self, x):
        return x * 0.9


@pytest.mark.portable
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_either_backend_exports_a_look_up_and_a_layer_of_ones_own(format, tmp_path):
    network = keras.Sequential([keras.Input((8, 8, 1)), Dimming(), trained_cnn()])
    model = CalibratedModel(network, method="isotonic").fit(*CALIBRATION)
    name, run = RUNTIMES[format]
    model.export(tmp_path / name, format, with_confidence=True)
    assert_matches(model, *run(tmp_path / name))


def test_keras_files_load_where_est_cert_cannot_be_imported(tmp_path):
    for case in RECLASSIFYING + MORE_CASES:
        fitted(case).export(tmp_path / f"{case}.keras", with_confidence=True)
    for case in {*CASES} - {*RECLASSIFYING}:  # test_export puts these through the export's checks
        fitted(case).to_keras(with_confidence=True).save(tmp_path / f"{case}.keras")
    np.save(tmp_path / "x.npy", X)
    script = """
import pathlib, sys
sys.modules["est_cert"] = None
import keras, numpy as np
for path in pathlib.Path().glob("*.keras"):
    np.savez(path.stem, *keras.saving.load_model(path)(np.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for case in CASES + MORE_CASES:
        assert_matches(fitted(case), *np.load(tmp_path / f"{case}.npz").values())


@pytest.mark.portable
def test_the_temperature_is_a_layer_on_the_logits():
    calibrated = fitted("temperature")
    model = calibrated.to_keras()
    assert model.get_layer("temperature").scale == 1 / calibrated.calibrator_.temperature_
    np.testing.assert_allclose(model.predict(X, verbose=0), calibrated.predict(X), atol=1e-6)


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_pixel_statistics_of_colour_images_survive_export(format, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (4, 11, 14, 3)).astype("float32")
    images = keras.Input(x.shape[1:])
    statistics = statistics_with(keras.ops, images, (-1, 1))
    model = keras.Model(images, layers.Identity(name="probabilities")(statistics))
    name, run = RUNTIMES[format]
    convert(to_litert if format == "litert" else to_onnx, model, x.shape[1:], tmp_path / name)
    np.testing.assert_allclose(run(tmp_path / name, x)[0], pixel_statistics(x, (-1, 1)), atol=1e-4)


def test_a_saved_model_replaces_only_another_and_keeps_augmentation_off(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        fitted("preprocess").export(tmp_path, format="saved_model")
    for case in ("temperature", "preprocess"):
        fitted(case).export(tmp_path / "model", format="saved_model")
    expected = fitted("preprocess").predict(X)
    np.testing.assert_allclose(run_saved_model(tmp_path / "model"), expected, atol=1e-5)


def test_what_cannot_be_exported_says_why(tmp_path):
    sampled = CalibratedModel(MCDropout(trained_cnn(), n_samples=2)).fit(*CALIBRATION)
    with pytest.raises(ValueError, match="MCDropout can't be exported: it draws"):
        sampled.to_keras()
    with pytest.raises(ValueError, match="not a stock Keras layer"):
        CalibratedModel(trained_cnn(variational=True)).fit(*CALIBRATION).to_keras()
    with pytest.raises(ValueError, match=r"must end in \.tflite"):
        fitted("temperature").export(tmp_path / "model.bin", format="litert")


def test_an_op_that_onnx_lacks_is_an_error_and_leaves_no_file(tmp_path):
    images = keras.Input((8, 8, 1))
    network = keras.Model(images, trained_cnn()(keras.ops.erfinv(images / 256)))
    with pytest.raises(ValueError, match="can't be exported to ONNX.*Erfinv"):
        CalibratedModel(network).fit(*CALIBRATION).export(tmp_path / "model.onnx", "onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", [*CASES, *MORE_CASES, "adapted feature_aware"])
def test_a_batch_with_as_many_images_as_classes_is_no_different(case):
    model = fitted(case).to_keras()
    x = X[-max(2, model.output_shape[1]) :]
    np.testing.assert_allclose(model(x), fitted(case).predict(x), atol=1e-4)
    # Whatever this Keras does, no sum may be one that Keras 3.13 would take for a bias.
    for step in (one for one in model.operations if type(one).__name__ == "Add"):
        first, second = step._inbound_nodes[0].arguments.args
        if isinstance(second, keras.KerasTensor) and second.shape[-1] == 1:
            assert getattr(first, "shape", ())[-1:] in ((), (1,))
