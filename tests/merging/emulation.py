"""Ways around the two things that emulated GPUs lack: XLA and cuDNN."""

import os

import pytest
import tensorflow as tf

from tests.support import DEVICE_TYPE

EMULATED = DEVICE_TYPE == "GPU" and "EMULATED_GPUS" in os.environ


@pytest.fixture
def xla():
    """Runs a test on the first device under test, or on a CPU if that device is emulated."""
    with tf.device("CPU:0" if EMULATED else f"{DEVICE_TYPE}:0"):
        yield
