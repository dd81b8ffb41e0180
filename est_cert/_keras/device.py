"""Where Keras computes."""

import keras


def device_name() -> str:
    """Where Keras computes: "cpu", "gpu" or "tpu"."""
    return str(keras.distribution.list_devices()[0]).split(":")[0]
