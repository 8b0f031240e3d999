"""The import and device configuration of TensorFlow and Keras, which need the train extra."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.devices import selection

selection.require_extra("A model that runs on TensorFlow", extra="train")
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard stderr: TensorFlow's native code logs on import, before it reads its log level."""
    saved_descriptor = os.dup(2)
    with Path(os.devnull).open("w") as null_file:
        os.dup2(null_file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


with _suppress_stderr():
    import keras
    import tensorflow as tf

__all__ = ["configure_device", "keras", "tf"]


def configure_device(device: str, *, thread_count: int) -> str:
    """Return the resolved name of `device`. TensorFlow applies only a process's first call."""
    gpus = {} if device == "cpu" else dict(enumerate(tf.config.list_physical_devices("GPU")))
    gpu_index = int(device.partition(":")[2] or 0)
    if device.startswith("cuda") and gpu_index not in gpus:
        raise CaptiondError(
            ErrorCode.BAD_CONFIGURATION,
            f"The device {device} cannot be used: TensorFlow finds {len(gpus)} GPUs. "
            "GPU support requires `pip install 'tensorflow[and-cuda]'`.",
        )
    visible_gpus = [gpus[gpu_index]] if gpus else []
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
        tf.config.set_visible_devices(visible_gpus, "GPU")
        for gpu in visible_gpus:  # by default TensorFlow allocates all of the GPU's memory
            tf.config.experimental.set_memory_growth(gpu, True)
    return f"cuda:{gpu_index}" if visible_gpus else "cpu"
