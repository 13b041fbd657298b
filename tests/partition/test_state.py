"""Variables, side effects and draws in a partitioned function."""

import gc

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.partition import comparing

_COUNTS = [(2, 2, 1), (0, 3, 1), (0, 1, 0)]
_ON_READ = {"synchronization": tf.VariableSynchronization.ON_READ}
each_way = pytest.mark.parametrize("open_rows", [False, True], ids=["static", "open"])
unconverted = tf.autograph.experimental.do_not_convert


def check(make, open_rows, width=(3,), tolerance=1e-4, mirrors=True):
    """`make` gives a step with its own state. One runs eagerly, and one is partitioned."""
    strategy, reference = support.mirrored(3), make()
    with (strategy if mirrors else tf.distribute.get_strategy()).scope():
        step = comparing.partitioned(strategy, unconverted(make()), open_rows)
    for seed, rows in enumerate(_COUNTS if open_rows else [(3, 0, 2)] * 2):
        batch = tf.constant(comparing.numbers(sum(rows), *width, seed=seed))
        got = step(comparing.shares(strategy, batch, rows))
        comparing.assert_agree(got, reference(batch), tolerance)
    return strategy


def _twice(body):
    tf.while_loop(lambda i: i < 2, lambda i: [(body(i), i + 1)[1]], [0])


def _reads_and_writes(v, x):
    """Slow and quick values in turn, so that only the order of the ops keeps these right."""
    seen = [v.read_value()]
    v.assign_add(tf.reduce_sum(x - tf.reduce_mean(x) / 2, 0))
    seen.append(v * x)
    v.assign_sub([1.0, 2.0, 3.0])
    seen.append(v.read_value())
    _twice(lambda _: v.assign(v / 2 + tf.reduce_max(x * v, 0) / 8))
    tf.cond(tf.reduce_sum(x) > 0, lambda: v.assign_add(tf.ones(3)), lambda: v.assign(-v))
    seen.append(tf.gather(v, tf.cast(x > 0, tf.int32)))
    tf.raw_ops.ResourceScatterAdd(resource=v.handle, indices=[1], updates=[tf.reduce_sum(x)])
    tf.function(lambda: v.assign_add(tf.reduce_mean(x, 0)), autograph=False)()
    return [*seen, v.read_value()]


def test_variables_of_every_kind_are_read_and_written_in_order():
    def make():
        variables = {"mirrored": tf.Variable(tf.ones(3))}
        for name in ("SUM", "MEAN", "ONLY_FIRST_REPLICA"):
            aggregation = tf.VariableAggregation[name]
            variables[name] = tf.Variable(tf.zeros(3), aggregation=aggregation, **_ON_READ)
        return lambda x: {name: _reads_and_writes(v, x) for name, v in variables.items()}

    check(make, True)


def test_a_variable_from_outside_the_scope_changes_once():
    def make():
        v = tf.Variable(tf.ones(3))
        return lambda x: {"plain": _reads_and_writes(v, x)}

    check(make, True, mirrors=False)


def test_copies_agree_with_what_the_step_left():
    strategy, batch = support.mirrored(3), comparing.numbers(5, 3)
    with strategy.scope():
        mirrored = tf.Variable(tf.zeros(3))
        count = tf.Variable(4, aggregation=tf.VariableAggregation.SUM, **_ON_READ)

    def step(x):
        mirrored.assign(tf.sort(x, 0)[0])
        count.assign(1)
        count.assign_add(tf.shape(x)[0])
        count.assign_add(tf.reduce_sum(tf.ones_like(x, tf.int32)))

    strategy.partition(step)(batch)
    assert support.per_replica(strategy, mirrored) == [batch.min(0).tolist()] * 3
    assert count.numpy() == 21


