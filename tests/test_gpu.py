"""Runs wherever there is a GPU. The same program runs on CPUs everywhere."""

import pytest
import tensorflow as tf

from tests.support import run_python


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
def test_auto_merges_reads_on_gpus_with_tensorflows_results():
    assert run_python("-m", "tests.on_device", "GPU").split("\n")[:3] == [
        "off 0",
        "auto 2",
        "all 2",
    ]


def test_the_same_program_on_cpus():
    assert run_python("-m", "tests.on_device", "CPU").split("\n")[:3] == [
        "off 0",
        "auto 2",
        "all 2",
    ]
