import keras
import numpy as np
import pytest
import tensorflow as tf

from est_cert._keras.chunks import read_chunks

X, Y = np.arange(23.0)[:, None] * np.ones(4), np.arange(23)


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
        lambda: (tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(23).batch(12), None),
    ],
)
def test_every_source_gives_full_chunks_with_their_own_labels(source, monkeypatch):
    monkeypatch.setattr("est_cert._keras.chunks.CHUNK_VALUES", 20)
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
        (tf.data.Dataset.from_tensor_slices((X, Y)), None, "must be batched"),
        (tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).repeat(), None, "never ends"),
        (tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).take(0), None, "no images"),
    ],
)
def test_bad_sources_are_explained(x, y, message):
    with pytest.raises(ValueError, match=message):
        list(read_chunks(x, y, labelled=True))
