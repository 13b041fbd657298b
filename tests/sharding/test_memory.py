"""The peaks that GPUs report, real or emulated."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.sharding import bytes_moved
from shared_vars.partition.rules import tensor_parallel
from tests.emulated_gpu import bytes_copied
from tests.sharding.twins import sharded
from tests.support import DEVICE_TYPE, EMULATED, devices, mirrored

pytestmark = [
    pytest.mark.gpu_subset,
    pytest.mark.skipif(DEVICE_TYPE != "GPU", reason="only GPUs report their memory"),
]


def growth(work):
    """How many MiB the fullest of four GPUs gains while `work` runs."""
    gc.collect()
    before = {}
    for gpu in devices(4):
        tf.config.experimental.reset_memory_stats(gpu)
        before[gpu] = tf.config.experimental.get_memory_info(gpu)["current"]
    work()
    peaks = {gpu: tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in before}
    return max(peaks[gpu] - before[gpu] for gpu in before) / 2**20


def test_no_device_holds_a_whole_table(tmp_path):
    ids, models = np.arange(8, dtype="int32")[:, None] * 8000, []

    def build():
        with sharded(4).scope():
            table = keras.layers.Embedding(2**16, 32)  # 8 MiB
            models.append(keras.Sequential([keras.Input((1,), dtype="int32"), table]))
            models[0].compile("sgd", "mse", jit_compile=False)

    def use():
        (model,) = models
        model(ids)
        model.fit(ids, np.ones((8, 1, 32), "f"), verbose=0)
        tf.function(lambda: sharded(4).run(model, (ids,)), autograph=False)()
        model.set_weights(model.get_weights())
        model.save_weights(tmp_path / "model.weights.h5")
        model.load_weights(tmp_path / "model.weights.h5")
        checkpoint = tf.train.Checkpoint(model)
        checkpoint.read(checkpoint.write(str(tmp_path / "checkpoint")))
        model.export(tmp_path / "export", verbose=False)

    assert 2 <= growth(build) < 4.5
    assert growth(use) < 4.5


@pytest.fixture
def always_gathers(monkeypatch):
    """A batch that is large enough for gathers would hide the weights among its activations."""
    monkeypatch.setattr(tensor_parallel._Costs, "of_leaves", lambda self, recipe: 0)


@pytest.mark.usefixtures("always_gathers")
@pytest.mark.parametrize(("dtype", "penalty"), [(None, None), ("mixed_float16", "l2")])
def test_weights_are_freed_after_each_use(dtype, penalty):
    options = {"use_bias": False, "dtype": dtype, "kernel_regularizer": penalty}
    with sharded(4).scope():
        layers = [keras.layers.Dense(256, "tanh", **options) for _ in range(24)]  # 6 MiB
        model = keras.Sequential([keras.Input((256,)), *layers])
        model.compile("sgd", "mse", jit_compile=False)
    x = np.ones((4, 256), "f")
    assert growth(lambda: model.fit(x, x, epochs=2, verbose=0)) < 4


@pytest.mark.usefixtures("always_gathers")
def test_a_loop_frees_each_weight_after_its_use():
    with sharded(4).scope():
        kernels = [tf.Variable(tf.eye(256)) for _ in range(16)]  # 4 MiB

    def repeat(x):
        for _ in tf.range(12):
            for kernel in kernels:
                x = tf.tanh(x @ kernel)
        return x

    assert growth(lambda: sharded(4).partition(repeat)(tf.ones([4, 256]))) < 2


@pytest.mark.skipif(not EMULATED, reason="only emulated GPUs count their copies")
def test_decoding_copies_neither_the_cache_nor_a_tied_table():
    with sharded(4).scope():
        table = tf.Variable(tf.ones([256, 1024]))  # 1 MiB

    @sharded(4).partition
    def decode(token, count):
        cache = tf.zeros([4, 256, 1024])  # 1 MiB on each device
        for _ in tf.range(count):
            cache += tf.gather(table, token)[:, None]
            token = tf.argmax(tf.matmul(cache[:, 0], table, transpose_b=True), 1, tf.int32)
        return token

    def copied(count):
        before = sum(bytes_copied())
        decode(tf.range(4), tf.constant(count))
        return sum(bytes_copied()) - before

    copied(1)
    assert 0 < copied(3) - copied(2) < 2**17


@pytest.mark.usefixtures("always_gathers")
def test_the_busiest_device_moves_little_more_than_a_ring():
    with mirrored(4).scope():
        model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512)])
        model.compile("sgd", "mse", jit_compile=False)
    x = np.ones((4, 512), "f")
    ring = 2 * 3 / 4 * 2**20
    assert ring <= bytes_moved(model, x, x).max() < 1.2 * ring
