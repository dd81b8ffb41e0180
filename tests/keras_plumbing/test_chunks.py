import keras
import numpy as np
import pytest
import tensorflow as tf

from est_cert._keras._running.chunks import read_chunks, read_weighted_chunks

X, Y = np.arange(23.0)[:, None] * np.ones(4), np.arange(23)

slices = tf.data.Dataset.from_tensor_slices


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return X[3 * index : 3 * index + 3], Y[3 * index : 3 * index + 3], None


@pytest.mark.parametrize(
    "source",
    [
        lambda: (X, Y),
        lambda: (tf.constant(X), list(Y)),
        lambda: (Batches(), None),
        lambda: (slices({"image": X, "label": Y, "id": -Y}).batch(4), None),
        lambda: (slices(({"input_layer": X}, {"head": Y})).batch(4), None),
        lambda: (slices((X, Y)).shuffle(23).batch(12), None),
    ],
)
def test_every_source_gives_full_chunks_with_their_own_labels(source, monkeypatch):
    monkeypatch.setattr("est_cert._keras._running.chunks.CHUNK_VALUES", 20)
    chunks = list(read_chunks(*source(), labelled=True))
    assert [len(images) for images, _ in chunks] == [5, 5, 5, 5, 3]
    assert all((images[:, 0] == labels).all() for images, labels in chunks)
    assert sorted(np.concatenate([labels for _, labels in chunks])) == list(Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, None, "Labels are needed"),
        (X, Y[:5], "differ in length"),
        (X[:0], Y[:0], "no rows"),
        ((X, Y), None, "got a tuple"),
        (Batches(), Y, "leave y out"),
        (slices({"photo": X, "label": Y}).batch(4), None, "photo.* must name its images"),
        (slices({"image": X}).batch(4), None, "Labels are needed"),
        (slices((X, Y, Y)).batch(4), None, "has weights"),
        (slices((X, Y, -Y)).batch(4), None, "not negative"),
        (slices((X, Y)), None, "must be batched"),
        (slices((X, Y)).batch(4).repeat(), None, "never ends"),
        (slices((X, Y)).batch(4).take(0), None, "no images"),
    ],
)
def test_bad_sources_are_explained(x, y, message):
    with pytest.raises(ValueError, match=message):
        list(read_chunks(x, y, labelled=True))


def test_weights_stay_with_their_images(monkeypatch):
    monkeypatch.setattr("est_cert._keras._running.chunks.CHUNK_VALUES", 20)
    data = slices({"images": X, "labels": Y, "sample_weight": Y / 2}).shuffle(23).batch(7)
    chunks = list(read_weighted_chunks(data, labelled=True))
    assert len(chunks) == 5
    assert all((images[:, 0] == 2 * weights).all() for images, _, weights in chunks)
