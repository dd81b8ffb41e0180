"""The everyday jobs beside what each can't do without, as medians of ratios."""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import softmax
from sklearn.datasets import load_sample_images

import est_cert
from est_cert._keras._loading.runtimes import start_litert
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.inference import Inference
from est_cert.calibration import FeatureAwareCalibration
from est_cert.cli import main
from est_cert.data import open_images, read_predictions
from est_cert.model._export._formats import to_litert
from est_cert.networks import resnet20
from scripts.benchmarks.passes import time_and_passes
from scripts.benchmarks.timing import (
    Work,
    agreement,
    clustered_features,
    median_round,
    peak_megabytes,
    report,
    timed,
)

N_CLASSES = 10


def compare(work: str, peer: str, ours: Work, theirs: Work, check: str, rounds: int = 3) -> None:
    times = median_round(lambda: (timed(ours), timed(theirs)), rounds)
    report(work, peer, *times, check, cost=True)


def run(line: str) -> None:
    """A command, in this process: so without the import of Keras, which would flatter a ratio."""
    with contextlib.redirect_stderr(said := io.StringIO()), contextlib.redirect_stdout(said):
        assert main(line.split()) == 0, said.getvalue()


def crops(n_images: int, size: tuple[int, int], seed: int = 0) -> np.ndarray:
    rng, photos = np.random.default_rng(seed), [*map(Image.fromarray, load_sample_images().images)]
    corners, sides = rng.integers((440, 227), size=(n_images, 2)), rng.integers(60, 200, n_images)
    boxes = np.c_[corners, corners + sides[:, None]].tolist()
    return np.array([photos[i % 2].resize(size, box=tuple(box)) for i, box in enumerate(boxes)])


def write_folder(folder: str, x: np.ndarray, y: np.ndarray, suffix: str = "jpg") -> None:
    for label in range(N_CLASSES):
        Path(folder, str(label)).mkdir(parents=True)
    for index, (image, label) in enumerate(zip(x, y)):
        Image.fromarray(image).save(f"{folder}/{label}/{index}.{suffix}", quality=95)


def mobilenet(side: int) -> keras.Model:
    body = keras.applications.MobileNetV2((side, side, 3), 1.0, False, None, pooling="avg")
    head = keras.layers.Dense(N_CLASSES, "softmax")
    return keras.Sequential(
        [keras.Input((side, side, 3)), keras.layers.Rescaling(1 / 255), body, head]
    )


def write_case(name: str, network: keras.Model, n_images: int) -> None:
    """An untrained network that behaves as a trained one, and images of which it gets 82% right."""
    x, rng = crops(n_images, network.input_shape[1:3]), np.random.default_rng(0)
    for layer in network._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(x[:32].astype("float32"), training=True)
    logits = np.log(network.predict(x, verbose=0) + 1e-30)
    logits -= (usual := logits.mean(axis=0))
    head = [layer for layer in network.layers if layer.weights][-1]
    gain = 3 / (logits - logits.mean(axis=1, keepdims=True)).std()
    head.set_weights([gain * head.kernel.numpy(), gain * (head.bias.numpy() - usual)])
    network.save(f"{name}.keras")
    y = np.where(
        rng.random(n_images) < 0.8, logits.argmax(1), rng.integers(N_CLASSES, size=n_images)
    )
    write_folder(name, x, y, "png" if x.shape[1] < 64 else "jpg")


def audit(title: str, network: keras.Model, n_images: int, rounds: int = 3) -> None:
    write_case(name := f"audit{(side := network.input_shape[1])}", network, n_images)
    # Our own traced network is the floor: Keras's predict has a cost for each call.
    some, bare, counts = crops(min(n_images, 1024), (side, side)), Inference([network]), []
    bare.run(some[:64])

    def one_round() -> tuple[float, float]:
        seconds, n_passes = time_and_passes(
            partial(run, f"audit {name}.keras --data {name} --out a")
        )
        counts.append(n_passes)
        return seconds, n_passes * timed(partial(bare.run, some)) / len(some)

    times = median_round(one_round, rounds)
    work = f"`audit`, {title}, {n_images:,} images of {side} px"
    report(work, "its bare passes", *times, f"{counts[0]:,} passes", cost=True)


