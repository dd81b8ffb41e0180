"""Exports of awkward models, and classifiers that come as SavedModel, ONNX or LiteRT files."""

import keras
import numpy as np
import onnx.parser
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax

import est_cert
from est_cert import CalibratedModel
from est_cert._keras.seeding import seeded
from est_cert.model import UserJob
from est_cert.model._export import _formats
from est_cert.model._export._deployment import portable
from tests.runtimes import FILE_NAMES, run_export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIXELS = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
X = PIXELS.astype("float32")


def network(activation="softmax", n_outputs=3, dtype="float32", first=()):
    with seeded(0):
        return keras.Sequential(
            [
                keras.Input((8, 8, 3)),
                *first,
                layers.Rescaling(1 / 64, -2, dtype=dtype),
                layers.Conv2D(4, 3, activation="gelu", dtype=dtype),
                layers.BatchNormalization(dtype=dtype),
                layers.Flatten(dtype=dtype),
                layers.Dropout(0.1, dtype=dtype),
                layers.Dense(n_outputs, activation, dtype=dtype),
            ]
        )


def labels_for(model):
    scores = np.asarray(model(X), np.float32)
    y = scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0.5).astype(int)
    y[::5] = y[::5] == 0
    return y


HEADS = [("softmax", 3, "mixed_float16"), ("sigmoid", 1, "mixed_bfloat16"), (None, 3, "float32")]


@pytest.mark.parametrize("format", FILE_NAMES)
@pytest.mark.parametrize(("activation", "n_outputs", "dtype"), HEADS)
def test_an_export_has_named_outputs_and_classes(activation, n_outputs, dtype, format, tmp_path):
    inner = network(activation, n_outputs, dtype, [layers.Resizing(6, 10, "bicubic")])
    names = ["caf\u00e9", "two\nlines", "=3"][: max(2, n_outputs)]
    model = CalibratedModel(inner, from_logits=not activation, class_names=names)
    model.fit(X, labels_for(inner)).export(path := tmp_path / FILE_NAMES[format], format, True)
    expected = {"probabilities": model.predict(X), "confidence": model.predict_confidence(X)}
    tolerance = 1e-4 if dtype == "float32" else 0.03
    for size in (1, 60):
        outputs, classes = run_export(path, format, X[:size])
        assert (classes, set(outputs)) == (names, set(expected))
        for name, wanted in expected.items():
            assert outputs[name].shape == wanted[:size].shape
            np.testing.assert_allclose(outputs[name], wanted[:size], atol=tolerance)
    assert inner.layers[-1].dtype_policy.name == dtype


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "lanczos3", "crop_to_aspect_ratio": True},
        {"antialias": True, "pad_to_aspect_ratio": True},
    ],
)
def test_matrices_resize_as_the_layer_does(options):
    resizing = layers.Resizing(5, 11, **options)
    assert portable(resizing) is not resizing
    np.testing.assert_allclose(portable(resizing)(X[:, 1:]), resizing(X[:, 1:]), atol=1e-3)


def first_row_for_all(proba):
    return proba[[0] * len(proba)]


def every_tenth_row_off(proba):
    return proba + 0.01 * (np.arange(len(proba)) % 10 == 9)[:, None]


def one_class_changed(proba):
    is_hit = np.isclose(proba.max(axis=1), one_class_changed.surest, rtol=1e-6)
    return np.where(is_hit[:, None], np.roll(proba, 1, axis=1), proba)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (first_row_for_all, "away from predict"),
        (every_tenth_row_off, "0.01 away from predict's, on 16 of 256"),
        (one_class_changed, "another class than predict for 1 of 256"),
    ],
)
def test_an_export_that_disagrees_on_a_few_images_is_not_kept(
    spoil, message, tmp_path, monkeypatch
):
    def write_wrongly(model, shape, path, names):
        path.write_text("")
        spoil.surest = np.max(model(_formats.trial_images(shape, (0, 255))))
        return lambda images: {"probabilities": spoil(np.asarray(model(images)))}

    monkeypatch.setitem(_formats._WRITERS, "litert", write_wrongly)
    model = CalibratedModel(inner := network()).fit(X, labels_for(inner))
    with pytest.raises(ValueError, match=f"to LiteRT: in batches of 16.*{message}"):
        model.export(tmp_path / "m.tflite", "litert")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "format"), [("lora", "keras"), ("int8", "litert"), ("lora int8", "onnx")]
)
def test_lora_and_int8_layers_are_run_saved_and_exported_as_they_predict(changes, format, tmp_path):
    inner, rng = (
        network(first=[layers.Conv2D(3, 1, kernel_initializer="ones")]),
        np.random.default_rng(0),
    )
    for layer in (inner.layers[2], inner.layers[-1]) if "lora" in changes else ():
        layer.enable_lora(2, lora_alpha=3)
        layer.lora_kernel_b.assign(rng.normal(0, 0.1, layer.lora_kernel_b.shape))
    inner.layers[-1].bias.assign([1.0, 0.0, -1.0])
    if "int8" in changes:
        inner.layers[-1].quantize("int8")
    model = CalibratedModel(inner).fit(X, labels_for(inner))
    own = softmax(np.log(inner(X)) / model.calibrator_.temperature_, axis=1)
    np.testing.assert_allclose(model.predict(X), own, atol=1e-4)
    model.save(tmp_path / "m.estcert")
    tolerance = 0.03 if "int8" in changes else 1e-4
    np.testing.assert_allclose(
        est_cert.load(tmp_path / "m.estcert").predict(X), own, atol=tolerance
    )
    model.export(path := tmp_path / FILE_NAMES[format], format)
    np.testing.assert_allclose(run_export(path, format, X)[0]["probabilities"], own, atol=tolerance)


