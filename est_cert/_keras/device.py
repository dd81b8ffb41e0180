"""Where Keras computes, the batches that suit it, and how the host keeps it busy."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import keras

_CPU_BATCH = 64
_DEVICE_BATCHES = (16, 1024)
_DEVICE_VALUES = 2**24  # pixels in a batch: 64 images of 224 px
Item = TypeVar("Item")
_END: Any = object()


def device_name() -> str:
    """Where Keras computes: "cpu", "gpu" or "tpu"."""
    return str(keras.distribution.list_devices()[0]).split(":")[0]


def suited_batch_size(image_values: int) -> int:
    """For inference. A GPU needs many small images at once to be busy; a CPU doesn't."""
    if device_name() == "cpu":
        return _CPU_BATCH
    fitting = 1 << max(0, (_DEVICE_VALUES // image_values).bit_length() - 1)
    return min(max(fitting, _DEVICE_BATCHES[0]), _DEVICE_BATCHES[1])


def n_replicas() -> int:
    """Among how many devices this thread's distribution or strategy shares each batch."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.distribute.get_strategy().num_replicas_in_sync
    if (distribution := keras.distribution.distribution()) is None:
        return 1
    mesh = distribution.device_mesh
    return mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]


def rounded_up(n_rows: int, multiple: int) -> int:
    return -(-n_rows // multiple) * multiple


def is_out_of_memory(error: BaseException) -> bool:
    # By name, so that neither TensorFlow nor JAX has to be imported.
    return type(error).__name__ == "ResourceExhaustedError" or "RESOURCE_EXHAUSTED" in str(error)


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items and errors, in order. Each is made in a thread while the last is in use."""
    following: Callable[[], Item] = partial(copy_context().run, partial(next, iter(items), _END))
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(following)
        while (item := coming.result()) is not _END:
            coming = pool.submit(following)
            yield item
