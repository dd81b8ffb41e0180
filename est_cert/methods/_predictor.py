"""What the predictors share."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import keras
import numpy as np

from est_cert._base.arguments import check_count
from est_cert._base.blocks import row_blocks
from est_cert._base.files import PathLike
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved, save
from est_cert._keras._graph.layers import Shape
from est_cert._keras._running.checks import check_claimed_logits, checked_probabilities
from est_cert._keras._running.chunks import MAX_CHUNK_ROWS, Images, read_chunks
from est_cert._keras._running.scorer import Sampler
from est_cert.metrics import predictive_entropy

SAMPLER_FIELDS = ("model", "n_samples", "seed", "from_logits", "batch_size")


class Predictor(Saved):
    """Averages the probabilities of ``n_samples`` fixed versions of a network.

    ``x`` is an array, a ``tf.data.Dataset`` or a ``keras.utils.PyDataset``. An image gets the
    same result in every call, whatever else is in its batch. Threads may share a predictor; they
    take turns.

    Parameters
    ----------
    image_shape : tuple or None
        The shape of one image, if the network states it.
    n_samples : int
        How many versions of the network are averaged.
    from_logits : bool
        Whether the model gives logits.
    batch_size : int or None
        Images in each forward pass. None suits the device. It is halved if memory runs out.

    Attributes
    ----------
    networks : sequence of keras.Model
        The models that it runs. Features are read from the first.
    is_average : bool
        False for a single network, whose `scores` are its own: logits or sigmoids, if it has those.

    Examples
    --------
    >>> from est_cert.methods import MCDropout
    >>> from est_cert.networks import mlp
    >>> isinstance(MCDropout(mlp((8, 8), 3, dropout_rate=0.1)), Predictor)
    True
    """

    networks: Sequence[keras.Model] = ()
    is_average = True
    _rows_at_once = MAX_CHUNK_ROWS
    _why_no_graph = "it draws its samples while it predicts, which stock layers can't repeat"

    def __init__(
        self, image_shape: Shape | None, n_samples: int, from_logits: bool, batch_size: int | None
    ) -> None:
        self.image_shape = image_shape
        self.n_samples = check_count("n_samples", n_samples)
        self.from_logits = bool(from_logits)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        # Drawing a sample sets weights or a random stream, which no other thread may then move.
        self._one_at_a_time = threading.RLock()

    def predict(self, x: Images) -> np.ndarray:
        """The mean probabilities. Memory doesn't grow with the sample count.

        Parameters
        ----------
        x : array of shape (N, ...), tf.data.Dataset or keras.utils.PyDataset
            Images, on the scale that the network takes.

        Returns
        -------
        float32 array of shape (N, K)
        """
        return np.concatenate(self._map(self._mean, x)).astype(np.float32)

    def predict_samples(self, x: Images) -> np.ndarray:
        """Every sample's probabilities.

        Parameters
        ----------
        x : array of shape (N, ...), tf.data.Dataset or keras.utils.PyDataset
            Images, on the scale that the network takes.

        Returns
        -------
        array of shape (S, N, K)
            S is ``n_samples``.
        """
        chunks = self._map(lambda images: np.concatenate(list(self._proba(images))), x)
        return np.concatenate(chunks, axis=1)

    def predict_entropy(self, x: Images) -> np.ndarray:
        """The entropy of `predict`: all the uncertainty.

        Parameters
        ----------
        x : array of shape (N, ...), tf.data.Dataset or keras.utils.PyDataset
            Images, on the scale that the network takes.

        Returns
        -------
        array of shape (N,)
            In nats.
        """
        return predictive_entropy(self.predict(x))

    def predict_mutual_information(self, x: Images) -> np.ndarray:
        """The part of the entropy that comes from the samples disagreeing.

        Parameters
        ----------
        x : array of shape (N, ...), tf.data.Dataset or keras.utils.PyDataset
            Images, on the scale that the network takes.

        Returns
        -------
        array of shape (N,)
            In nats.
        """
        return np.concatenate(self._map(self._mutual_information, x))

    def scores(self, x: Images) -> np.ndarray:
        """What a calibrator reads: `predict`, unless ``is_average`` is False.

        Parameters
        ----------
        x : array of shape (N, ...), tf.data.Dataset or keras.utils.PyDataset
            Images, on the scale that the network takes.

        Returns
        -------
        array of shape (N, K)
        """
        if self.is_average:
            return self.predict(x)
        # A detour through probabilities would round large logits.
        return np.concatenate(self._map(lambda images: next(self._draws(images))[0], x))

    def to_graph(self, run: Callable[[keras.Model, str], keras.KerasTensor]) -> keras.KerasTensor:
        """`scores` in stock Keras ops, for an export. Only a `DeepEnsemble` can give that.

        Parameters
        ----------
        run : callable
            From one of ``networks``, and a name for it, to its rows of outputs.

        Returns
        -------
        KerasTensor of shape (N, K)
        """
        return self._graph(run)

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` reads.

        Parameters
        ----------
        path : path
            An old file there survives a failed write.
        """
        save(path, self)

    def _draws(self, images: np.ndarray) -> Iterator[np.ndarray]:
        """The network's outputs, in groups of shape (some samples, rows, K)."""
        raise NotImplementedError

    def _graph(self, run: Callable[[keras.Model, str], keras.KerasTensor]) -> keras.KerasTensor:
        raise ValueError(
            f"{type(self).__name__} can't be exported: {self._why_no_graph}. Use est_cert.load, or "
            "calibrate a Keras model or a DeepEnsemble."
        )

    def _map(self, compute: Callable[[np.ndarray], np.ndarray], x: Images) -> list[np.ndarray]:
        results = []
        for images, _ in read_chunks(x):
            for rows in row_blocks(len(images), 1, self._rows_at_once):
                with self._one_at_a_time:
                    results.append(compute(images[rows]))
        return results

    def _proba(self, images: np.ndarray) -> Iterator[np.ndarray]:
        for group in self._draws(images):
            rows = group.reshape(-1, group.shape[-1])
            if self.from_logits:
                check_claimed_logits(group[0])
                outputs = Outputs.read(rows, True, "the model's output")
                rows = outputs.finish(outputs.proba(), np.float32)
            else:
                rows = checked_probabilities(rows)
            yield rows.reshape(group.shape)

    def _mean(self, images: np.ndarray) -> np.ndarray:
        totals = (group.sum(axis=0, dtype=np.float64) for group in self._proba(images))
        return reduce(np.add, totals) / self.n_samples

    def _mutual_information(self, images: np.ndarray) -> np.ndarray:
        total: Any = 0.0
        entropy: Any = 0.0
        for group in self._proba(images):
            total += group.sum(axis=0, dtype=np.float64)
            entropy += sum(predictive_entropy(sample) for sample in group)
        return np.maximum(predictive_entropy(total / self.n_samples) - entropy / self.n_samples, 0)


_FULFILS: type[Sampler] = Predictor  # so that mypy checks the contract