def new_images(side: int, n_images: int, rounds: int = 3) -> None:
    """The new ones are darker, and so a shift."""
    write_case("old", mobilenet(side), n_images)
    write_folder("new", crops(n_images, (side, side), seed=1) // 2, np.zeros(n_images, int))
    run("calibrate old.keras --data old --calibration feature_aware --out m.estcert")
    for folder in ("old", "new"):
        Path("both").mkdir(exist_ok=True)
        Path("both", folder).symlink_to(Path(folder).absolute())
    size = f"MobileNetV2, {n_images:,} images of {side} px"
    ours = partial(run, "audit old.keras --data old --new-data new/0 --out a")
    predict = partial(run, "predict m.estcert both --out p.csv")
    compare(f"`audit --new-data`, {size} each", "one `predict` of both", ours, predict, "", rounds)
    plain, adapting = (
        partial(run, f"predict m.estcert new --out p.csv {flag}") for flag in ("", "--adapt")
    )
    check = agreement("number of passes", time_and_passes(adapting)[1], n_images, 0)
    compare(f"`predict --adapt`, {size}", "one `predict`", adapting, plain, check, rounds)


def adapted_export(side: int) -> None:
    """Of the model of `new_images`, one image at a time, where the calibrator weighs the most."""
    adapted = est_cert.load("m.estcert").adapted_to("new")
    assert adapted.calibrator_.is_shifted_
    adapted.export("adapted.tflite", "litert", with_confidence=True)
    images = keras.Input((side, side, 3))
    with contextlib.redirect_stdout(io.StringIO()):
        to_litert(keras.Model(images, adapted.model(images)), images.shape[1:], Path("bare.tflite"))
    x = (crops(16, (side, side), seed=2) // 2).astype(np.float32)

    def serving(name: str) -> Work:
        runtime = start_litert(Path(name).read_bytes())
        runtime.run(x[:1])
        return lambda: [runtime.run(image[None]) for image in x]

    ours, bare = serving("adapted.tflite"), serving("bare.tflite")
    found = np.ravel([answer["confidence"] for answer in ours()])
    check = agreement("confidence", found, adapted.predict_confidence(x), 1e-2)
    work = f"An adapted export, MobileNetV2 in LiteRT, {len(x)} images of {side} px, one by one"
    compare(work, "the bare network", ours, bare, check, rounds=15)


def decoding(n_images: int, size: tuple[int, int], suffix: str, side: int) -> None:
    folder = f"decoding{size[0]}"
    write_folder(folder, crops(n_images, size), np.zeros(n_images, int), suffix)

    def ours() -> np.ndarray:
        stream = ImageStream(open_images(folder), (side, side, 3), np.arange(n_images))
        return [stream[index][0][-1].copy() for index in range(len(stream))][-1]

    def theirs() -> np.ndarray:
        batches = keras.utils.image_dataset_from_directory(
            folder, image_size=(side, side), batch_size=64, shuffle=False, verbose=False
        )
        return [images[-1].numpy() for images, _ in batches][-1]

    check = agreement("pixels", ours(), theirs(), 0.02)
    times = median_round(
        lambda: (timed(ours, time.process_time), timed(theirs, time.process_time)), 5
    )
    work = f"Decoding {n_images:,} {suffix.upper()} files of {size[0]}x{size[1]} to {side} px"
    report(work, "Keras's loader, CPU time", *times, check, cost=True)


def table(n_rows: int, n_classes: int, digits: int) -> None:
    rng = np.random.default_rng(0)
    proba = softmax(rng.normal(0, 2, (n_rows, n_classes)), axis=1)
    header = ",".join(["label", *(f"p{k}" for k in range(n_classes))])
    cells, forms = np.c_[proba.argmax(axis=1), proba], ["%d", *[f"%.{digits}f"] * n_classes]
    np.savetxt("table.csv", cells, forms, ",", header=header, comments="")
    ours, theirs = partial(read_predictions, "table.csv"), partial(pd.read_csv, "table.csv")
    check = agreement("scores", ours().y_proba, theirs().to_numpy()[:, 1:], 0)
    work = f"Reading a table of {n_rows:,} x {n_classes:,}, {digits} digits a cell"
    compare(work, "`pandas.read_csv`", ours, theirs, check, rounds=9)


def adapting(n_rows: int, n_classes: int, width: int) -> None:
    features, y = clustered_features(n_rows + (n_fit := 5 * n_classes), width, n_classes)
    head = np.stack([features[y == label].mean(axis=0) for label in range(n_classes)], axis=1)
    old, new = np.split(features, [n_fit])
    fitted = FeatureAwareCalibration(from_logits=True).fit(old @ head, y[:n_fit], features=old)
    new += head[:, 0] + 0.5  # a shift
    ours = partial(fitted.adapted_to, new @ head, features=new)
    work = f"`adapted_to`, {n_rows:,} rows of {n_classes:,} classes and {width} features"
    check = f"peak {peak_megabytes(ours):.0f} MB"
    compare(work, "one product of the features and the head", ours, lambda: new @ head, check)


def refusing() -> None:
    def python(*arguments: str) -> Work:
        return partial(subprocess.run, [sys.executable, *arguments], capture_output=True)

    ours = python(
        "-X", "importtime", "-m", "est_cert.cli", "audit", "no.keras", "--data=.", "--out=a"
    )
    assert (done := ours()).returncode == 2 and b" keras\n" not in done.stderr
    keras_alone = python("-c", "import keras")
    compare("Refusing a wrong path", "`import keras`", ours, keras_alone, "Keras is not imported")


if __name__ == "__main__":
    refusing()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        table(100_000, 10, 4)
        table(100_000, 10, 17)
        table(5000, 1000, 6)
        decoding(1000, (32, 32), "png", 32)
        decoding(500, (160, 160), "jpg", 160)
        decoding(200, (500, 375), "jpg", 224)
        adapting(20_000, 1000, 512)
        audit("ResNet-20", resnet20((32, 32, 3), N_CLASSES, seed=0), 1500)
        audit("MobileNetV2", mobilenet(224), 64)
        new_images(128, 500)
        adapted_export(128)
