"""`shared_vars.function` does all that `tf.function` does, and merges."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import shared_vars
from tests.support import CATALOGUE, DEVICE_TYPE, MODES, executed, mirrored

ONE = 1.0
# The handle and read ops of a `Line` under "auto". A CPU gains nothing by merging its reads.
AUTO = 1, int(DEVICE_TYPE != "CPU")


class Line(tf.Module):
    def __init__(self, w=2.0, b=1.0):
        self.w, self.b = tf.Variable(w), tf.Variable(b)

    def plain(self, x):
        return self.w * x + self.b

    @shared_vars.function
    def bare(self, x):
        return self.plain(x)

    @shared_vars.function(merge="all", input_signature=[tf.TensorSpec(None)])
    def typed(self, x):
        return self.plain(x)


def merged_ops(call):
    ops = executed(call)
    return ops["_VarHandlesOp"], ops["_ReadVariablesOp"]


@pytest.mark.parametrize("name", CATALOGUE)
def test_real_models_give_the_same_bits(name):
    build, x = CATALOGUE[name]
    model, x = build(), tf.constant(x)

    def call(x):
        return model(x)

    expected = tf.function(call)(x)
    for merge in MODES:
        fn = shared_vars.function(call, merge=merge)
        np.testing.assert_array_equal(fn(x), expected)
        handles, reads = merged_ops(lambda fn=fn: fn(x))
        assert handles == int(merge != "off")
        assert (reads > 0) == (merge != "off")  # Even on a CPU, as each has matrix products.


def test_methods_have_their_own_variables_and_mode():
    first, second, x = Line(), Line(10.0, 0.0), tf.constant(3.0)
    assert [float(f(x)) for f in (first.bare, second.bare, first.typed)] == [7.0, 30.0, 7.0]
    assert merged_ops(lambda: first.bare(x)) == AUTO
    assert merged_ops(lambda: first.typed(x)) == (1, 1)
    assert first.bare.__name__ == "bare"


@pytest.mark.quick
def test_weights_stay_live():
    line = Line()
    assert float(line.typed(ONE)) == 3.0
    line.w.assign(5.0)
    assert float(line.typed(ONE)) == 6.0


def test_retracing_follows_tf_function():
    line = Line()
    for x in (tf.ones([1]), tf.ones([2]), tf.ones([2])):
        assert merged_ops(lambda x=x: line.bare(x)) == AUTO
        line.typed(x)
    assert line.bare.experimental_get_tracing_count() == 2
    assert line.typed.experimental_get_tracing_count() == 1


def test_repeated_calls_pick_the_trace_that_tf_function_picks():
    def history(wrap):
        traces, default = itertools.count(), [1.0]

        @wrap(reduce_retracing=True, autograph=False)
        def fn(x, y=None):
            return tf.constant(next(traces))

        @wrap(autograph=False)
        def with_default(x, scale=default):
            return x * scale[0]

        strategy = mirrored(1)
        calls = [(tf.ones([n]),) for n in (1, 1, 2, 1, 3, 3)] + [(tf.ones([1], tf.int32),)] * 2
        calls += [(tf.ones([1]), tf.ones([1]))] * 2
        seen = [int(fn(*arguments)) for arguments in calls * 2]
        with strategy.scope():
            seen += [int(fn(*calls[0])) for _ in range(2)]
        for default[0] in (2.0, 2.0, 3.0):
            seen.append(float(with_default(tf.constant(1.0))))
        return seen, fn.experimental_get_tracing_count()

    assert history(shared_vars.function) == history(tf.function)


def test_a_repeated_call_skips_the_search_for_its_trace(monkeypatch):
    line, x = Line(), tf.constant(1.0)
    line.bare(x)
    monkeypatch.setattr(line.bare._function_cache, "lookup", None)
    assert float(line.bare(x)) == 3.0


def test_structures_keywords_and_captured_tensors():
    line, table = Line(), tf.range(1000.0)

    @shared_vars.function
    def fn(inputs, *, scale=2.0):
        return {"y": [line.plain(inputs["x"]) * scale + table[7], None], "r": inputs["r"] * 2}

    result = fn({"x": tf.constant(1.0), "r": tf.ragged.constant([[1], []])}, scale=3.0)
    assert (float(result["y"][0]), result["y"][1]) == (16.0, None)
    assert result["r"].to_list() == [[2], []]


def test_variables_created_on_the_first_call():
    made = []

    @shared_vars.function
    def count(start):
        if not made:
            made.extend([tf.Variable(start), tf.Variable(1.0)])
        return made[0].assign_add(made[1])

    assert [float(count(tf.constant(5.0))) for _ in range(2)] == [6.0, 7.0]
    assert merged_ops(lambda: count(tf.constant(5.0))) == (1, 0)


def test_an_existing_function_is_merged_and_left_as_it_was():
    line, x = Line(), tf.constant(3.0)
    plain = tf.function(line.plain, input_signature=[tf.TensorSpec([])])
    concrete = plain.get_concrete_function()
    for fn in (plain, concrete, line.bare, shared_vars.function(plain, merge="off")):
        merged = shared_vars.function(fn, merge="all")
        assert float(merged(x)) == 7.0
        assert merged_ops(lambda merged=merged: merged(x)) == (1, 1)
    assert merged_ops(lambda: (plain(x), concrete(x))) == (0, 0)
    assert merged_ops(lambda: line.bare(x)) == AUTO
    assert shared_vars.function(plain, jit_compile=True).input_signature == plain.input_signature


def test_concrete_functions_are_merged_but_show_the_trace():
    line = Line()
    concrete = line.typed.get_concrete_function()
    assert merged_ops(lambda: concrete(tf.constant(1.0))) == (1, 1)
    assert not any(op.type.startswith("_") for op in concrete.graph.get_operations())


def test_swapped_captures_are_honoured():
    line, other = Line(), Line(100.0, 0.0)
    concrete = line.bare.get_concrete_function(tf.constant(1.0))
    assert float(concrete(tf.constant(1.0))) == 3.0
    concrete.set_external_captures([other.w.handle, other.b.handle])
    assert float(concrete(tf.constant(1.0))) == 100.0


def test_a_capture_by_reference_is_read_at_each_call():
    line, shift = Line(), [tf.constant(0.0)]

    @shared_vars.function(merge="all")
    def fn():
        graph = tf.compat.v1.get_default_graph()
        return line.plain(graph.capture_call_time_value(lambda: shift[0], tf.TensorSpec([])))

    assert float(fn()) == 1.0
    shift[0] = tf.constant(3.0)
    assert float(fn()) == 7.0
    assert merged_ops(fn) == (1, 1)


def test_xla_gives_the_same_bits_and_sees_writes(xla):
    build, x = CATALOGUE["keras_mlp"]
    model, calls = build(), tf.Variable(0, dtype=tf.int64)

    def step(x, size):
        calls.assign_add(1)
        return tf.reshape(model(x), size)

    arguments = tf.constant(x), tf.constant([5, 6])
    merged = shared_vars.function(step, merge="all", jit_compile=True)
    np.testing.assert_array_equal(
        merged(*arguments), tf.function(step, jit_compile=True)(*arguments)
    )
    assert merged_ops(lambda: merged(*arguments)) == (1, 0)
    assert int(calls) == 3
    assert "HloModule" in merged.experimental_get_compiler_ir(*arguments)()


def test_xla_still_refuses_what_it_cannot_compile(xla):
    line = Line()
    merged = shared_vars.function(lambda: tf.as_string(line.plain(1.0)), jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="AsString"):
        merged()


def test_gradients_backward_and_forward():
    line, x = Line(), tf.constant(3.0)
    line.typed(x)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = line.typed(x) ** 2
        dw = inner.gradient(y, line.w)
    assert (float(dw), float(outer.gradient(dw, line.w))) == (42.0, 18.0)
    with tf.autodiff.ForwardAccumulator(line.w, tf.constant(1.0)) as forward:
        y = line.typed(x)
    assert float(forward.jvp(y)) == 3.0


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_enclosing_function_orders_its_writes_around_the_call(xla, jit_compile):
    line = Line()
    line.typed(ONE)

    @tf.function(jit_compile=jit_compile)
    def outer():
        before = line.typed(ONE)
        line.w.assign(10.0)
        return tf.stack([before, line.typed(ONE)])

    assert outer().numpy().tolist() == [3.0, 11.0]


def test_exports_and_checkpoints_are_plain(tmp_path):
    line = Line()
    line.typed(ONE)
    tf.saved_model.save(line, str(tmp_path / "model"), signatures=line.typed)
    assert b"_VarHandlesOp" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
    assert float(tf.saved_model.load(str(tmp_path / "model")).typed(3.0)) == 7.0

    path = tf.train.Checkpoint(Line(4.0, 4.0)).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(line).read(path).assert_consumed()
    assert float(line.typed(ONE)) == 8.0


def test_seeded_randomness_is_the_same():
    line = Line()

    def draws(wrap):
        tf.random.set_seed(7)
        generator = tf.random.Generator.from_seed(7)
        fn = wrap(lambda: line.plain(tf.random.normal([])) + generator.normal([]))
        return [float(fn()) for _ in range(3)]

    assert draws(shared_vars.function) == draws(tf.function)
    tf.random.set_seed(None)


def test_errors_point_at_the_users_line():
    line = Line()

    @shared_vars.function(merge="all")
    def fails(x):
        return tf.debugging.check_numerics(line.plain(x), "bad input")

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)test_function.py.*in fails"):
        fails(tf.constant(np.nan))


def test_run_functions_eagerly_and_async_execution():
    line = Line()
    tf.config.run_functions_eagerly(True)
    try:
        assert shared_vars.function(lambda: tf.executing_eagerly())() is True
    finally:
        tf.config.run_functions_eagerly(False)
    with context.execution_mode(context.ASYNC):
        assert float(line.typed(ONE)) == 3.0


def test_a_dropped_function_frees_its_variables_and_definitions():
    def use():
        line = Line()
        outer = shared_vars.function(lambda x: line.bare(x), merge="all")
        outer(tf.constant(1.0))
        assert any("_merged_" in name for name in context.context().list_function_names() - before)
        return weakref.ref(line.w)

    before = context.context().list_function_names()
    variable = use()
    gc.collect()
    assert variable() is None
    assert not [x for x in context.context().list_function_names() - before if "_merged_" in x]


def test_a_copied_module_uses_its_own_variables():
    line = Line()
    line.bare(ONE)
    copied = copy.deepcopy(line)
    copied.w.assign(0.0)
    assert (float(line.bare(ONE)), float(copied.bare(ONE))) == (3.0, 1.0)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'auto', 'all' or 'off', not True"):
        shared_vars.function(merge=True)
    with pytest.raises(TypeError, match="callable"):
        shared_vars.function("all")
    with pytest.raises(TypeError, match="already traced"):
        shared_vars.function(tf.function(lambda: 1).get_concrete_function(), jit_compile=True)


def test_a_pickled_function_keeps_its_mode():
    line, x = Line(), tf.constant(3.0)
    restored = pickle.loads(pickle.dumps(shared_vars.function(Line.plain, merge="all")))
    assert restored(line, x) == 7.0
    assert executed(lambda: restored(line, x))["_ReadVariablesOp"] == 1
