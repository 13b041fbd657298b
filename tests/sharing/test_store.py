"""`make_fn` and `VariableStore` with each framework, in each mode, and on threads."""

import copy
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras
from tensorflow.python.distribute import shared_variable_creator

from shared_vars import VariableMismatchError, VariableStore, make_fn
from tests.support import devices, every_framework, mirrored, multiplier

v1 = tf.compat.v1
either_store = pytest.mark.parametrize("new_store", [dict, VariableStore])


def sharing(store, device):
    return tf.variable_creator_scope(make_fn(store, device))


def handles(variables):
    return [id(variable.handle) for variable in variables]


@either_store
@pytest.mark.parametrize("framework", [keras, tf_keras], ids=lambda module: module.__name__)
def test_keras_towers_share_weights_and_slots(new_store, framework):
    store, towers = new_store(), []
    for device, name in enumerate(devices(3)):
        with tf.device(name), sharing(store, device):
            layers = [framework.layers.Dense(3) for _ in range(11)]
            model = framework.Sequential([framework.Input((3,)), *layers])
            optimizer = framework.optimizers.Adam()
            optimizer.build(model.trainable_variables)
            towers.append([*model.weights, *optimizer.variables])
    assert len(set(handles(towers[0]))) == len(towers[0]) > 60
    assert handles(towers[0]) == handles(towers[1]) == handles(towers[2])


def test_sonnet_towers_share_weights_and_slots():
    store, towers = VariableStore(), []
    for device in range(2):
        with store.scope(device):
            model, optimizer = snt.nets.MLP([2, 2]), snt.optimizers.Adam(0.1)
            model(tf.ones([1, 2]))
            optimizer.apply([tf.ones_like(v) for v in model.variables], model.variables)
            towers.append([*model.variables, *optimizer.m, *optimizer.v])
    assert len(set(handles(towers[0]))) == 12
    assert handles(towers[0]) == handles(towers[1])


@every_framework
def test_towers_built_inside_a_function(framework):
    store = VariableStore()
    layers = [multiplier(framework, factor) for factor in (3.0, 100.0)]

    @tf.function
    def run(x):
        outputs = []
        for device, layer in enumerate(layers):
            with store.scope(device):
                outputs.append(layer(x)[0, 0])
        return tf.stack(outputs)

    assert run(tf.ones([1, 1])).numpy().tolist() == [3.0, 3.0]


@pytest.mark.parametrize("use_resource", [True, False])
def test_towers_in_a_tf1_graph(use_resource):
    with tf.Graph().as_default():
        store, outputs = {}, []
        for device in range(12):
            with v1.variable_scope(f"tower_{device}"), sharing(store, device):
                init = v1.constant_initializer(device + 1.0)
                w = v1.get_variable("w", [], initializer=init, use_resource=use_resource)
                outputs.append(w + tf.Variable(10.0 * (device + 1), name="b"))
        assert len(v1.global_variables()) == 2
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            assert session.run(outputs) == [11.0] * 12


def test_get_variable_runs_its_initializer_once_and_checks_the_shape():
    store, calls = {}, []

    def initializer(shape, dtype):
        calls.append(shape)
        return tf.zeros(shape, dtype)

    def get(device, shape):
        with sharing(store, device):
            return v1.get_variable("w", shape, initializer=initializer)

    assert get(0, [2]) is get(1, [2])
    assert calls == [[2]]
    with pytest.raises(VariableMismatchError, match="shape"):
        get(2, [3])


def test_a_dict_has_tensorflows_layout_and_either_side_may_fill_it():
    ours, theirs = {}, {}
    with sharing(ours, 0):
        a, b = tf.Variable(1.0, name="w"), tf.Variable(2.0, name="w_1")
    assert {name: handles(found) for name, found in ours.items()} == {"w": handles([a, b])}

    with tf.variable_creator_scope(shared_variable_creator.make_fn(theirs, 0)), tf.name_scope("a"):
        c = tf.Variable(3.0, name="w")
    with sharing(theirs, 1), tf.name_scope("a"):
        assert tf.Variable(0.0, name="w_1") is c


def test_each_creator_starts_over_but_a_scope_carries_on():
    store = VariableStore()
    with store.scope(0):
        made = [tf.Variable(0.0) for _ in range(2)]
    for expected in made:
        with sharing(store, 1):
            assert tf.Variable(0.0) is made[0]
        with store.scope(1):
            assert tf.Variable(0.0) is expected


@either_store
def test_clear_releases_the_variables(new_store):
    store = new_store()
    for device in range(2):
        with sharing(store, device):
            variable = weakref.ref(tf.Variable(1.0))
    gc.collect()
    assert variable() is not None
    store.clear()
    gc.collect()
    assert variable() is None
    with sharing(store, 1), pytest.raises(VariableMismatchError, match="has made no variables"):
        tf.Variable(1.0)