def test_effects_happen_once_and_in_order(tmp_path):
    def run(wrap, folder):
        calls, writer = [], tf.summary.create_file_writer(str(folder))

        def say(*values):
            tf.print(*values, output_stream=f"file://{folder}/printed", summarize=-1)

        def step(x):
            say("first", tf.reduce_sum(x - tf.reduce_max(x)))
            say("second")
            _twice(lambda i: say("round", i, x))
            tf.cond(tf.reduce_sum(x) > 99, lambda: say("never"), lambda: say("branch"))
            tf.py_function(lambda x: calls.append(x.numpy().tolist()), [x], [])
            tf.numpy_function(lambda: calls.append("later"), [], [])
            with writer.as_default():
                tf.summary.write("sum", tf.reduce_sum(x), step=0)
            say("last")

        wrap(unconverted(step))(tf.constant(comparing.numbers(5, 2)))
        writer.close()
        (events,) = folder.glob("events*")
        read = tf.compat.v1.train.summary_iterator(str(events))
        return calls, (folder / "printed").read_text(), [x.summary for x in read]

    assert run(support.mirrored(3).partition, tmp_path / "many") == run(
        tf.function, tmp_path / "one"
    )


def test_a_failed_assertion_stops_later_writes():
    strategy = support.mirrored(3)
    with strategy.scope():
        v = tf.Variable(0.0)

    @strategy.partition
    def step(x):
        tf.debugging.assert_positive(x, "a bad row")
        v.assign_add(1.0)

    step(np.ones(4, np.float32))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
        step(np.float32([1, 1, 1, -1]))
    assert support.per_replica(strategy, v) == [1.0] * 3


@pytest.mark.gpu_subset
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside functions"])
def test_copies_agree_after_a_step_that_fails_on_one_replica(inside):
    """It is a race, so there are many tries."""
    strategy = support.mirrored(min(4, support.DEVICE_COUNT))
    with strategy.scope():
        count, total = tf.Variable(0.0), tf.Variable(0.0)

    @strategy.partition
    @unconverted
    def step(ids):
        count.assign_add(1.0)
        with tf.device("CPU:0"):  # A GPU does not check the ids.
            rows = tf.gather(tf.range(10.0), ids)
        total.assign_add(tf.reduce_mean(rows))

    inner = tf.function(lambda ids: _twice(lambda _: step(ids)), autograph=False)
    call = tf.function(lambda ids: inner(ids), autograph=False) if inside else step
    for at in range(64):
        with pytest.raises(tf.errors.InvalidArgumentError):
            call(np.where(np.arange(8) == at % 8, 99, 1))
        assert len(set(support.per_replica(strategy, count))) == 1
    call(np.full(8, 3))
    assert set(support.per_replica(strategy, total)) == {6.0 if inside else 3.0}


def test_copies_agree_after_an_eager_step_is_interrupted():
    strategy = support.mirrored(2)
    with strategy.scope():
        count = tf.Variable(0.0)

    def step(x):
        count.values[0].assign_add(1.0)  # As far as `count.assign_add` had come.
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        strategy.partition(step).run_eagerly(np.ones(2))
    assert support.per_replica(strategy, count) == [1.0, 1.0]


def test_python_code_keeps_its_place_among_reads_and_writes():
    def make():
        v = tf.Variable(0.0)

        def step(x):
            slow = tf.reduce_sum(x - tf.reduce_mean(x) / 2)
            with tf.control_dependencies([v.assign(slow).read_value()]):
                seen = tf.py_function(lambda: v + 0, [], tf.float32)
                written = tf.py_function(lambda: v.assign(7.0) + 0, [], tf.float32)
            with tf.control_dependencies([written]):
                after = v.read_value() * x
            _twice(lambda _: v.assign(v + tf.reduce_max(x)))
            in_branch = tf.cond(
                tf.size(x) > 0, lambda: tf.numpy_function(v.numpy, [], tf.float32), lambda: 0.0
            )
            return {"seen": seen, "after": after, "in a branch": in_branch}

        return step

    check(make, True)


