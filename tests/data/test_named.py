import gzip
import hashlib
import http.client
import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from est_cert.data import _downloads, load_dataset, load_splits, read_published_corruption


@pytest.fixture
def numbered(tmp_path, monkeypatch):
    """A local 'mnist' in which each image shows its own number."""
    x = np.broadcast_to(np.arange(100, dtype=np.uint8)[:, None, None], (100, 8, 8))
    y = np.arange(100) % 10
    np.savez(tmp_path / "mnist.npz", x_train=x[:70], y_train=y[:70], x_test=x[70:], y_test=y[70:])
    monkeypatch.setenv("EST_CERT_DATA", str(tmp_path))


@pytest.mark.filterwarnings("ignore:The local copy")
@pytest.mark.parametrize("test_size", [10, 60])
def test_splits_are_seeded_and_never_overlap(numbered, test_size):
    def numbers(seed):
        splits = load_splits("mnist", test_size=test_size, calibration_size=15, seed=seed)
        parts = (splits.train, splits.calibration, splits.test)
        assert all((part.x[:, 0, 0, 0] % 10 == part.y).all() for part in parts)
        found = np.concatenate([part.x[:, 0, 0, 0] for part in parts]).astype(int)
        assert (found[-15 - test_size :] - 70 == splits.held_out_rows).all()
        return found.tolist()

    assert sorted(numbers(0)) == list(range(100))
    assert numbers(0) == numbers(0) != numbers(1)
    assert min(numbers(0)[-10:]) >= 70


def test_a_partial_copy_and_too_large_sizes_are_reported(numbered):
    with (
        pytest.warns(UserWarning, match="100 of 70,000"),
        pytest.raises(ValueError, match="too few"),
    ):
        load_splits("mnist", train_size=99)


def test_real_mnist(data_folder):
    splits = load_splits("mnist", train_size=900, test_size=40_000)
    assert (splits.test.x.shape, splits.num_classes) == ((40_000, 28, 28, 1), 10)


@pytest.mark.filterwarnings("ignore:The local copy")
def test_downloads_are_decoded_and_cached(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    grey, labels = pixels[..., 0], np.uint8([3, 7])

    def served(url, md5):
        if "cifar" not in url:
            array = grey if "images" in url else labels
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            return gzip.compress(header + array.tobytes())
        records = np.c_[labels, pixels.transpose(0, 3, 1, 2).reshape(2, -1)].tobytes()
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for name in ("data_batch_1.bin", "test_batch.bin"):
                entry = tarfile.TarInfo(name)
                entry.size = len(records)
                archive.addfile(entry, io.BytesIO(records))
        return packed.getvalue()

    monkeypatch.delenv("EST_CERT_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for fetch in (served, None):
        monkeypatch.setattr(_downloads, "fetch", fetch)
        for name, expected in (("fashion_mnist", grey[..., None]), ("cifar10", pixels)):
            for part in load_dataset(name):
                assert (part.x == expected).all()
                assert part.y.tolist() == [3, 7]


def test_a_download_must_match_its_checksum(tmp_path):
    (file := tmp_path / "part").write_bytes(b"digits")
    assert _downloads.fetch(file.as_uri(), hashlib.md5(b"digits").hexdigest()) == b"digits"
    with pytest.raises(OSError, match="checksum"):
        _downloads.fetch(file.as_uri(), "0")


def test_the_published_layouts(tmp_path):
    x = np.broadcast_to(np.arange(15, dtype=np.uint8)[:, None, None, None], (15, 8, 8, 3))
    np.save(tmp_path / "fog.npy", x)
    np.save(tmp_path / "labels.npy", np.tile([4, 5, 6], 5))
    found = read_published_corruption(tmp_path, "fog", 2, rows=[2, 0])
    assert (found.x[:, 0, 0, 0].tolist(), found.y.tolist()) == ([5, 3], [6, 4])

    for shade, name in ((10, "n01"), (20, "n02")):
        (folder := tmp_path / "weather" / "snow" / "3" / name).mkdir(parents=True)
        Image.new("L", (8, 8), shade).save(folder / "a.JPEG")
    found = read_published_corruption(tmp_path, "snow", 3)
    assert (found.x[:, 0, 0, 2].tolist(), found.y.tolist()) == ([10, 20], [0, 1])
    with pytest.raises(FileNotFoundError, match="frost"):
        read_published_corruption(tmp_path, "frost", 1)


def test_a_download_that_is_cut_short_is_named(monkeypatch):
    def cut_short(*_, **__):
        raise http.client.IncompleteRead(b"the start", 1000)

    monkeypatch.setattr("urllib.request.urlopen", cut_short)
    with pytest.raises(OSError, match="some.gz was cut short"):
        _downloads.fetch("some.gz", "0")
