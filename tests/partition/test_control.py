"""Conds, loops, containers and calls, with their gradients."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.partition import comparing

_WEIGHTS = comparing.numbers(2, 2, seed=3) / 2
LOCAL, JOINT = {}, {}  # The steps that need no gather, and the others.


def local(fn):
    LOCAL[fn.__name__] = fn


def joint(fn):
    JOINT[fn.__name__] = fn


def _repeat(rounds, body, x, **options):
    return tf.while_loop(lambda i, x: i < rounds, lambda i, x: (i + 1, body(x)), (0, x), **options)[
        1
    ]


def _centred(x):
    return x - tf.reduce_mean(x, 0)


def _gradient(fn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(tf.sin(fn(x)))
    return tape.gradient(y, x)


@local
def cond_on_a_sum(x, w):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(x @ w), lambda: x * x)


@local
def cond_with_sums_inside(x, w):
    return tf.cond(tf.shape(x)[0] > 2, lambda: _centred(x @ w) ** 2, lambda: tf.zeros_like(x))


@local
def cond_whose_branches_keep_unlike_tensors(x, w):
    def choose(x):
        return tf.cond(tf.shape(x)[0] > 2, lambda: tf.tanh(_centred(x) @ w), lambda: x @ tf.sin(w))

    return tf.function(choose, autograph=False)(x)


@local
def cond_of_a_sum_and_a_constant(x, w):
    return tf.cond(tf.shape(x)[0] > 2, lambda: tf.reduce_sum(x @ w), lambda: tf.reduce_sum(w))


@joint
def branch_that_only_fits_five_rows(x, w):
    five = tf.range(5.0)[:, None, None] * w[0]
    return tf.cond(tf.shape(x)[0] == 5, lambda: x + five, lambda: x)


@local
def case_with_a_default(x, w):
    branches = [lambda: x @ w, lambda: _centred(x), lambda: tf.ones_like(x) * w[0]]
    return tf.switch_case(tf.shape(x)[0] - 1, branches)


@joint
def branches_split_along_other_axes(x, w):
    return tf.cond(tf.shape(x)[0] > 2, lambda: x @ w, lambda: tf.transpose(x, [1, 0, 2]))


@local
def loop_of_no_rounds_or_some(x, w):
    return _repeat(tf.shape(x)[0] % 4, lambda x: tf.tanh(x @ w), x)


@local
def loop_with_sums_inside(x, w):
    return _repeat(3, lambda x: _centred(tf.tanh(x @ w)), x)


@local
def loop_until_all_rows_are_small(x, w):
    return tf.while_loop(lambda x: tf.reduce_max(tf.abs(x)) > 0.3, lambda x: [x @ w / 2], [x])[0]


@local
def loop_that_adds_up(x, w):
    return _repeat(2, lambda total: total * w[0, 0] + tf.reduce_sum(x), 1.0)


@local
def loop_whose_variables_swap(x, w):
    return sum(_repeat(3, lambda pair: (tf.sin(pair[1]), pair[0] @ w), (tf.ones(tf.shape(x)), x)))


@joint
def loop_whose_rows_grow(x, w):
    invariants = (tf.TensorShape([]), tf.TensorShape([None, 3, 2]))
    grown = _repeat(2, lambda y: tf.concat([y, x], 0), x, shape_invariants=invariants)
    return tf.stop_gradient(grown) @ w


@local
def nested_loops_and_conds(x, w):
    def inner(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x @ w), lambda: tf.cos(x))

    return _repeat(2, lambda x: _repeat(2, inner, x), x)


@local
def scan_over_time(x, w):
    steps = tf.transpose(x, [1, 0, 2])
    return tf.scan(lambda h, x: tf.tanh(h @ w + x), steps, tf.zeros([tf.shape(x)[0], 2]))


@joint
def map_over_rows(x, w):
    return tf.map_fn(lambda row: tf.tanh(row @ w), x)


@joint
def scan_over_rows(x, w):
    return tf.scan(lambda total, row: tf.tanh(total @ w + row), x)


@local
def growing_array(x, w):
    array = tf.TensorArray(x.dtype, 0, dynamic_size=True)
    return _repeat(2, lambda a: a.write(a.size(), x @ w), array).stack()


@joint
def concatenated_array(x, w):
    return tf.TensorArray(x.dtype, 2).write(0, x @ w).write(1, x).concat()


@joint
def array_of_unlike_items(x, w):
    array = tf.TensorArray(x.dtype, 2, infer_shape=False).write(0, x).write(1, tf.ones([7, 3, 2]))
    return tf.stop_gradient(array.read(1)) @ w + tf.stop_gradient(tf.reduce_sum(array.read(0)))


@local
def second_gradient(x, w):
    return _gradient(lambda x: _centred(tf.tanh(x * w[0])), x)


@joint
def second_gradient_of_a_cond(x, w):
    return _gradient(
        lambda x: tf.cond(tf.shape(x)[0] > 2, lambda: tf.tanh(x @ w), lambda: x * x), x
    )


@joint
def second_gradient_of_a_loop(x, w):
    return _gradient(lambda x: _repeat(2, lambda x: _centred(tf.tanh(x @ w)), x), x)


@local
def nested_functions(x, w):
    inner = tf.function(lambda x: _centred(x @ w), autograph=False)
    return tf.function(lambda x: inner(tf.sin(inner(x))), autograph=False)(x)


@local
def recomputed_and_custom_gradients(x, w):
    @tf.custom_gradient
    def odd(x):
        return tf.sin(x), _centred

    return odd(tf.recompute_grad(lambda x: tf.tanh(_centred(x)))(x @ w))


def _with_gradients(steps, w):
    def step(batch):
        results = {}
        for name, fn in steps.items():
            x = -batch
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = fn(x, w)
                loss = tf.reduce_sum(tf.sin(y))
            results[name] = y, tape.gradient(loss, [x, w], unconnected_gradients="zero")
        return results

    return tf.autograph.experimental.do_not_convert(step)


def check(steps, counts, strategy=None):
    """Returns the ops that something was gathered for. Several counts leave the rows open."""
    strategy = strategy or support.mirrored(3)
    with strategy.scope():
        w = tf.Variable(_WEIGHTS)
    step = comparing.partitioned(strategy, _with_gradients(steps, w), len(counts) > 1)
    reference = _with_gradients(steps, tf.Variable(_WEIGHTS))
    for rows in counts:
        batch = tf.constant(comparing.numbers(sum(rows), 3, 2, seed=sum(rows)))
        comparing.assert_agree(step(comparing.shares(strategy, batch, rows)), reference(batch))
    return comparing.gathers(strategy)


_SLOW = ["second_gradient_of_a_loop"]
_OPEN = [(2, 2, 1), (0, 3, 1), (1, 1, 0), (0, 0, 1)]


@pytest.mark.parametrize(
    "counts", [_OPEN, pytest.param([(3, 0, 2)], marks=pytest.mark.soak)], ids=["open", "static"]
)
def test_control_flow_stays_on_shares(counts):
    assert check(LOCAL, counts) == []


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.soak] * (x in _SLOW)) for x in JOINT]
)
def test_control_flow_that_relates_rows(name):
    """Each has a trace of its own, since one gathered container makes all of them whole."""
    check({name: JOINT[name]}, _OPEN)


@support.needs_xla
def test_compiled_functions_inside():
    def step(x, w):
        def body(x):
            return tf.tanh(_centred(x) @ w)

        return tf.function(body, jit_compile=True, autograph=False)(x)

    assert check({"compiled": step}, [(3, 0, 2)]) == []


def test_a_loaded_model(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None, 3, 2]), tf.TensorSpec([2, 2])])
    def model(x, w):
        return _repeat(2, _centred, LOCAL["cond_on_a_sum"](x, w)) * module.scale

    module = tf.Module()
    module.scale, module.model = tf.Variable(np.float32(2)), model
    tf.saved_model.save(module, str(tmp_path))
    strategy = support.mirrored(3)
    with strategy.scope():
        loaded = tf.saved_model.load(str(tmp_path))

    def step(x, w):
        return (module if tf.executing_eagerly() else loaded).model(x, tf.convert_to_tensor(w))

    assert check({"loaded": step}, _OPEN, strategy) == []
