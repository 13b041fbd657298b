"""Random programs give the same bits as under `tf.function`, in every mode."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import shared_vars
from tests.support import DEVICE_COUNT, DEVICE_TYPE, MODES, executed

DEVICES = (0, 0, 0, 1, 1)
variable = st.sampled_from(range(len(DEVICES)))
simple = st.one_of(
    st.tuples(st.just("read"), variable, variable),
    st.tuples(st.sampled_from(["weigh", "bias"]), variable, variable),
    st.tuples(st.sampled_from(["assign", "add", "scatter", "gather"]), variable),
)


def compound(statement):
    block = st.lists(statement, min_size=1, max_size=3)
    return st.one_of(
        st.tuples(st.just("cond"), block, block),
        st.tuples(st.just("case"), block, block),
        st.tuples(st.just("loop"), st.integers(0, 2), block),
        st.tuples(st.just("call"), block),
        st.tuples(st.just("on"), st.integers(0, 2), block),
    )


programs = st.lists(st.recursive(simple, compound, max_leaves=6), min_size=2, max_size=6)


def run(block, v, x):
    for kind, *args in block:
        x = tf.sin(STATEMENTS[kind](v, x, *args))
    return x


def write(update):
    def statement(v, x, i):
        update(v[i], x)
        return x

    return statement


def branches(v, x, *blocks):
    return [lambda block=block: run(block, v, x) for block in blocks]


def loop(v, x, count, block):
    return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, run(block, v, y)), (0, x))[1]


def on(v, x, device, block):
    with tf.device(f"{DEVICE_TYPE}:{device}" if device < DEVICE_COUNT else "CPU:0"):
        return run(block, v, x)


STATEMENTS = {
    "read": lambda v, x, i, j: x * v[i] + v[j] + 0.5,
    "weigh": lambda v, x, i, j: v[i] * x + v[i] * tf.cos(x + v[j]),
    "bias": lambda v, x, i, j: tf.nn.bias_add(tf.nn.bias_add(x[None], v[i]), v[j])[0],
    "gather": lambda v, x, i: x + tf.gather(v[i], [2, 0, 1]),
    "assign": write(lambda variable, x: variable.assign(x)),
    "add": write(lambda variable, x: variable.assign_add(x)),
    "scatter": write(lambda variable, x: variable.scatter_add(tf.IndexedSlices(x[:1], [1]))),
    "cond": lambda v, x, *blocks: tf.cond(x[0] > 0, *branches(v, x, *blocks)),
    "case": lambda v, x, *blocks: tf.switch_case(
        tf.cast(x[1] > 0, tf.int32), branches(v, x, *blocks)
    ),
    "loop": loop,
    "call": lambda v, x, block: tf.function(lambda y: run(block, v, y), autograph=False)(x),
    "on": on,
}


add_all = tf.add_n if DEVICE_TYPE == "CPU" else sum


@pytest.fixture(autouse=True, scope="module")
def no_long_sums_on_gpus():
    """Keeps Grappler from making them. With a term from another GPU, their rounding is a race."""
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": DEVICE_TYPE == "CPU"})
    yield
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": None})


def outcome(wrap, program):
    """The outputs of three calls, the variables afterwards, and the ops that ran."""
    v = []
    for index, device in enumerate(DEVICES):
        with tf.device(f"{DEVICE_TYPE}:{device}"):
            v.append(tf.Variable(np.float32([0.3, -0.7, 1.1]) * (index + 1)))
    fn = wrap(lambda x: run(program, v, x + add_all(v)))
    outputs = []
    inputs = [tf.constant([sign * 0.9, 0.1, -sign]) for sign in (1.0, -1.0, 4.0)]
    ops = executed(lambda: outputs.extend(map(fn, inputs)))
    return np.array([*outputs, *v]), ops


@settings(max_examples=60 if DEVICE_TYPE == "CPU" else 15)
@given(programs)
def test_every_mode_is_tensorflow(program):
    expected, _ = outcome(lambda fn: tf.function(fn, autograph=False), program)
    for merge in MODES:
        got, ops = outcome(
            lambda fn, merge=merge: shared_vars.function(fn, merge=merge, autograph=False), program
        )
        np.testing.assert_array_equal(got, expected, err_msg=merge)
        assert (ops["_VarHandlesOp"] >= 2) == (merge != "off")
        assert merge == "auto" or (ops["_ReadVariablesOp"] >= 2) == (merge == "all")
