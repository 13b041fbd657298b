"""Which variable a replica gets, and when it gets an error."""

import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

from shared_vars import VariableMismatchError, make_fn
from tests.support import each_replica, every_framework, mirrored, multiplier, per_replica


def towers(build, count=2):
    store, results = {}, []
    for device in range(count):
        with tf.variable_creator_scope(make_fn(store, device)):
            results.append(build(device))
    return results


def value(initial, path):
    scope, _, name = path.rpartition("/")
    with tf.name_scope(scope):
        return float(tf.Variable(initial, name=name).numpy())


@every_framework
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_a_shared_lazy_layer_does_not_shift_the_next_one(framework, traced):
    strategy, heads = mirrored(3), {}
    with strategy.scope():
        trunk = multiplier(framework, 7.0)

    def step():
        replica = tf.distribute.get_replica_context()._replica_id
        if replica not in heads:
            heads[replica] = multiplier(framework, 3.0)
        return heads[replica](trunk(tf.ones([1, 1])))[0, 0]  # Two creations on one line.

    result = strategy.run(tf.function(step) if traced else step)
    assert per_replica(strategy, result) == [21.0] * 3


@every_framework
def test_a_layer_of_the_first_replica_alone_is_passed_over(framework):
    def build(replica):
        layers = [("probe", 5.0)] * (replica == 0) + [("output", 2.0)]
        return [multiplier(framework, k, name)(tf.ones([1, 1])).numpy() for name, k in layers][-1]

    np.testing.assert_array_equal(each_replica(build), [[[2.0]]] * 2)


@pytest.mark.parametrize(
    "paths", [("u_21", "u_22", "u_3"), ("m", "m_1", "m_2"), ("a/w", "b/w", "a_1/w")]
)
def test_paths_survive_any_order(paths):
    orders = list(itertools.permutations(enumerate(paths)))
    got = towers(lambda d: {p: value(float(i), p) for i, p in orders[d]}, len(orders))
    assert got == [{path: float(i) for i, path in enumerate(paths)}] * len(orders)


@pytest.mark.parametrize("pattern", ["conv_{}/w", "w_{}", "conv_{}_w_velocity", "net_{0}/fc_{0}/w"])
def test_running_counters_are_ignored(pattern):
    counter = itertools.count(95)
    got = towers(
        lambda d: [value(d * 10.0 + i, pattern.format(next(counter))) for i in range(4)], 3
    )
    assert got == [[0.0, 1.0, 2.0, 3.0]] * 3


@pytest.mark.parametrize(
    "pattern", ["enc{}/slot_{}_m", "tower_{1}/w{0}", "adam/enc{}_dense_{}_kernel_momentum"]
)
def test_a_fixed_number_counts_beside_a_running_counter(pattern):
    counter, numbers = itertools.count(95), ["", "_1", "_12"]
    orders = [order for size in (3, 1) for order in itertools.permutations(range(3), size)]
    got = towers(
        lambda d: [value(i, pattern.format(numbers[i], next(counter))) for i in orders[d]],
        len(orders),
    )
    assert got == [list(order) for order in orders]


def test_unnamed_variables_follow_their_lines_in_any_order():
    def first():
        return float(tf.Variable(1.0).numpy())

    def second():
        return float(tf.Variable(2.0).numpy())

    got = towers(lambda d: {f.__name__: f() for f in ((second, first) if d else (first, second))})
    assert got == [{"first": 1.0, "second": 2.0}] * 2


def test_towers_under_unrelated_scopes_match_by_the_rest_of_the_path():
    def build(prefix, parts):
        return {part: value(float(len(part)), f"{prefix}/{part}/w") for part in parts}

    store = {}
    with tf.variable_creator_scope(make_fn(store, 0)):
        left = build("left", ["encoder", "head"])
    with tf.variable_creator_scope(make_fn(store, 1)):
        right = build("right", ["head", "encoder"])
    assert left == right == {"encoder": 7.0, "head": 4.0}


def test_towers_written_out_twice_share_in_order():
    store = {}
    with tf.variable_creator_scope(make_fn(store, 0)):
        a, b = tf.Variable(1.0), tf.Variable(2.0)
    with tf.variable_creator_scope(make_fn(store, 1)):
        assert tf.Variable(0.0) is a
        assert tf.Variable(0.0) is b


def test_the_documented_undecidable_case_goes_by_order():
    got = towers(lambda d: [value(x, "w") for x in ([2.0] if d else [1.0, 2.0])])
    assert got == [[1.0, 2.0], [1.0]]


