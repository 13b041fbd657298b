"""Long runs, outside CI: `./dev soak`."""

import concurrent.futures
import ctypes
import gc
import pathlib
import signal
import sys
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.support import devices, mirrored, per_replica

pytestmark = [pytest.mark.soak, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def usage():
    """Resident MiB, less the mapped files that the kernel may drop at will, and threads."""
    gc.collect()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status["RssAnon"].split()[0]) / 1024, int(status["Threads"])


def growth(name, work, warm_up, repeats):
    """The MiB that each repeat leaves behind. It must leave no thread."""
    for _ in range(warm_up):
        work()
    memory, threads = usage()
    for _ in range(repeats):
        work()
    memory_after, threads_after = usage()
    print(f"\n{name}: {memory:.0f} to {memory_after:.0f} MiB, {threads} to {threads_after} threads")
    assert threads_after <= threads + 2  # TensorFlow's pools start their threads on demand.
    return (memory_after - memory) / repeats


def training_step(strategy, width, pack):
    with strategy.scope():
        layers = [keras.layers.Dense(size, "tanh") for size in (width, width, 1)]
        model, optimizer = keras.Sequential([keras.Input((4,)), *layers]), keras.optimizers.Adam()
        optimizer = shared_vars.packed(optimizer) if pack else optimizer

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([1, 4])) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return tf.function(lambda: strategy.run(step), autograph=False)


@pytest.fixture(scope="module")
def stock():
    return tf.distribute.MirroredStrategy(devices())


def test_ten_thousand_steps(stock):
    """TensorFlow keeps a record of every collective that it has run. We must add nothing to it."""
    theirs = growth("10,000 steps, stock", training_step(stock, 64, False), 500, 10_000)
    for pack in (False, True):
        ours = growth(f"10,000 steps, {pack=}", training_step(mirrored(), 64, pack), 500, 10_000)
        assert ours < max(1.25 * theirs, 1 / 1024)


@pytest.mark.parametrize("nested", [False, True], ids=["in the step", "in each replica's function"])
def test_reductions_keep_nothing_in_a_loop_or_in_repeated_steps(nested):
    """With a new key each time, TensorFlow's records of 10,000 reductions take 8 MiB."""
    strategy = mirrored()

    def total():
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.ones([2]))

    inner = tf.function(total) if nested else total
    step = tf.function(lambda: strategy.run(lambda: inner()).values[0], autograph=False)

    @tf.function
    def loop():
        for _ in tf.range(10_000):
            step()

    assert growth("10,000 iterations", loop, 1, 1) < 1
    assert growth("10,000 steps", step, 500, 10_000) < 1 / 10_000


def test_two_hundred_models(stock):
    """TensorFlow keeps a little of every function. Each model holds 24 MiB of weights and slots."""

    def build_and_drop(strategy, pack):
        training_step(strategy, 1024, pack)()
        gc.collect()

    theirs = growth("40 models, stock", lambda: build_and_drop(stock, False), 10, 40)
    ours = growth("200 models and strategies", lambda: build_and_drop(mirrored(), True), 10, 200)
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("merge", ["auto", "all"])
def test_eight_threads_read_while_one_assigns(merge):
    variables = [tf.Variable(tf.zeros([64])) for _ in range(16)]
    read = shared_vars.function(lambda: tf.stack(variables), merge=merge)
    done = threading.Event()

    def reader():
        seen = [read().numpy() for _ in range(2000)]
        np.testing.assert_array_equal(np.ptp(seen, axis=2), 0)  # No value is torn.
        assert (np.diff(seen, axis=0) >= 0).all()  # None goes back in time.
        return len(np.unique(seen))

    def writer():
        count = 0
        while not done.is_set():
            count += 1
            for variable in variables:
                variable.assign(tf.fill([64], float(count)))
        return count

    with concurrent.futures.ThreadPoolExecutor(9) as pool:
        written = pool.submit(writer)
        try:
            versions = [future.result() for future in [pool.submit(reader) for _ in range(8)]]
        finally:
            done.set()
    assert min(versions) > 1
    np.testing.assert_array_equal(read(), written.result())


@pytest.mark.parametrize("replica", range(4))
def test_failures_and_interrupts_in_any_replica(replica):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    strategy = mirrored(4)

    def step(x, fault=None):
        context = tf.distribute.get_replica_context()
        total = context.all_reduce("SUM", tf.ones([]))
        if context._replica_id == replica:
            # The product makes this replica late, so the others are already waiting for it.
            late = tf.reduce_sum(tf.random.uniform([300, 300]) @ tf.zeros([300, 300]))
            x = tf.debugging.check_numerics(x + total * 0 + late, "bad batch")
            if fault:
                fault()
        return context.all_reduce("SUM", x * total)

    def control_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.02)

    traced, one = tf.function(step), tf.constant(1.0)

    def fail_and_recover():
        for error, fn, args in [
            (ZeroDivisionError, step, (one, lambda: 1 / 0)),
            (KeyboardInterrupt, step, (one, control_c)),
            (tf.errors.InvalidArgumentError, traced, (tf.constant(np.nan),)),
        ]:
            with pytest.raises(error):
                strategy.run(fn, args)
            for healthy in (step, traced):
                assert per_replica(strategy, strategy.run(healthy, (one,))) == [16.0] * 4

    assert growth("150 failures", fail_and_recover, 3, 50) < 0.4


@pytest.fixture
def in_float64():
    """In float32, merely reversing the rows moves ResNet50's loss by 3% after one step."""
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0", "ConvNeXtTiny"])
def test_applications_get_one_devices_gradients_with_no_gather(name, in_float64):
    draws = np.random.default_rng(0)
    x, y = draws.normal(120, 50, (13, 32, 32, 3)), draws.integers(3, size=13)

    def step(strategy):
        """At a learning rate of 1, a weight moves by its gradient."""
        keras.utils.set_random_seed(0)
        with strategy.scope():
            options = {"weights": None, "input_shape": x.shape[1:], "classes": 3}
            model = getattr(keras.applications, name)(**options)
            model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
        before = model.get_weights()
        model.train_on_batch(x, y)
        return [(w.path, old - w.numpy()) for w, old in zip(model.weights, before)]

    strategy = mirrored(4)
    found, expected = step(strategy), step(tf.distribute.get_strategy())
    first_kernel = next(moved for path, moved in expected if path.endswith("kernel"))
    assert np.abs(first_kernel).max() > 1e-4
    for (path, ours), (_, theirs) in zip(found, expected):
        assert np.abs(ours - theirs).max() <= 1e-6 * np.abs(theirs).max() + 1e-9, path
    exchanges = [x for run in strategy.tracing_report().runs for x in run.exchanges]
    assert {x.kind for x in exchanges if x.op != "result"} == {"sum"}
