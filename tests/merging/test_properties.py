"""Random programs give the same bits as under `tf.function`, and merge on each device."""

import functools
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shared_vars
from tests.support import DEVICE_COUNT, DEVICE_TYPE, executed_nodes

DEVICES = (0, 0, 0, 1, 1)
variable = st.sampled_from(range(len(DEVICES)))
simple = st.one_of(
    st.tuples(st.just("read"), variable, variable),
    st.tuples(st.sampled_from(["weigh", "bias"]), variable, variable),
    st.tuples(st.sampled_from(["assign", "add", "scatter", "gather"]), variable),
    st.tuples(st.sampled_from(["lookup", "loaded"]), variable),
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


# Only at the top: with these in its loops and conds, TensorFlow itself can hang on emulated GPUs.
colocations = st.lists(st.tuples(st.just("colocate"), variable, variable), max_size=2)
statements = st.lists(st.recursive(simple, compound, max_leaves=6), min_size=2, max_size=6)
programs = st.builds(list.__add__, statements, colocations)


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


def new_table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1, 2], [2, 0, 1]), 0)


def look_up(table, variable, x):
    return x + tf.nn.embedding_lookup(variable, table[tf.cast(x > 0, tf.int32)])


@functools.cache
def shared_table():
    with tf.init_scope(), tf.device("CPU:0"):
        return new_table()


@functools.cache
def loaded_module():
    """Has a table, and one function for all variables, as a strategy's replicas have."""
    module = tf.Module()
    module.table = new_table()

    def call(variable, x):
        # The inner function captures the variable, as a layer's does.
        return tf.function(lambda y: look_up(module.table, variable, y), autograph=False)(x)

    module.look_up = tf.function(call, autograph=False)
    module.look_up.get_concrete_function(tf.Variable(tf.zeros([3])), tf.zeros([3]))
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory)
        return tf.saved_model.load(directory)


def loaded(v, x, i):
    with tf.device(v[i].device):
        return loaded_module().look_up(v[i], x)


def colocate(v, x, i, j):
    """Asks for a use of one variable to be beside another, which may be on another device."""
    with tf.compat.v1.colocate_with(v[j].read_value()):
        return x + v[i].sparse_read([1, 2, 0])


STATEMENTS = {
    "read": lambda v, x, i, j: x * v[i] + v[j] + 0.5,
    "weigh": lambda v, x, i, j: v[i] * x + v[i] * tf.cos(x + v[j]),
    "bias": lambda v, x, i, j: tf.nn.bias_add(tf.nn.bias_add(x[None], v[i]), v[j])[0],
    "gather": lambda v, x, i: x + tf.gather(v[i], [2, 0, 1]),
    "lookup": lambda v, x, i: look_up(shared_table(), v[i], x),
    "loaded": loaded,
    "colocate": colocate,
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


INITIAL = [np.float32([0.3, -0.7, 1.1]) * (index + 1) for index in range(len(DEVICES))]
# Every program starts with reads that "auto" merges on a CPU too: those of a bias add.
START = [("bias", 0, 1), ("bias", 3, 4)]


def traced(program):
    """A program's concrete function, and its variables."""
    loaded_module()
    v = []
    for value, device in zip(INITIAL, DEVICES):
        with tf.device(f"{DEVICE_TYPE}:{device}"):
            v.append(tf.Variable(value))
    fn = tf.function(lambda x: run([*START, *program], v, x + add_all(v)), autograph=False)
    return fn.get_concrete_function(tf.TensorSpec([3])), v


def outcome(fn, v):
    """The outputs of three calls and the variables afterwards, and the nodes that ran."""
    inputs = [tf.constant([sign * 0.9, 0.1, -sign]) for sign in (1.0, -1.0, 4.0)]

    def calls():
        for variable, value in zip(v, INITIAL):
            variable.assign(value)
        return [fn(x) for x in inputs]

    # The second round is compared, because a variable's first sparse use changes how it is read.
    nodes = executed_nodes(calls)
    return np.array([*calls(), *v]), nodes


def devices_of(nodes, op):
    return {node.device[-5:] for node in nodes if node.op == op}


@settings(max_examples=60 if DEVICE_TYPE == "CPU" else 15)
@given(programs)
@example([("loaded", 0), ("loaded", 3)])
@example([("colocate", 3, 0), ("colocate", 1, 4), ("lookup", 4)])
def test_every_mode_is_tensorflow(program):
    """With "off" a function is TensorFlow's own, which test_off.py checks."""
    concrete, v = traced(program)
    expected, nodes = outcome(concrete, v)
    assert not devices_of(nodes, "_VarHandlesOp") | devices_of(nodes, "_ReadVariablesOp")
    holders = {f"{DEVICE_TYPE}:{device}" for device in DEVICES}
    for merge in ("auto", "all"):
        got, nodes = outcome(shared_vars.function(concrete, merge=merge), v)
        np.testing.assert_array_equal(got, expected, err_msg=merge)
        assert devices_of(nodes, "_VarHandlesOp") == holders
        assert devices_of(nodes, "_ReadVariablesOp") == holders
        assert not devices_of(nodes, "Placeholder")
