"""Changing the class name is all that a user does."""

import contextlib
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from tests.support import (
    CATALOGUE,
    DEVICE_TYPE,
    MODES,
    devices,
    executed,
    mirrored,
    per_replica,
    run_python,
)


@pytest.fixture(scope="module")
def stock():
    class Stock(tf.distribute.MirroredStrategy):
        _collective_key_base = 5000  # Other tests' stock strategies would collide with it.

    return Stock(devices())


def pair(strategy):
    with strategy.scope():
        return tf.Variable(2.0), tf.Variable(3.0)


@pytest.mark.gpu_subset
@pytest.mark.parametrize("name", CATALOGUE)
def test_a_plain_function_around_run_is_merged(name):
    build, x = CATALOGUE[name]
    strategy = mirrored()
    with strategy.scope():
        model = build()
    step = tf.function(lambda x: strategy.run(model, (x,)))
    assert executed(lambda: step(x))["_VarHandlesOp"] == 2
    np.testing.assert_allclose(per_replica(strategy, step(x)), [model(x)] * 2, atol=1e-6)


@pytest.mark.quick
@pytest.mark.gpu_subset
@pytest.mark.parametrize("merge", MODES)
def test_a_function_given_to_run_is_merged(merge):
    strategy = mirrored(merge=merge)
    a, b = pair(strategy)

    @tf.function
    def step(x):
        return tf.distribute.get_replica_context().all_reduce("SUM", a * b * x)

    ops = executed(lambda: strategy.run(step, (1.0,)))
    assert per_replica(strategy, strategy.run(step, kwargs={"x": 1.0})) == [12.0, 12.0]
    assert ops["_VarHandlesOp"] == (0 if merge == "off" else 2)
    assert ops["_ReadVariablesOp"] == (
        2 if merge == "all" or (merge, DEVICE_TYPE) == ("auto", "GPU") else 0
    )


@pytest.mark.parametrize("in_scope", [False, True])
@pytest.mark.parametrize("lazy", [False, True], ids=["tensor", "callable"])
@pytest.mark.parametrize("ours", [True, False], ids=["ours", "stock"])
def test_explain_builds_a_steps_variables_without_running_it(stock, ours, lazy, in_scope):
    strategy, variables, calls = mirrored(3) if ours else stock, [], tf.Variable(0)

    def draw():
        return tf.random.uniform([4], 1, 2)

    def replica():
        if not variables:
            variables.extend(tf.Variable(draw if lazy else draw()) for _ in range(2))
        return tf.stack(variables)

    step = tf.function(lambda: (strategy.run(replica), calls.assign_add(1))[0])
    with strategy.scope() if in_scope else contextlib.nullcontext():
        report = shared_vars.explain(step)
    assert int(calls) == 0
    assert len(report.devices) >= strategy.num_replicas_in_sync
    built = np.stack([variable.numpy() for variable in variables])
    assert len(np.unique(built)) > 4
    for result in step().values:
        np.testing.assert_array_equal(result, built)


def test_an_explicit_mode_wins_and_strategies_agree_on_the_cautious_one():
    eager, careful = mirrored(merge="all"), mirrored(merge="off")
    (a, b), (c, d) = pair(eager), pair(careful)
    assert executed(shared_vars.function(lambda: a * b, merge="off"))["_VarHandlesOp"] == 0
    assert executed(tf.function(lambda: a * b * c * d))["_VarHandlesOp"] == 0
    step = shared_vars.function(lambda: c * d)
    assert executed(lambda: careful.run(step))["_VarHandlesOp"] == 2


def test_other_functions_are_left_alone(stock):
    ours = pair(mirrored())

    def product(a, b):
        return tf.function(lambda: a * b).get_concrete_function()

    for concrete in (product(*pair(stock)), product(tf.Variable(1.0), tf.Variable(2.0))):
        assert type(concrete).__module__.startswith("tensorflow")
        assert executed(concrete)["_VarHandlesOp"] == 0
    assert executed(product(*ours))["_VarHandlesOp"] == 1


