"""The devices and the data that the examples use."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from absl import flags, logging
from sklearn import datasets

import shared_vars

_REPLICAS = flags.DEFINE_integer(
    "replicas", 2, "Logical devices to make when there are not several GPUs.", lower_bound=2
)

Rows = tuple[np.ndarray, np.ndarray]


def devices() -> list[str]:
    """Every GPU. A lone GPU, or else the CPU, is split into logical devices."""
    logging.set_verbosity(logging.WARNING)  # TensorFlow would log each reduction twice.
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) == 1:
        part = tf.config.LogicalDeviceConfiguration(memory_limit=512)
        tf.config.set_logical_device_configuration(gpus[0], [part] * _REPLICAS.value)
    if gpus:
        names = [device.name for device in tf.config.list_logical_devices("GPU")]
    else:
        names = shared_vars.split_cpu(_REPLICAS.value)
    print("Devices:", ", ".join(names))
    return names


def digits() -> tuple[Rows, Rows]:
    """1,440 training rows and 357 held-out rows of 8x8 handwritten digits.

    The data is by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as scikit-learn
    ships it.
    """
    pixels, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    pixels, labels = (pixels[order] / 16).astype("float32"), labels[order].astype("int32")
    return (pixels[:1440], labels[:1440]), (pixels[1440:], labels[1440:])
