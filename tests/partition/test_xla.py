"""What XLA is given of a partitioned step, and what the report says of the rest."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.partition import comparing

_BATCH = comparing.numbers(5, 4)
_unconverted = tf.autograph.experimental.do_not_convert


def _noisy(x, seed=1):
    return x * tf.random.stateless_uniform(tf.shape(x), [seed, 2])


def _centred(x):
    return x - tf.reduce_mean(x, 0)


def _gradient_of(fn):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(fn(x)))
        return tape.gradient(loss, x)

    return _unconverted(gradient)


def _loop(x, turn, shape=None, **options):
    shapes = (tf.TensorShape([]), shape or x.shape)
    return tf.while_loop(
        lambda i, x: i < 3, lambda i, x: (i + 1, turn(x, i)), (0, x), shapes, **options
    )[1]


def _cond(x, branch):
    return tf.cond(tf.reduce_sum(x) > -99, lambda: tf.tanh(branch(x)), lambda: x * x)


def _masked(x):
    return tf.reduce_mean(tf.boolean_mask(_noisy(x), x > 0)) * x


def _compiled_functions(step):
    library = step.concrete_function(_BATCH).graph.as_graph_def().library
    return [x for x in library.function if x.attr["_XlaMustCompile"].b]


def _check(fn, reference):
    """Returns the partitioned step, and each type of op that XLA was not given, with the reason."""
    strategy = support.mirrored(2)
    step = comparing.partitioned(strategy, _unconverted(fn), compiled=True)
    np.testing.assert_allclose(step(_BATCH), reference(tf.constant(_BATCH)), atol=1e-5)
    run = strategy.tracing_report().runs[-1]
    assert run.compiled == (not run.uncompiled)
    assert all(x.reason in str(strategy.tracing_report()) for x in run.uncompiled)
    return step, {x.op: x.reason for x in run.uncompiled}


@support.needs_xla
@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (lambda x: _noisy(_centred(x)), None, None),
        (lambda x: _loop(x, _noisy, maximum_iterations=3), None, None),
        (lambda x: _centred(_loop(x, _noisy, maximum_iterations=3)), "While", "a list"),
        (lambda x: _cond(x, _noisy), "If", "no kernel for Optional"),
        (lambda x: _cond(x, lambda x: _noisy(_centred(x))), "OptionalNone", "no kernel"),
        (_masked, "GatherV2", "depend on the data"),
    ],
    ids=["exchange", "loop", "loop and exchange", "cond", "cond with exchange", "mask"],
)
def test_draws_are_those_of_one_device_under_xla(fn, op, reason):
    _, left_out = _check(_gradient_of(fn), tf.function(_gradient_of(fn), jit_compile=True))
    assert bool(left_out) == bool(op)
    assert not op or any(x.endswith(op) and reason in why for x, why in left_out.items())


@support.needs_xla
@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (lambda x: tf.strings.to_number(tf.strings.as_string(x * 2)) + 1, "AsString", "no kernel"),
        (lambda x: tf.numpy_function(np.sin, [x * 2], x.dtype), "PyFunc", "no kernel"),
        (lambda x: tf.math.special.bessel_j0(x * 2) + 1, "BesselJ0", "no kernel"),
        (_gradient_of(lambda x: _loop(x, lambda x, _: x * x)), "List", "maximum_iterations"),
        (
            lambda x: _loop(x * 2, lambda x, _: tf.tile(x, [1, 2]), tf.TensorShape([5, None])),
            "While",
            "a shape changes",
        ),
    ],
    ids=["strings", "python", "no kernel", "endless list", "growing loop"],
)
def test_what_xla_cannot_take_still_runs_and_the_rest_is_compiled(fn, op, reason):
    step, left_out = _check(fn, fn)
    assert any(x.endswith(op) and reason in why for x, why in left_out.items()), left_out
    assert _compiled_functions(step)


@support.needs_xla
def test_shapes_that_depend_on_the_data_never_enter_compiled_code():
    """XLA would compile again for each new one."""
    step = comparing.partitioned(support.mirrored(1), _gradient_of(_masked), compiled=True)
    arguments = [x for fn in _compiled_functions(step) for x in fn.arg_attr.values()]
    shapes = [tf.TensorShape(x.attr["_output_shapes"].list.shape[0]) for x in arguments]
    assert shapes
    assert all(x.is_fully_defined() for x in shapes)


@support.needs_xla
@pytest.mark.parametrize("gradient_is_inside", [False, True])
def test_a_cond_in_a_compiled_function(gradient_is_inside):
    def body(x):
        return _cond(x, lambda x: _centred(x) * x)

    inner = _gradient_of(body) if gradient_is_inside else body
    inner = tf.function(inner, jit_compile=True, autograph=False)
    step = support.mirrored(3).partition(inner if gradient_is_inside else _gradient_of(inner))
    np.testing.assert_allclose(step(_BATCH), _gradient_of(body)(tf.constant(_BATCH)), atol=1e-5)


@pytest.mark.gpu_subset
def test_a_step_runs_on_devices_that_have_no_compiler():
    _, left_out = _check(_centred, _centred)
    expected = {"all": "XLA has no compiler for these devices"} if support.EMULATED else {}
    assert left_out == expected