@pytest.mark.parametrize("framework", [keras, tf_keras], ids=lambda module: module.__name__)
def test_keras_gives_the_same_bits_on_the_merged_path(stock, framework):
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")

    def train(strategy):
        with strategy.scope():
            seeded = framework.initializers.GlorotUniform(seed=1)
            layers = [framework.layers.Dense(n, "tanh", kernel_initializer=seeded) for n in (4, 1)]
            model = framework.Sequential([framework.Input((3,)), *layers])
            model.compile("adam", "mse")
        calls = (
            lambda: model.fit(x, x[:, 0], 8, epochs=2, shuffle=False, verbose=0).history["loss"],
            lambda: model.evaluate(x, x[:, 0], 8, verbose=0),
            lambda: model.predict(x, 8, verbose=0),
        )
        results = []
        ops = [executed(lambda call=call: results.append(call())) for call in calls]
        return [*results, *model.get_weights()], ops

    expected, _ = train(stock)
    for merge in ("auto", "all"):
        got, ops = train(mirrored(merge=merge, like_one_device=False))
        np.testing.assert_equal(got, expected)
        assert all(counts["_VarHandlesOp"] >= 2 for counts in ops)
        assert all(counts["_ReadVariablesOp"] >= 2 for counts in ops)


def test_checkpoints_and_exports_are_tensorflows(stock, tmp_path):
    strategy, module = mirrored(), tf.Module()
    module.a, module.b = pair(strategy)
    module.product = tf.function(lambda: module.a * module.b, input_signature=[])
    module.product()
    module.a.assign(10.0)
    tf.saved_model.save(module, str(tmp_path / "model"))
    assert float(tf.saved_model.load(str(tmp_path / "model")).product()) == 30.0
    with strategy.scope():
        loaded = tf.saved_model.load(str(tmp_path / "model"))
    assert per_replica(strategy, tf.function(lambda: strategy.run(loaded.product))()) == [30.0] * 2

    a, _ = pair(stock)
    tf.train.Checkpoint(a=a).read(tf.train.Checkpoint(a=module.a).write(str(tmp_path / "c")))
    assert per_replica(stock, a) == [10.0, 10.0]


def test_autograph_and_tracing_are_as_under_tensorflow():
    strategy, traces = mirrored(), []

    def magnitude(x):
        traces.append(x)
        if x < 0:
            x = -x
        return x

    given, around = tf.function(magnitude), tf.function(lambda x: strategy.run(magnitude, (x,)))
    for x in map(tf.constant, (-2.0, 2.0)):
        assert per_replica(strategy, strategy.run(given, (x,))) == [2.0, 2.0]
        assert per_replica(strategy, around(x)) == [2.0, 2.0]
    assert len(traces) == 4


def test_a_function_with_an_input_signature_is_traced_once_for_all_shapes():
    strategy, shapes = mirrored(), []

    class Trainer:
        @tf.function(input_signature=[{"x": tf.TensorSpec([None])}, tf.TensorSpec([])])
        def step(self, batch, scale=2.0, unused=None):
            shapes.append(batch["x"].shape.as_list())
            return tf.distribute.get_replica_context().all_reduce("SUM", batch["x"][-1] * scale)

    def batch(rows, dtype=tf.float32):
        data = tf.data.Dataset.from_tensors({"x": tf.range(rows, dtype=dtype)})
        return next(iter(strategy.experimental_distribute_dataset(data)))

    trainer = Trainer()
    step = trainer.step
    assert per_replica(strategy, strategy.run(step, (batch(2),))) == [2, 2]
    assert per_replica(strategy, strategy.run(step, (batch(5),), {"scale": 10})) == [60, 60]
    assert shapes == [[None], [None]]
    assert per_replica(strategy, strategy.run(step, kwargs={"batch": {"x": [3.0]}})) == [12, 12]
    with pytest.raises(TypeError, match="int32"):
        strategy.run(step, (batch(2, tf.int32),))
    with pytest.raises(TypeError, match="only the 2 arguments of its input_signature"):
        strategy.run(step, (batch(2),), {"unused": 1})


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_the_report_outlives_the_variables(traced):
    strategy, made = mirrored(3), {}
    assert strategy.sharing_report() == "No replica has created a variable."

    def step():
        replica = tf.distribute.get_replica_context()._replica_id
        if replica not in made:
            made[replica] = tf.Variable([1.0], name="gain")
        return made[replica] * 2

    fn = tf.function(step) if traced else step
    strategy.run(fn)
    strategy.run(fn)
    assert made[0] is made[1] is made[2]
    variable = weakref.ref(made[0])
    made.clear()
    del fn
    gc.collect()
    gc.collect()
    assert variable() is None
    assert "gain (1,) float32 1, 2 path" in " ".join(strategy.sharing_report().split())


