"""Gives every test four logical CPUs and seeded property tests."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import keras
import tensorflow as tf

if os.environ.get("SHARED_VARS_TEST_DEVICE", "CPU") == "CPU":
    tf.config.set_visible_devices([], "GPU")
elif "EMULATED_GPUS" in os.environ:
    # Without a strategy, Keras would choose XLA for these GPUs, which have none.
    keras.Model._resolve_auto_jit_compile = lambda self: False
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
