"""Programs that set up their own GPUs. They run wherever there are some, real or emulated."""

import pytest
import tensorflow as tf

from tests import emulated_gpu
from tests.support import EMULATED, run_python

GPUS = len(tf.config.list_physical_devices("GPU"))
MERGED_READS = ["off 0", "auto 2", "all 2"]


@pytest.mark.gpu_subset
@pytest.mark.skipif(GPUS < 1 + EMULATED, reason="needs two GPUs, or a real one to split")
def test_auto_merges_reads_on_gpus_with_tensorflows_results():
    assert run_python("-m", "tests.on_device", "GPU").splitlines() == MERGED_READS


def test_the_same_program_on_cpus():
    assert run_python("-m", "tests.on_device", "CPU").splitlines() == MERGED_READS


@pytest.mark.gpu_subset
@pytest.mark.skipif(GPUS < 4, reason="needs four GPUs")
def test_physical_devices_beside_hidden_and_split_ones():
    program = """
import tensorflow as tf
from tensorflow.python.eager import context
import shared_vars
from shared_vars.strategies import devices

gpus = tf.config.list_physical_devices("GPU")
tf.config.set_visible_devices([gpus[3], gpus[1], gpus[2]], "GPU")
half = tf.config.LogicalDeviceConfiguration(512)
tf.config.set_logical_device_configuration(gpus[2], [half] * 2)
print([devices._first_logical_index(tf.DeviceSpec(None, None, None, "GPU", i)) for i in (1, 2, 3)])

# Emulated GPUs cannot start once they are split.
del context.context()._virtual_device_map[gpus[2]]
for chosen in (gpus[1:3], [gpus[3].name, "GPU:0"], gpus[:2], ["/physical_device:GPU:99"]):
    try:
        print([name[-5:] for name in shared_vars.MirroredStrategy(chosen).extended.worker_devices])
    except ValueError as error:
        print(error)
"""
    assert run_python("-c", program).splitlines() == [
        "[0, 1, 3]",
        "['GPU:0', 'GPU:1']",
        "['GPU:2', 'GPU:0']",
        "Physical device GPU:0 is hidden by tf.config.set_visible_devices.",
        f"Physical device GPU:99 does not exist. There are {GPUS}.",
    ]


@pytest.mark.gpu_subset
@pytest.mark.skipif(not EMULATED or GPUS < 2, reason="needs two emulated GPUs")
def test_the_emulator_counts_its_copies_and_refuses_what_a_gpu_would():
    with tf.device("GPU:0"):
        first = tf.identity(tf.ones([1000]))
    across, with_host = emulated_gpu.bytes_copied()
    with tf.device("GPU:1"):
        assert tf.identity(first).numpy().sum() == 1000
        assert tf.strings.upper("a").device.endswith("CPU:0")
    assert emulated_gpu.bytes_copied() == (across + 4000, with_host + 4000)
