"""Weights that no optimizer trains are sharded too: frozen, untrainable and quantized ones."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.sharding.twins import ONE_DEVICE, assert_close, sharded

IDS = np.arange(16).reshape(8, 2) * 3
TARGETS = np.random.default_rng(0).normal(size=(8, 32)).astype("f")


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int32", "int64", "bool", "float16", "complex64", "float8_e4m3fn"]
)
def test_an_untrainable_variable_of_any_dtype(dtype):
    dtype = tf.dtypes.as_dtype(dtype)
    value = (np.arange(400).reshape(100, 4) % 7).astype(dtype.as_numpy_dtype)
    with sharded().scope():
        variable = tf.Variable(value, trainable=False)
    assert [x.shape[0] for x in variable.shards] == [33, 33, 34]
    variable.assign(value[::-1])
    step = sharded().partition(lambda ids: (tf.gather(variable, ids), variable))
    rows, whole = step(np.array([99, 0, 40, 0]))
    assert rows.numpy().tobytes() == value[::-1][[99, 0, 40, 0]].tobytes()
    assert whole.numpy().tobytes() == value[::-1].tobytes()


def make_model(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids = keras.Input((2,), dtype="int32")
        rows = keras.layers.Flatten()(keras.layers.Embedding(50, 16, name="table")(ids))
        return keras.Model(ids, keras.layers.Dense(32, name="out")(rows))


@pytest.mark.filterwarnings("ignore:.*do not support quantization")
@pytest.mark.parametrize(
    ("mode", "in_scope"),
    [
        ("int8", False),
        *(pytest.param(*x, marks=pytest.mark.soak) for x in [("int8", True), ("int4", False)]),
    ],
)
def test_quantize_and_lora_on_a_sharded_model(mode, in_scope, tmp_path):
    def tuned(strategy):
        model = make_model(strategy)
        with strategy.scope() if in_scope else contextlib.nullcontext():
            model.quantize(mode)
            model.get_layer("out").enable_lora(2)
        with strategy.scope():
            model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
        model.fit(IDS, TARGETS, batch_size=4, shuffle=False, verbose=0)
        return model

    ours, alone = tuned(sharded()), tuned(ONE_DEVICE)
    assert_close(ours.get_weights(), alone.get_weights())
    report = shared_vars.packing_report(ours)
    large = [x.path for x in ours.weights if x.numpy().nbytes >= 200]
    assert sorted(x.variable for x in report.sharded) == sorted(large)
    assert {"table/embeddings", "out/kernel", "out/lora_kernel_a"} <= set(large)
    held = sum(x.weight_bytes for x in report.devices.values())
    assert held == sum(x.numpy().nbytes * (1 if x.path in large else 3) for x in ours.weights)

    ours.save(tmp_path / "ours.keras"), alone.save(tmp_path / "alone.keras")
    plain = keras.saving.load_model(tmp_path / "ours.keras")
    with sharded().scope():
        again = keras.saving.load_model(tmp_path / "alone.keras")
    assert_close([plain(IDS)], [again(IDS)])
    assert "out/kernel" in [x.variable for x in shared_vars.packing_report(again).sharded]


def test_float8_training():
    def trained(strategy):
        model = make_model(strategy)
        model.get_layer("out").quantize("float8")
        with strategy.scope():
            model.compile(keras.optimizers.SGD(0.5, 0.9), "mse", jit_compile=False)
        model.fit(IDS, TARGETS, batch_size=4, shuffle=False, verbose=0)
        return model

    ours = trained(sharded())
    assert "out/kernel" in [x.variable for x in shared_vars.packing_report(ours).sharded]
    assert_close(ours.get_weights(), trained(ONE_DEVICE).get_weights())


def test_a_layer_whose_weights_keras_makes_late_is_quantized_into_shards():
    class Unbuilt(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(32)

        def call(self, x):
            return self.dense(x)

    with sharded().scope():
        layer = Unbuilt()
        layer(keras.Input((32,)))
    layer.dense.quantize("int8")
    assert [x.value.shards[0].dtype for x in layer.weights if x.ndim == 2] == [tf.int8]


def test_state_that_is_no_slot_of_a_sharded_variable_stays_mirrored():
    class Counting(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.counts = self.add_variable((100,))

        def update_step(self, gradient, variable, learning_rate):
            self.assign_add(self.counts, tf.ones([100]))

    with sharded().scope():
        weight, optimizer = keras.Variable(1.0), Counting()
    sharded().run(lambda: optimizer.apply([tf.ones([])], [weight]))
    assert [x.numpy().tolist() for x in optimizer.counts.value.values] == [[1] * 100] * 3