def test_python_code_outlives_the_graph_that_it_was_traced_in():
    step = support.mirrored().partition(lambda x: tf.py_function(lambda x: x + 1, [x], x.dtype))
    for _ in range(2):
        assert step(np.zeros(2)).numpy().tolist() == [1, 1]
        gc.collect()


@pytest.mark.gpu_subset
def test_writes_that_can_race_run_once():
    """One copy takes the write, and the others its result. A race itself cannot be forced."""
    strategy, raw = support.mirrored(2), tf.raw_ops

    def step(v, slot, x):
        ids, at = tf.constant([2, 0, 2, 2]), {"indices": [[1], [1], [0], [1]], "updates": x}
        for write in (raw.ResourceScatterAdd, raw.ResourceScatterMul, raw.ResourceScatterMax):
            write(resource=v.handle, indices=ids, updates=x)
        raw.ResourceScatterNdAdd(ref=v.handle, **at)
        raw.ResourceSparseApplyAdagrad(
            var=v.handle, accum=slot.handle, lr=0.5, grad=x[:2], indices=ids[:2]
        )

    def state(strategy, wrap):
        with strategy.scope():
            variables = [tf.Variable(tf.ones([3, 2])) for _ in range(2)]
        call = wrap(unconverted(lambda x: step(*variables, x)))
        ran = support.executed(lambda: call(comparing.numbers(4, 2)))
        return ran, [support.per_replica(strategy, x) for x in variables]

    ran, got = state(strategy, strategy.partition)
    ran_alone, expected = state(tf.distribute.get_strategy(), tf.function)
    np.testing.assert_allclose(got, np.repeat(expected, 2, 1), 1e-6)
    races = [x for x in ran_alone if x.startswith(("ResourceScatter", "ResourceSparse"))]
    assert [ran[x] for x in races] == [1] * 5


def test_a_batch_that_turns_out_to_have_no_rows():
    def step(x):
        rows = tf.shape(x)[0]
        noise = tf.random.stateless_normal(tf.shape(x), [1, 2]) + tf.eye(rows, 4)
        return {
            "reshaped": tf.reshape(x * noise, [rows, 2, 2]),
            "sum": tf.reduce_sum(x + tf.cast(tf.range(rows), x.dtype)[:, None], 0),
            "mean": tf.reduce_mean(x, 0),
            "max": tf.reduce_max(x, 0),
        }

    ours, batch = support.mirrored(3).partition(unconverted(step)), tf.zeros([0, 4])
    open_rows = tf.function(lambda x: ours(x), input_signature=[tf.TensorSpec([None, 4])])
    comparing.assert_agree(open_rows(batch), step(batch))
    comparing.assert_agree(ours(batch), step(batch))


def test_a_stage_does_not_infer_its_shapes_again():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_mean(tf.linalg.trace(x) ** 2)
        return {"gradient": tape.gradient(loss, x)}

    check(lambda: step, True, (4, 4))


def test_tables():
    def make():
        counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        pairs = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, [-1] * 3, [-2] * 3)

        def step(x):
            keys = tf.cast(x > 0, tf.int64)
            before = counts.lookup(keys)
            counts.insert(keys, before + 1)
            pairs.insert(keys, tf.reduce_sum(keys, 1))
            found = pairs.lookup(keys)
            return {
                "counts": (before, counts.lookup(keys), counts.size()),
                "pairs": tf.shape(found),
            }

        return step

    check(make, True)


def _draws(shape, seed):
    floats = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
    for name in ("uniform", "normal", "truncated_normal"):
        for dtype in floats:
            yield getattr(tf.random, f"stateless_{name}")(shape, seed, dtype=dtype)
    for dtype in (tf.int32, tf.int64):
        yield tf.random.stateless_uniform(shape, seed, -5, 1000, dtype)


