"""What the replicas get from one trace, and which traces they cannot share."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf

from tests.support import mirrored, per_replica
from tests.tracing.programs import ON_READ, REPLICAS, compare, latest, outcome, shares

context = tf.distribute.get_replica_context
REFUSED, SHARED = {}, []


def refused(reason):
    return lambda make: REFUSED.setdefault(make, reason)


def copies(strategy, *variables):
    return lambda: [per_replica(strategy, variable) for variable in variables]


@SHARED.append
def own_copies(strategy):
    weight, total = tf.Variable(2.0), tf.Variable(0.0, **ON_READ)

    def step(x):
        total.assign_add(tf.reduce_sum(x * weight))
        return total * 1

    return step, copies(strategy, total)


def with_unequal_copies(variable):
    for index, copy in enumerate(variable.values):
        copy.assign(index + 1.0)

    def step(x):
        with tf.GradientTape() as tape:
            y = x * variable
        return y, tape.gradient(y, variable)

    return step


@SHARED.append
def own_copies_of_a_loaded_variable(strategy):
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.train.Checkpoint(weight=tf.Variable(2.0)), folder)
        return with_unequal_copies(tf.saved_model.load(folder).weight)


@SHARED.append
def own_copies_of_a_variable_that_a_function_made(strategy):
    made = []
    tf.function(lambda: None if made else made.append(tf.Variable(2.0)), autograph=False)()
    return with_unequal_copies(made[0])


@refused("one replica's own")
def variable_that_a_function_made_under_another_strategy(strategy):
    made, other = [], tf.distribute.MirroredStrategy(strategy.extended.worker_devices)

    def make():
        with other.scope():
            tf.function(lambda: None if made else made.append(tf.Variable(2.0)), autograph=False)()

    with ThreadPoolExecutor(1) as outside_the_scope:
        outside_the_scope.submit(make).result()
    return with_unequal_copies(made[0])


@SHARED.append
def gradients_and_composites(strategy):
    table = tf.Variable(np.arange(80, dtype="float32").reshape(40, 2))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, tf.cast(x[:, 0], tf.int32)) ** 2)
        slices = tape.gradient(loss, table)
        return tf.convert_to_tensor(slices), tf.RaggedTensor.from_tensor(x).flat_values, x

    return step


@SHARED.append
def strings_and_a_table(strategy):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1", "12"], [5, 6]), 0)
    return lambda x: table.lookup(tf.strings.as_string(tf.cast(x, tf.int32)))


@SHARED.append
def nested_function_and_cond(strategy):
    total = tf.Variable(0.0, **ON_READ)
    add = tf.function(lambda x: total.assign_add(x) * 1)

    def step(x):
        return tf.cond(x[0, 0] > 5, lambda: add(x[0, 0]), lambda: -x[0, 0])

    return step, copies(strategy, total)


@SHARED.append
def generator_with_a_stream_for_each_replica(strategy):
    generator = tf.random.Generator.from_seed(1)
    return lambda x: generator.normal([2])


@SHARED.append
def collectives(strategy):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = context().all_reduce("SUM", x * x)
        return total, tape.gradient(total, x), context().all_gather(x, 0)

    return step


@refused("not mirrored")
def variable_that_all_replicas_write(strategy):
    with tf.init_scope():
        total = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=f"{id(strategy)}")
        tf.raw_ops.AssignVariableOp(resource=total, value=0.0)

    def step(x):
        tf.raw_ops.AssignAddVariableOp(resource=total, value=x[0, 0])
        return tf.raw_ops.ReadVariableOp(resource=total, dtype=tf.float32)

    return step


@refused("reads the replica's index")
def index_in_python(strategy):
    return lambda x: x + context()._replica_id


@refused("merge_call")
def merge_call(strategy):
    return lambda x: context().merge_call(lambda s, y: s.reduce("SUM", y, None), (x,))


@refused("one particular copy")
def first_copy(strategy):
    variable = tf.Variable(0.0, **ON_READ)
    variable.values[0].assign(5.0)
    return lambda x: x + variable.values[0]


@SHARED.append
def replica_id_as_a_tensor(strategy):
    return lambda x: x + tf.cast(context().replica_id_in_sync_group, tf.float32)


@refused("calls Python")
def py_function(strategy):
    return lambda x: tf.py_function(lambda y: y + 1, [x], tf.float32)


@refused("PrintV2")
def printing(strategy):
    def step(x):
        tf.print("", end="")
        return x

    return step


@refused("returns a float")
def python_result(strategy):
    return lambda x: x.shape[0] / 4


@refused("returns a _UnreadVariable")
def result_of_an_assignment(strategy):
    total = tf.Variable(0.0, **ON_READ)
    return lambda x: total.assign_add(x[0, 0])


@pytest.mark.gpu_subset
@pytest.mark.parametrize("make", SHARED, ids=lambda make: make.__name__)
def test_one_trace_serves_all(make, either_size):
    run = compare(make)
    assert (run.reason, run.traces) == (None, 1)


@pytest.mark.parametrize("make", REFUSED, ids=lambda make: make.__name__)
def test_unfit_trace_is_dropped(make):
    assert REFUSED[make] in compare(make, autograph=False).reason


def test_variables_are_made_as_without_sharing_even_in_a_nested_function():
    def make(strategy):
        linear = snt.Linear(1, w_init=snt.initializers.Ones())
        inner = tf.function(lambda x: linear(x))
        return lambda x: inner(x)

    assert compare(make).reason == "it makes variables"


@pytest.mark.parametrize("dropped", [False, True])
def test_a_nested_functions_trace_serves_only_the_shared_trace_that_made_it(dropped):
    strategy = mirrored(REPLICAS, trace_once=True)
    with strategy.scope():
        total = tf.Variable(0, **ON_READ)
    add = tf.function(lambda: total.assign_add(context().replica_id_in_sync_group + 1) * 1)

    def step():
        add()
        if dropped:
            tf.print(end="")

    for _ in range(2):
        tf.function(lambda: strategy.run(step))()
        assert latest(strategy).shared != dropped
    strategy.run(step)
    assert [copy.numpy() for copy in total.values] == [3, 6, 9]


def test_one_trace_for_each_shape():
    def make(strategy):
        return lambda x: context().all_reduce("SUM", tf.reduce_sum(x)) * x.shape[0]

    assert compare(make, rows=(2, 2, 0)).traces == 2
    assert "same shapes" in compare(make, rows=(3, 2, 1)).reason


@pytest.mark.parametrize(
    "value, reason",
    [(lambda i: i, "its own int"), (tf.constant, "a constant"), (tf.Variable, "Variable")],
)
def test_arguments_that_python_can_read(value, reason):
    strategy = mirrored(REPLICAS, trace_once=True)
    values = strategy.experimental_distribute_values_from_function(
        lambda context: value(context.replica_id_in_sync_group)
    )
    result = tf.function(lambda: strategy.run(lambda i: tf.constant(2) * int(i), (values,)))()
    assert per_replica(strategy, result) == [0, 2, 4]
    assert reason in latest(strategy).reason


def test_the_callers_constants_still_give_static_shapes():
    strategy = mirrored(REPLICAS, trace_once=True)

    def step(x, times):
        return x * tf.tile(x, times).shape[0]

    run = tf.function(lambda x: strategy.run(step, (x, tf.constant([2, 1]))))
    assert per_replica(strategy, run(shares(strategy)))[0] == [[4, 8], [12, 16]]
    assert latest(strategy).shared


def test_composite_arguments_and_results(either_size):
    strategy = mirrored(REPLICAS, trace_once=True)
    with strategy.scope():
        weight = tf.Variable(2)
    rows = strategy.experimental_distribute_values_from_function(
        lambda context: tf.ragged.constant([[1], [2, context.replica_id_in_sync_group]])
    )

    def step(x, scale):
        return {"y": x["rows"] * scale, "none": None, "same": weight}

    result = tf.function(lambda x: strategy.run(step, (x,), {"scale": weight}))({"rows": rows})
    assert [y.to_list() for y in result["y"].values] == [[[2], [4, 2 * i]] for i in range(3)]
    assert (result["none"], int(result["same"])) == (None, 2)
    assert latest(strategy).shared


def test_unseeded_random_ops_differ_by_replica_and_call(either_size):
    tf.random.set_seed(None)
    (calls, _), run = outcome(lambda strategy: lambda x: tf.random.normal([]), True)
    assert run.shared
    assert len(set(np.ravel(calls))) == 2 * REPLICAS


def test_seeded_random_ops_draw_what_they_draw_without_sharing():
    def make(strategy):
        tf.random.set_seed(3)
        return lambda x: tf.random.normal([])

    try:
        assert "seeded" in compare(make).reason
    finally:
        tf.random.set_seed(None)


def test_errors_come_out(either_size):
    def checked(x):
        tf.debugging.assert_less(x[0, 0], 20.0, "too large")
        return x

    with pytest.raises(ValueError, match="Dimensions must be equal"):
        outcome(lambda strategy: lambda x: x + tf.ones([3]), True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        outcome(lambda strategy: checked, True)


@pytest.mark.gpu_subset
def test_gradient_through_run(either_size):
    def gradients(trace_once):
        strategy = mirrored(REPLICAS, trace_once=trace_once)
        with strategy.scope():
            weight = tf.Variable(2.0)

        @tf.function
        def loss(x):
            parts = strategy.run(lambda x: tf.reduce_sum(x * weight**2), (x,))
            return strategy.reduce("SUM", parts, None)

        with tf.GradientTape() as tape:
            value = loss(shares(strategy))
        assert latest(strategy).shared == trace_once
        return [float(x) for x in tape.gradient(value, weight.values)]

    assert gradients(True) == gradients(False) == [40, 200, 360]


def test_run_in_a_graph_loop(either_size):
    strategy = mirrored(REPLICAS, trace_once=True)
    with strategy.scope():
        total = tf.Variable(0.0, **ON_READ)

    def step(x):
        total.assign_add(context().all_reduce("SUM", x[0, 0]))

    @tf.function
    def run(x):
        for _ in tf.range(3):
            strategy.run(step, (x,))

    run(shares(strategy))
    assert per_replica(strategy, total) == [99] * REPLICAS
    assert latest(strategy).shared


def test_report():
    strategy = mirrored(trace_once=True)
    assert str(strategy.tracing_report()) == "No step has been traced."
    strategy.run(tf.function(lambda: tf.zeros([])))
    strategy.run(tf.function(lambda: (tf.print("", end=""), tf.zeros([]))[1]))
    report = strategy.tracing_report()
    assert [run["shared"] for run in json.loads(json.dumps(report.as_dict()))["runs"]] == [1, 0]
    assert report.runs[0].step == "<lambda>"
    assert "PrintV2" in str(report)
    assert outcome(lambda strategy: tf.identity, False)[1].reason == "trace_once is off"