def test_a_dropped_strategy_is_freed():
    step = tf.function(lambda: tf.constant(1.0))
    strategy = mirrored()
    strategy.run(step)
    dropped = weakref.ref(strategy)
    del strategy
    gc.collect()
    assert dropped() is None


def test_in_a_tf1_graph():
    with tf.Graph().as_default():
        strategy = mirrored()
        doubled = strategy.run(lambda: tf.Variable(3.0, name="w") * 2)
        total = strategy.reduce("SUM", doubled, None)
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as s:
            s.run(tf.compat.v1.global_variables_initializer())
            assert s.run(total) == 12.0


@pytest.mark.quick
def test_devices_as_people_write_them():
    logical = tf.config.list_logical_devices("CPU")
    written = [" cpu:3", "/device:CPU:2", logical[1], "/job:localhost/replica:0/task:0/cpu:0"]
    devices = shared_vars.MirroredStrategy(written).extended.worker_devices
    assert [device[-5:] for device in devices] == ["CPU:3", "CPU:2", "CPU:1", "CPU:0"]
    for one in ("CPU:0", "cpu", tf.config.list_physical_devices("CPU")):
        assert shared_vars.MirroredStrategy(one).extended.worker_devices == devices[-1:]
    everything = tf.config.list_logical_devices("GPU") or logical
    assert shared_vars.MirroredStrategy().num_replicas_in_sync == len(everything)


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        (["CPU:0", "CPU:9"], ValueError, r"'CPU:9' does not exist.*CPU:3.*split_cpu"),
        (["GPU:99"], ValueError, "'GPU:99' does not exist"),
        (["/job:worker/task:1/cpu:0"], ValueError, "does not exist"),
        (["cuda:0"], ValueError, "not a device name"),
        (["cpu:0", "/device:CPU:0"], ValueError, "listed twice"),
        ([], ValueError, "empty"),
        ([0, 1], TypeError, "a name such as"),
        (2, TypeError, "must be a list"),
    ],
)
def test_bad_devices(devices, error, message):
    with pytest.raises(error, match=message):
        shared_vars.MirroredStrategy(devices)


def test_split_cpu_once_tensorflow_has_started():
    tf.constant(0)
    assert shared_vars.split_cpu(2) == ["/device:CPU:0", "/device:CPU:1"]
    with pytest.raises(RuntimeError, match="already started with 4"):
        shared_vars.split_cpu(5)
    with pytest.raises(ValueError, match="1 or more"):
        shared_vars.split_cpu(0)


def test_one_cpu_by_default_is_announced_once():
    output = run_python(
        "-c",
        """
import warnings
import tensorflow as tf
import shared_vars
tf.config.set_visible_devices([], "GPU")
one, many = shared_vars.MirroredStrategy, shared_vars.MultiWorkerMirroredStrategy
for make, given in ((one, ["CPU:0"]), (one, None), (one, None), (many, None)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make(given)
    print([x.filename for x in caught if "on one CPU" in str(x.message)])
""",
    )
    assert output.splitlines() == ["[]", "['<string>']"] * 2


def test_importing_changes_nothing():
    output = run_python(
        "-c",
        """
import sys
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import transform
before = set(sys.modules)
import shared_vars
from shared_vars import *
print(sorted({"keras", "tf_keras", "sonnet"} & (set(sys.modules) - before)))
print(transform.CONCRETE_FUNCTION_CALLBACKS, transform.FUNC_GRAPH_TRANSFORMS)
print(len(shared_vars.split_cpu(3)), len(tf.config.list_logical_devices("CPU")))
""",
    )
    assert output.splitlines() == ["[]", "[] []", "3 3"]
