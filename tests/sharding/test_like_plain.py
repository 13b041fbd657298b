"""A sharded or mirrored variable has every public member of a plain one, with the same results."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf

from tests.sharding.twins import ONE_DEVICE, sharded
from tests.support import mirrored

VALUE = np.arange(1.0, 61.0, dtype="f").reshape(20, 3)
NEW = VALUE[::-1] / 4
ROWS = tf.IndexedSlices(2 ** VALUE[:3], np.array([19, 0, 7]))
PLACES = np.array([[19, 2], [0, 1], [7, 0]]), np.array([0.5, 9.0, 3.0], "f")
ARGUMENTS = {
    **dict.fromkeys(["assign", "assign_add", "assign_sub", "load"], (NEW,)),
    **{f"scatter_{x}": (ROWS,) for x in ["add", "sub", "mul", "div", "min", "max", "update"]},
    **{f"scatter_nd_{x}": PLACES for x in ["add", "sub", "min", "max", "update"]},
    "batch_scatter_update": (tf.IndexedSlices(NEW[:, :1], np.arange(20)[:, None] % 3),),
    "count_up_to": (3,),
    "gather_nd": PLACES[:1],
    "set_shape": ([None, 3],),
    "sparse_read": ([[3, 19], [0, 3]],),
}
# These say where the value is kept, which is what differs, or are about no one variable.
NOT_COMPARED = {
    "create",
    "device",
    "graph",
    "handle",
    "initializer",
    "op",
    "from_proto",
    "SaveSliceInfo",
}
NAMES = sorted({x for x in dir(tf.Variable(0.0)) if not x.startswith("_")} - NOT_COMPARED)
USES = {
    "slice": lambda v: v[2:5, 1],
    "assign to a slice": lambda v: v[2:5].assign(NEW[:3]),
    "operators": lambda v: abs(-v) * 2 + 1 / v - v**2 + tf.cast(v > 9, v.dtype),
    "product": lambda v: v @ NEW.T,
    "no result": lambda v: isinstance(v.assign_add(NEW, read_value=False), tf.Variable),
    "chain": lambda v: v.assign(NEW).assign_add(NEW),
    "dense scatter": lambda v: v.scatter_add(NEW),
    "wrong shape": lambda v: v.assign(NEW[1:]),
}


def make(strategy, **options):
    with strategy.scope(), tf.name_scope("backbone"):
        options = {"synchronization": tf.VariableSynchronization.ON_WRITE, **options}
        return tf.Variable(VALUE, name="kernel", constraint=abs, **options)


def use(variable, name):
    if name in USES:
        return USES[name](variable)
    member = getattr(variable, name)
    if name in ("ref", "experimental_ref"):
        return member().deref() is variable
    return member(*ARGUMENTS.get(name, ())) if callable(member) and name != "constraint" else member


def outcome(variable, name, wrap=lambda fn: fn):
    """What the member gives or raises, and the variable's value afterwards."""
    results = []

    @tf.autograph.experimental.do_not_convert
    def step(batch):
        try:
            result = use(variable, name)
        except Exception as error:
            result = type(error)
        is_tensor = tf.is_tensor(result) or isinstance(result, np.ndarray)
        results.append(None if is_tensor else result)
        return tf.convert_to_tensor(result) if is_tensor else tf.zeros([])

    tensor = wrap(step)(tf.zeros([3]))
    first, *others = [x.numpy().tolist() for x in getattr(variable, "values", [variable])]
    assert all(x == first for x in others), name
    return results[-1], tensor.shape, [*np.ravel(tensor).astype("f"), *np.ravel(first)]


@pytest.mark.parametrize("in_step", [False, True], ids=["eager", "in a step"])
@pytest.mark.parametrize("strategy", [sharded, mirrored])
def test_every_public_member(strategy, in_step):
    assert hasattr(make(strategy()), "shards") == (strategy is sharded)
    strategy, differences = strategy(), {}
    for name in (*NAMES, *USES):
        expected = outcome(make(ONE_DEVICE), name, *[tf.function] * in_step)
        actual = outcome(make(strategy), name, *[strategy.partition] * in_step)
        if actual[:2] != expected[:2] or not np.allclose(actual[2], expected[2], 1e-6, 0):
            differences[name] = actual[0], expected[0]
    assert not differences, str(differences)


@pytest.mark.parametrize("synchronization", ["ON_READ", "ON_WRITE"])
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_step_can_scatter_to_a_variable_that_aggregates(synchronization, eagerly):
    def step_for(strategy):
        variable = make(
            strategy,
            synchronization=tf.VariableSynchronization[synchronization],
            aggregation=tf.VariableAggregation.SUM,
        )
        variable.assign(VALUE)
        return lambda batch: variable.scatter_update(ROWS).scatter_nd_add(*PLACES) + 0

    strategy = mirrored(2)
    step = strategy.partition(step_for(strategy))
    actual = (step.run_eagerly if eagerly else step)(tf.zeros([2]))
    np.testing.assert_array_equal(actual, step_for(ONE_DEVICE)(None))


def test_a_write_that_is_lifted_out_of_a_step_reaches_every_copy():
    strategy = mirrored(2)
    variable = make(strategy)

    def step(x):
        with tf.init_scope():
            variable.assign(NEW)
        return x

    strategy.partition(step)(tf.zeros([2]))
    np.testing.assert_array_equal(variable.values, [NEW, NEW])


def test_each_replica_scatters_to_its_own_copy():
    strategy = mirrored(2)
    variable, plain = make(strategy), make(ONE_DEVICE)
    strategy.run(lambda: variable.scatter_nd_add(*PLACES))
    np.testing.assert_array_equal(variable.values, [plain.scatter_nd_add(*PLACES)] * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_sharded_variable(duplicate):
    ours = duplicate(make(sharded(), trainable=False))
    assert ours.name.startswith("backbone/kernel")
    assert (ours.constraint, ours.trainable) == (abs, False)
    np.testing.assert_array_equal(ours, VALUE)