@each_way
def test_draws_are_one_devices(open_rows):
    def make():
        with tf.init_scope():
            generator = tf.random.Generator.from_seed(5)

        def step(x):
            shape, doubled = tf.shape(x), tf.concat([x, x], 0)
            drawn = [*_draws(shape, [1, 2]), generator.normal(shape), generator.uniform(shape)]
            drawn.append(tf.random.stateless_uniform(shape, [1, 2], alg="philox"))
            results = {
                at: tf.cast(y, tf.float64) * tf.cast(x, tf.float64) for at, y in enumerate(drawn)
            }
            return {**results, -1: doubled * tf.random.stateless_normal(tf.shape(doubled), [3, 4])}

        return step

    assert comparing.gathers(check(make, open_rows, tolerance=1e-6)) == []


def test_no_replica_draws_the_whole_batchs_numbers():
    tf.random.set_seed(None)  # With a seed, a stateful op has one stream, and draws once.

    def step(x):
        both = tf.concat([x, -x], 0)
        dropped = [tf.nn.experimental.stateless_dropout(y, 0.5, [1, 2]) for y in (x, both)]
        return [*dropped, tf.nn.dropout(x, 0.5)]

    step = comparing.partitioned(support.mirrored(4), step)
    graph = step.concrete_function(np.ones((8, 100), np.float32)).graph
    shapes = set()
    for function in graph.as_graph_def().library.function:
        nodes = {node.name: node for node in function.node_def}
        for node in (x for x in nodes.values() if "RandomUniform" in x.op):
            shape = nodes[node.input[0].partition(":")[0]]
            shapes.add(tuple(tf.make_ndarray(shape.attr["value"].tensor)))
    assert shapes == {(2, 100)}


def test_draws_without_a_seed_differ_by_row_and_agree_where_they_are_shared():
    def step(x):
        return x * tf.random.uniform(tf.shape(x)), x * tf.random.uniform([5])

    tf.random.set_seed(None)
    own, shared = support.mirrored(3).partition(step)(np.ones((6, 5), np.float32))
    assert len(np.unique(own, axis=0)) == 6
    assert len(np.unique(shared, axis=0)) == 1


def test_a_seeded_stream_goes_on_as_on_one_device():
    def draws(wrap):
        tf.random.set_seed(1)
        step = wrap(lambda x: x * tf.random.uniform(tf.shape(x), seed=2))
        return [step(tf.ones((5, 2))).numpy().tolist() for _ in range(2)]

    assert draws(support.mirrored(3).partition) == draws(tf.function)
    tf.random.set_seed(None)


@each_way
def test_fused_normalization(open_rows):
    def step(batch):
        results, old = {}, (tf.constant([0.5, -1.0]), tf.constant([2.0, 0.5]))
        for layout, training in [("NHWC", True), ("NHWC", False), ("NCHW", True)]:
            sources = [-batch, tf.constant([2.0, 3.0]), tf.constant([1.0, -1.0])]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = tf.compat.v1.nn.fused_batch_norm(
                    *sources, *old, 1e-3, layout, training, exponential_avg_factor=0.25
                )
                loss = tf.reduce_sum(tf.sin(outputs[0]))
            results[f"{layout} {training}"] = (
                outputs[: 1 + 2 * training],
                tape.gradient(loss, sources),
            )
        return results

    assert comparing.gathers(check(lambda: step, open_rows, (2, 3, 2))) == []


def test_thirds_are_exact_in_float64():
    batch = 1e4 + comparing.numbers(6, 2)

    def step(x):
        return {"mean": tf.reduce_mean(tf.cast(x, tf.float64), 0)}

    comparing.assert_agree(support.mirrored(3).partition(step)(batch), step(batch), 1e-14)


@each_way
def test_an_infinity_on_a_borrowed_row_does_not_become_nan(open_rows):
    """The first row, which an empty replica borrows, has no finite number."""

    def step(x):
        y = tf.abs(x) / tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None]
        reductions = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod)
        return {fn.__name__: fn(y, 0) for fn in reductions}

    check(lambda: step, open_rows)
