"""An op that keeps state in its kernel, as a seeded one does, has as many streams as ever."""

import contextlib

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import shared_vars
from tests.support import executed, mirrored, reasons


@pytest.fixture(autouse=True)
def forget_the_seed():
    yield
    tf.random.set_seed(None)


@contextlib.contextmanager
def watching(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        yield


def history(fn):
    """What `fn` gives in each setting in which it can be called, with plain calls between."""
    x = tf.ones([])

    @tf.function(autograph=False)
    def while_tracing():
        with tf.init_scope():
            seen.append(float(fn(x)))

    tf.random.set_seed(0)
    seen = []
    for setting in (
        tf.GradientTape(),
        watching(x),
        tf.autodiff.ForwardAccumulator(tf.ones([2]), tf.ones([2])),
        context.execution_mode(context.ASYNC),
        tf.device("CPU:0"),
    ):
        seen.append(float(fn(x)))
        with setting:
            seen.append(float(fn(x)))
    while_tracing()
    return [*seen, float(tf.function(lambda: fn(x), autograph=False)()), float(fn(x))]


def noise():
    return tf.random.normal([], seed=1)


def private_counter():
    table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.float32)
    size = tf.raw_ops.LookupTableSizeV2(table_handle=table)
    tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=size, values=0.0)
    return tf.cast(size, tf.float32)


SOURCES = {
    "op seed": noise,
    "global seed": lambda: tf.random.uniform([]),
    "nested": lambda: tf.function(noise, autograph=False)(),
    "cond": lambda: tf.cond(tf.random.uniform([]) < 2, noise, lambda: 0.0),
    "private table": private_counter,
}


def scaled(source, trainable=False):
    a, b = (tf.Variable(value, trainable=trainable) for value in (1.0, 0.0))
    return lambda x: a * source() * x + b


@pytest.mark.quick
@pytest.mark.parametrize("name", SOURCES)
def test_every_way_to_call_gives_tensorflows_numbers(name):
    step = scaled(SOURCES[name])
    merged = shared_vars.function(step, autograph=False)
    assert history(merged) == history(tf.function(step, autograph=False))
    assert executed(lambda: merged(tf.ones([])))["_VarHandlesOp"] == 1


def test_trainable_variables_and_a_strategys():
    def draws(strategy, trainable):
        with strategy.scope():
            return history(tf.function(scaled(noise, trainable), autograph=False))

    for trainable in (False, True):
        assert draws(mirrored(), trainable) == draws(mirrored(merge="off"), trainable)


def test_a_loaded_model(tmp_path):
    model = tf.Module()
    model.a, model.b = (tf.Variable(value, trainable=False) for value in (1.0, 0.0))
    model.call = tf.function(lambda x: model.a * noise() * x + model.b, [tf.TensorSpec([])])
    tf.saved_model.save(model, str(tmp_path), model.call)

    def draws(load):
        loaded = load(str(tmp_path))
        signature = loaded.signatures["serving_default"]
        return history(loaded.call), history(lambda x: signature(x)["output_0"])

    assert draws(shared_vars.load) == draws(tf.saved_model.load)


@pytest.mark.parametrize("wrap", [tf.function, shared_vars.function])
def test_a_copy_of_a_concrete_function_goes_on_with_its_stream(wrap):
    step, x = scaled(noise), tf.ones([])
    plain = tf.function(step)
    concrete = wrap(step).get_concrete_function(x)
    copied = shared_vars.function(concrete, merge="all")
    assert [float(fn(x)) for fn in (copied, concrete) * 2] == [float(plain(x)) for _ in range(4)]
    assert ("share its state" in str(shared_vars.explain(copied))) == (wrap is tf.function)


def test_a_function_that_is_not_inlined_keeps_one_stream_for_its_callers():
    v = [tf.Variable(1.0) for _ in range(4)]
    inner = tf.function(lambda a, b: a * b * noise(), experimental_attributes={"_noinline": True})

    def step():
        return inner(*v[:2]), inner(*v[2:])

    merged = shared_vars.function(step, merge="all")
    assert sorted(map(float, merged())) == sorted(map(float, tf.function(step)()))
    assert any("callers share" in reason for reason in reasons(shared_vars.explain(merged)))


def test_a_compiled_function_repeats_no_number(xla):
    """XLA ignores the seeds of such ops, so its numbers cannot be compared with another run's."""
    merged, x = shared_vars.function(scaled(noise), jit_compile=True), tf.ones([])
    seen = [float(merged(x))]
    with tf.GradientTape():
        seen.append(float(merged(x)))
    assert len({*seen, float(merged(x))}) == 3