def linear(activation=None, *first):
    with seeded(0):
        steps = [*first, layers.Flatten(), layers.Dropout(0.1), layers.Dense(3, activation)]
        return keras.Sequential([keras.Input((8, 8, 3)), *steps])


def write_quantized(model, path, x=X, dtype=tf.int8):
    model.export(folder := str(path.with_name("source")), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in x)
    converter.inference_input_type = converter.inference_output_type = dtype
    path.write_bytes(converter.convert())


def write_channels_first(model, path):
    images = keras.Input(batch_shape=(7, 3, 8, 8))
    turned = keras.Model(images, model(layers.Permute((2, 3, 1))(images)))
    turned(np.zeros((7, 3, 8, 8), "float32"))
    turned.export(str(path), "onnx", input_signature=[tf.TensorSpec((7, 3, 8, 8))], verbose=False)


@pytest.mark.parametrize(
    ("name", "write", "activation", "tolerance"),
    [
        ("m", lambda model, path: model.export(str(path), verbose=False), None, 1e-4),
        ("m.onnx", write_channels_first, None, 1e-4),
        ("m.tflite", write_quantized, "softmax", 0.05),
    ],
)
def test_a_file_of_another_runtime_is_calibrated(name, write, activation, tolerance, tmp_path):
    inner = linear(activation, layers.Rescaling(1 / 128, -1))
    write(inner, tmp_path / name)
    y, options = labels_for(inner), {"from_logits": not activation}
    job = UserJob.open(tmp_path / name, (PIXELS, y), **options)
    CalibratedModel(job.model, **options).fit(PIXELS, y).save(tmp_path / "m.estcert")
    (tmp_path / name).rename(tmp_path / "gone")
    loaded, expected = est_cert.load(tmp_path / "m.estcert"), CalibratedModel(inner, **options)
    np.testing.assert_allclose(loaded.predict(X), expected.fit(X, y).predict(X), atol=tolerance)
    with pytest.raises(ValueError, match="can't be exported: it came as"):
        loaded.export(tmp_path / "out.keras")


@pytest.mark.parametrize(
    ("gain", "offset", "scales"),
    [(1 / 255, 0, ["0-1", "0-255", None]), (1 / 127.5, -1, ["signed"]), (1 / 80, -0.4, [None])],
)
def test_a_uint8_input_gets_the_bytes_that_its_scale_asks_for(gain, offset, scales, tmp_path):
    inner, scaled = linear(), X * gain + offset
    write_quantized(inner, tmp_path / "m.tflite", scaled, tf.uint8)
    data = PIXELS, np.argmax(inner(scaled), axis=1)
    for scale in scales:
        job = UserJob.open(tmp_path / "m.tflite", data, pixel_scale=scale, from_logits=True)
        job.model.save(tmp_path / "m.estcert")
        assert est_cert.load(tmp_path / "m.estcert").takes_bytes == job.model.takes_bytes
        np.testing.assert_allclose(job.scorer.scores(PIXELS), inner(scaled), atol=0.06)


KERNEL = np.random.default_rng(0).normal(0, 0.1, (3, 3)).astype("float32")