def test_path_against_site_is_refused():
    def build(device):
        value(1.0, "w_2" if device else "w_1")
        value(2.0, "w_1" if device else "w_2")

    with pytest.raises(VariableMismatchError, match=r"'w_2', which is ambiguous"):
        towers(build)


@pytest.mark.parametrize("scope", ["", "tower_{}/"])
def test_counters_that_overlap_by_chance_are_refused(scope):
    with pytest.raises(VariableMismatchError, match=f"only '{scope.format(0)}w_1' is left"):
        towers(lambda d: [value(0.0, f"{scope.format(d)}w_{d + i}") for i in (1, 2, 3)])


def test_a_longer_loop_does_not_take_a_variable_from_another_line():
    def build(device):
        for _ in range(2 + device):
            tf.Variable(1.0)
        if device == 0:
            tf.Variable(2.0)

    with pytest.raises(VariableMismatchError, match="already has every such variable"):
        towers(build)


@every_framework
def test_a_layer_that_the_first_replica_lacks_is_refused(framework):
    def build(replica):
        if replica:
            multiplier(framework, 1.0, "stray")(tf.ones([1, 1]))
        multiplier(framework, 1.0, "output")(tf.ones([1, 1]))

    with pytest.raises(VariableMismatchError, match=r"(?s)stray/.*nearest:.*output/"):
        each_replica(build)


ON_READ = tf.VariableSynchronization.ON_READ


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"initial_value": [0.0, 0.0]}, r"shape \(2,\).*shape \(1,\)"),
        ({}, {"initial_value": lambda: [0.0], "shape": [3]}, r"shape \(3,\).*shape \(1,\)"),
        ({"initial_value": lambda: [0.0, 0.0]}, {}, r"shape \(1,\).*shape \(2,\)"),
        ({}, {"shape": tf.TensorShape(None)}, "shape <unknown>"),
        ({}, {"initial_value": [0]}, "dtype int32.*dtype float32"),
        ({}, {"initial_value": np.zeros(1)}, "dtype float64.*dtype float32"),
        ({}, {"dtype": "float16"}, "dtype float16"),
        ({"trainable": False}, {}, "trainable True.*trainable False"),
        ({"trainable": False}, {"synchronization": ON_READ}, "ON_READ.*ON_WRITE"),
        ({"aggregation": tf.VariableAggregation.MEAN}, {}, "aggregation NONE.*aggregation MEAN"),
    ],
)
def test_a_different_variable_is_refused(first, second, message):
    with pytest.raises(VariableMismatchError, match=message):
        towers(lambda d: tf.Variable(**{"initial_value": [0.0], **(second if d else first)}))


@pytest.mark.parametrize(
    "second",
    [
        {"initial_value": np.ones(1), "dtype": tf.float32},
        {"initial_value": [tf.constant(1.0)]},
        {"initial_value": lambda: 1 / 0},
        {"trainable": True, "synchronization": tf.VariableSynchronization.ON_WRITE},
        {"aggregation": tf.compat.v1.VariableAggregation.NONE},
    ],
)
def test_the_same_variable_said_another_way_is_shared(second):
    a, b = towers(lambda d: tf.Variable(**{"initial_value": [0.0], **(second if d else {})}))
    assert a is b


def test_an_outer_creator_may_change_the_request():
    def freeze(next_creator, **arguments):
        return next_creator(**{**arguments, "trainable": False})

    with tf.variable_creator_scope(freeze):
        a, b = towers(lambda _: tf.Variable(1.0))
    assert a is b
    assert not a.trainable


def test_variables_made_by_an_initializer_shift_nothing():
    got = towers(lambda _: tf.Variable(lambda: tf.Variable(1.0) + 1).numpy())
    assert got == [2.0, 2.0]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_the_error_says_what_where_and_what_to_do(traced):
    def build_head():
        tf.Variable(tf.zeros([4]), name="bias")
        replica = tf.distribute.get_replica_context()._replica_id
        with tf.name_scope("head"):
            tf.Variable(tf.zeros([64, 10 + 2 * replica]), name="kernel")

    with pytest.raises(VariableMismatchError) as caught:
        mirrored().run(tf.function(build_head) if traced else build_head)
    source = f"test_matching.py:{build_head.__code__.co_firstlineno + 4} in build_head"
    message = re.sub(r"\s+", " ", str(caught.value))
    assert isinstance(caught.value, RuntimeError)
    assert (
        "replica 1 asked for 'head/kernel' with shape (64, 12), "
        "but the first device made it with shape (64, 10)."
    ) in message
    assert f"first device: {source}" in message
    assert f"replica 1: {source}" in message
    assert "nearest:" in message
    assert "'bias'" in message
    assert "Give the layer its own name" in message
