"""Process-wide settings. Only the command line and study workers may apply them."""

import ctypes
import gc
import logging
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def configure_process() -> None:
    """Make TensorFlow quiet and fast on a CPU. It must run before TensorFlow is imported."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("MPLBACKEND", "Agg")
    # TensorFlow takes the tracing of several networks, once each, for one that is traced too often.
    logging.getLogger("tensorflow").addFilter(lambda one: "retracing" not in one.getMessage())
    # Importing Keras and tracing make millions of objects that last, and by default Python spends
    # a sixth of that time in searching them for cycles.
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns every large tensor's memory to the system, and each training
        # step then pays to fault those pages in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_TOP_PAD, 2**28)