def open_onnx(folder, axes, outputs, pixels=PIXELS, turn="Identity", **options):
    """A classifier of the mean colour, with outputs as converters of classifiers write them."""
    kernel = ", ".join(map(str, KERNEL.ravel()))
    whole = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 14, "ai.onnx.ml": 1]>
        net (float[n, {axes}] pixels) => ({outputs})
        <float[3, 3, 1, 1] kernel = {{{kernel}}}, int64[1] k = {{3}}> {{
            turned = {turn}(pixels)
            maps = Conv(turned, kernel)
            pooled = GlobalAveragePool(maps)
            logits = Flatten(pooled)
            out = Softmax(logits)
            class_probs = Identity(out)
            embedding = Relu(logits)
            label = ArgMax<axis = 1, keepdims = 0>(out)
            top_scores, top_classes = TopK(out, k)
            zipped = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(out)
        }}""")
    onnx.save(whole, folder / "m.onnx")
    logits = np.broadcast_to(pixels, PIXELS.shape).mean(axis=(1, 2)) @ KERNEL.T
    data = pixels, logits.argmax(axis=1)
    job = UserJob.open(folder / "m.onnx", data, pixel_scale="0-255", **options)
    return job.scorer.scores(pixels), logits


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., :1]], ids=["rgb", "grey"])
@pytest.mark.parametrize(
    ("axes", "turn"),
    [("c, h, w", "Identity"), ("c, 8, 8", "Identity"), ("h, w, c", "Transpose<perm = [0,3,1,2]>")],
)
def test_onnx_channels_are_found_where_the_file_leaves_them_open(axes, turn, pixels, tmp_path):
    found, logits = open_onnx(tmp_path, axes, "float[n, 3] logits", pixels, turn, from_logits=True)
    np.testing.assert_allclose(found, logits, atol=1e-3)


@pytest.mark.parametrize(
    "outputs",
    [
        "int64[n] label, float[n, 3] out",
        "int64[n] label, seq(map(string, float)) zipped",
        "float[n, 3] embedding, float[n, 3] logits, float[n, 3] class_probs",
    ],
)
def test_onnx_scores_are_found_among_other_outputs(outputs, tmp_path):
    options = {"from_logits": "logits" in outputs}
    found, logits = open_onnx(tmp_path, "3, 8, 8", outputs, **options)
    np.testing.assert_allclose(
        found, logits if any(options.values()) else softmax(logits, 1), atol=1e-4
    )


@pytest.mark.parametrize(
    ("axes", "outputs", "message"),
    [
        ("3, 8, 8", "int64[n] label", "one row of scores.*label .int64"),
        ("3, 8, 8", "float[n, 3] out, float[n, 3] embedding", "name it 'probabilities'"),
        ("3, 8, 8", "float[n, 3] top_scores, int64[n, 3] top_classes", "one row of scores"),
        ("h, w, 3", "float[n, 3] out", r"can't be run on images of shape \(8, 8, 3\)"),
    ],
)
def test_an_onnx_file_that_gives_no_clear_scores_says_so(axes, outputs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_onnx(tmp_path, axes, outputs)


@pytest.mark.portable
def test_either_backends_saved_model_is_run_with_its_batch_norm(tmp_path):
    model = CalibratedModel(inner := network(), method="isotonic").fit(X, y := labels_for(inner))
    model.export(tmp_path / "m", "saved_model", with_confidence=True)
    job = UserJob.open(tmp_path / "m", (PIXELS, y), pixel_scale="0-255")
    new = 255 - X  # the fit's own images lie on the ends of its steep steps, where rounding tells
    np.testing.assert_allclose(job.scorer.scores(new), model.predict(new), atol=1e-5)


@pytest.mark.parametrize("op", ["threefry", "mine"])
def test_a_jax_module_that_does_more_than_compute_is_refused(op, tmp_path):
    import jax
    from jax.experimental import jax2tf

    def serve(x):
        if op == "threefry":
            return x[:, 0, 0] + jax.random.normal(jax.random.key(0), (1, 3))
        return jax.ffi.ffi_call(op, jax.ShapeDtypeStruct((1, 3), x.dtype))(x)

    unchecked = [jax.export.DisabledSafetyCheck.custom_call(op)]
    serve = jax2tf.convert(
        serve, with_gradient=False, native_serialization_disabled_checks=unchecked
    )
    module = tf.Module()
    module.serve = tf.function(serve, [tf.TensorSpec((1, 8, 8, 3))], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(tmp_path / "m"), module.serve, options)
    with pytest.raises(ValueError, match=f"the op {op}, which is random or does more"):
        UserJob.open(tmp_path / "m", (PIXELS, np.arange(60) % 3))


def test_a_saved_model_that_reads_files_is_refused(tmp_path):
    (tmp_path / "gain").write_text("2")
    module = tf.Module()
    module.serve = tf.function(
        lambda x: x[:, 0, 0] * tf.strings.to_number(tf.io.read_file(str(tmp_path / "gain"))),
        input_signature=[tf.TensorSpec((None, 8, 8, 3))],
    )
    tf.saved_model.save(module, str(tmp_path / "m"), module.serve)
    with pytest.raises(ValueError, match="ReadFile"):
        UserJob.open(tmp_path / "m", (PIXELS, np.arange(60) % 3))


def test_save_refuses_a_saved_model_inside_a_layer(tmp_path):
    network().export(folder := str(tmp_path / "m"), verbose=False)
    images = keras.Input((8, 8, 3))
    model = CalibratedModel(keras.Model(images, layers.TFSMLayer(folder)(images)))
    with pytest.raises(ValueError, match="can't be saved.*SavedModel's own folder"):
        model.fit(X, labels_for(network())).save(tmp_path / "m.estcert")
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