def test_report_shows_who_shares_and_what_is_unclaimed():
    store = VariableStore()
    assert store.report() == "No variables stored."
    for device in range(3):
        with store.scope(device):
            for name in ("kernel", "spare")[: 1 if device else 2]:
                tf.Variable([1.0, 2.0], name=name)
    header, kernel, spare, summary = (" ".join(x.split()) for x in store.report().splitlines())
    assert header == "variable shape dtype shared with matched by created at"
    assert kernel.startswith("kernel (2,) float32 1, 2 path test_store.py:")
    assert spare.startswith("spare (2,) float32 unclaimed test_store.py:")
    assert summary == "1 shared, 1 unclaimed."


def test_a_report_is_a_string_that_converts_to_json():
    store, strategy = VariableStore(), mirrored()
    for empty in (store.report(), strategy.sharing_report()):
        assert isinstance(empty, str)
        assert empty.as_dict() == {"variables": [], "shared": 0, "unclaimed": 0}

    def build():
        tf.Variable([1.0, 2.0], name="kernel")

    for device in range(2):
        with store.scope(device):
            build()
    strategy.run(build)
    entry = {
        "path": "kernel",
        "shape": [2],
        "dtype": "float32",
        "shared_with": [1],
        "matched_by": ["path"],
        "created_at": f"test_store.py:{build.__code__.co_firstlineno + 1} in build",
    }
    for report in (store.report(), strategy.sharing_report(), copy.deepcopy(store.report())):
        assert str(report) == f"{report}" == report
        converted = json.loads(json.dumps(report.as_dict()))
        assert converted == report.as_dict() == {"variables": [entry], "shared": 1, "unclaimed": 0}


def test_a_tower_keeps_a_variable_of_its_own_outside_the_scope():
    store, averages, heads = VariableStore(), [], []
    for index, device in enumerate(devices(2)):
        with tf.device(device):
            with store.scope(index):
                weight = tf.Variable(2.0, name="weight")
            loss = tf.Variable(weight * (index + 1), trainable=False, name="loss")
            average = tf.train.ExponentialMovingAverage(0.5)
            average.apply([loss])
            averages.append(average.average(loss))
            with store.scope(index):
                heads.append(tf.Variable(3.0, name="weight"))
    assert [float(average.numpy()) for average in averages] == [2.0, 4.0]
    assert heads[0] is heads[1] is not weight


def test_towers_of_a_tf1_graph_average_their_own_losses():
    with tf.Graph().as_default():
        store, updates, averages = VariableStore(), [], []
        for index in range(2):
            with tf.name_scope(f"tower_{index}"):
                with store.scope(index):
                    loss = tf.Variable(2.0, name="weight") * (index + 1)
                average = tf.train.ExponentialMovingAverage(0.5)
                updates.append(average.apply([loss]))
                averages.append(average.average(loss))
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            session.run(updates)
            assert session.run(averages) == [1.0, 2.0]


def on_threads(tower):
    """Runs four towers, the first of them last."""
    others_started = threading.Barrier(4)

    def run(device):
        others_started.wait()
        return tower(device)

    with ThreadPoolExecutor(4) as pool:
        return [pool.submit(run, device) for device in (3, 2, 1, 0)]


def test_threads_wait_for_the_first_device():
    store = VariableStore()

    def tower(device):
        with store.scope(device):
            return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).weights

    towers = [future.result() for future in on_threads(tower)]
    assert [handles(weights) for weights in towers] == [handles(towers[-1])] * 4


def test_threads_fail_with_the_first_devices_error():
    store, error = VariableStore(), KeyError("no such layer")

    def tower(device):
        with store.scope(device):
            if device == 0:
                raise error

    assert [future.exception() for future in on_threads(tower)] == [error] * 4


def test_a_retry_does_not_share_the_failed_attempts_variables():
    store = VariableStore()

    def build(device, initial, fail=False):
        with store.scope(device):
            variable = tf.Variable(initial)
            if fail:
                raise KeyError
        return variable

    with pytest.raises(KeyError):
        build(0, 1.0, fail=True)
    assert build(0, 2.0) is build(1, 3.0)


def test_waiting_ends():
    store = VariableStore()
    with pytest.raises(TimeoutError, match="has not entered"), store.scope(1, timeout=0.01):
        pass
    with store.scope(0), pytest.raises(RuntimeError, match="inside scope"), store.scope(1):
        pass


@pytest.mark.parametrize(
    ("device_id", "error"),
    [("0", TypeError), (1.0, TypeError), (True, TypeError), (-1, ValueError)],
)
def test_a_bad_device_id(device_id, error):
    with pytest.raises(error, match="device_id"):
        make_fn({}, device_id)
    with pytest.raises(error, match="device_id"):
        VariableStore().scope(device_id)


@pytest.mark.parametrize(
    ("store", "error"), [(None, TypeError), ([], TypeError), ({"w": 1}, ValueError)]
)
def test_a_bad_store(store, error):
    with pytest.raises(error, match="store"):
        make_fn(store, 0)
