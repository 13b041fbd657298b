"""A slot does what a mirrored variable does, though it is a view of one device's storage."""

import copy
import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from shared_vars._tf import func_graphs
from tests.packing.test_like_one_device import NESTINGS
from tests.packing.training import Run, X, assert_close, assert_same, make_model, plain
from tests.support import mirrored, per_replica

quick = tf.autograph.experimental.do_not_convert
traced = functools.partial(tf.function, autograph=False)


@functools.cache
def strategy():
    return mirrored()


def momentum_run(on=None):
    """A bucket on one device, and the first kernel's slot alone on the other."""
    wrap = functools.partial(shared_vars.packed, max_variable_bytes=32) if on else plain
    return Run(lambda: keras.optimizers.SGD(0.1, 0.5), wrap, on)


@pytest.fixture
def run():
    run = momentum_run(strategy())
    assert {slot.value.owner for slot in run.optimizer.momentums} == {0, 1}
    return run


def replica_id():
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def in_replicas(run, fn, compile=traced):
    return compile(lambda: run.strategy.run(quick(fn)))


def test_counters_are_numbers(run):
    run.train(2)
    assert (int(run.optimizer.iterations), float(run.optimizer.learning_rate.value)) == (
        2,
        np.float32(0.1),
    )
    with strategy().scope():
        optimizer, scalars = keras.optimizers.Adam(), [tf.Variable(0.0), tf.Variable(0.0)]
        optimizer.build(scalars)
    slot = optimizer.variables[-1].value
    assert not slot
    assert (int(slot.assign(2.5)), float(slot), complex(slot), bool(slot)) == (2, 2.5, 2.5, True)


def test_reads_and_writes_of_parts(run):
    rows = tf.IndexedSlices(tf.constant([[2.0, 3.0], [4.0, 5.0]]), tf.constant([1, 1]))
    methods = [f"scatter_{name}" for name in ("add", "mul", "min", "sub", "div", "max")]

    def history(variable):
        variable.assign(np.arange(8.0).reshape(4, 2))
        results = [getattr(variable, name)(rows).numpy() for name in methods]
        for name in ("add", "update", "sub", "max", "min"):
            results.append(getattr(variable, f"scatter_nd_{name}")([[3, 1]], [7.0]).numpy())
        for name in ("update", "mul"):
            scalar = tf.IndexedSlices(tf.constant(3.0), tf.constant([0]))
            results.append(getattr(variable, f"scatter_{name}")(scalar).numpy())
        results.append(variable.gather_nd([[0, 1]]).numpy())
        variable[1:3, 0].assign([-1.0, -2.0])
        reads = variable[::2], tf.gather(variable, [3]), tf.nn.embedding_lookup(variable, [1])
        return [*results, *map(np.asarray, (variable, *reads))]

    expected = history(tf.Variable(tf.zeros([4, 2])))
    assert_close(history(run.optimizer.momentums[2].value), expected)


def test_the_strategys_methods_take_a_slot(run):
    slot, on = run.optimizer.momentums[3].value, run.strategy
    assert tf.is_tensor(slot)
    total = on.reduce("SUM", on.run(lambda: slot.assign([1.0, 2.0])), None)
    summed = on.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", slot))
    assert [total.numpy().tolist(), *per_replica(on, summed)] == [[2, 4]] * 3
    with on.scope():
        amount = on.extended.reduce_to("SUM", on.run(lambda: slot * 1), slot)
        on.extended.update(slot, lambda copy, amount: copy.assign_add(amount), (amount,))
        average = tf.train.ExponentialMovingAverage(0.5)
        average.apply([slot])
        assert on.extended.read_var(slot).numpy().tolist() == [3, 6]
    assert per_replica(on, average.average(slot)) == [[3, 6]] * 2
    with pytest.raises((AttributeError, SystemError)) as raised, tf.GradientTape() as tape:
        tape.watch(slot)
    assert "no handle" in str(raised.value.__cause__ or raised.value)  # TensorFlow 2.16 wraps it.


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(run, clone):
    slot = run.optimizer.momentums[3]
    slot.assign([1, 2])
    for copied in clone(slot), clone(slot.value):
        copied.assign_add(tf.ones([2]))
        assert (copied.numpy().tolist(), slot.numpy().tolist()) == ([2, 3], [1, 2])


def test_as_the_argument_of_a_function():
    with strategy().scope():
        optimizer = keras.optimizers.Adam()
        optimizer.build([tf.Variable([0.0]), tf.Variable([0.0])])
    first, second = (slot.value for slot in optimizer.variables[2:4])
    add = traced(lambda slot, amount: slot.assign_add(amount) * 1)
    results = [add(slot, tf.ones([1])).numpy().item() for slot in (first, second, first)]
    assert (results, add.experimental_get_tracing_count()) == ([1, 1, 2], 2)


def test_summaries(run, tmp_path):
    slot = run.train(1).optimizer.momentums[0]
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        tf.summary.write("slot", slot.value, step=run.optimizer.iterations)
        tf.summary.flush()
    *_, event = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert event.step == 1
    assert_same([tf.make_ndarray(event.summary.value[0].tensor)], [slot.numpy()])


def test_files_that_hold_the_slots_themselves(run, tmp_path):
    module = tf.Module()
    module.slots = [slot.value for slot in run.optimizer.momentums]
    module.total = traced(lambda: tf.reduce_sum(module.slots[1]), input_signature=[])
    checkpoint, options = tf.train.Checkpoint(module), tf.train.CheckpointOptions(enable_async=True)
    for _ in range(2):
        expected = run.train(1).state()[-4:]
        path = checkpoint.write(str(tmp_path / "checkpoint"), options)
        checkpoint.sync()
    run.train(1)
    checkpoint.read(path).assert_consumed()
    tf.saved_model.save(module, str(tmp_path / "model"))
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    assert_same([slot.numpy() for slot in loaded.slots], expected)
    assert loaded.total().numpy() == pytest.approx(expected[1].sum())


@pytest.mark.gpu_subset
@pytest.mark.parametrize("compile", [plain, traced], ids=["eager", "traced"])
def test_writes_from_replicas(run, compile):
    slots = run.optimizer.momentums[:2]

    def add_one():
        for slot in slots:
            slot.assign_add(tf.ones(slot.shape))

    def everywhere():
        add_one()
        return tf.stack([tf.reduce_mean(slot) for slot in slots])

    def means():
        return [slot.numpy().mean() for slot in slots]

    assert per_replica(run.strategy, in_replicas(run, everywhere, compile)()) == [[1, 1]] * 2
    assert means() == [1, 1]
    for writer in (0, 1):
        alone = lambda at=writer: tf.cond(replica_id() == at, add_one, lambda: None)  # noqa: E731
        in_replicas(run, alone, compile)()
        assert means() == [2 + writer] * 2

    def own_number():
        for slot in slots:
            slot.assign(tf.fill(slot.shape, tf.cast(replica_id() + 7, tf.float32)))

    in_replicas(run, own_number, compile)()
    assert means() == [7, 7]


@pytest.mark.gpu_subset
def test_a_loop_or_function_that_runs_again_reads_what_its_replica_wrote(run):
    looped, called = (slot.value for slot in run.optimizer.momentums[:2])
    mean = traced(lambda: tf.reduce_mean(called))

    def add_one(count):
        looped.assign_add(tf.ones(looped.shape))
        return [count + 1]

    def replica():
        tf.while_loop(lambda count: count < 3, add_one, [0])
        before = mean()
        called.assign(tf.fill(called.shape, 7.0))
        return mean() - before

    assert per_replica(run.strategy, in_replicas(run, replica)()) == [7, 7]
    assert (looped.numpy().mean(), called.numpy().mean()) == (3, 7)


def step_after_a_write(run, writes, nest=None):
    def write():
        for slot in run.optimizer.momentums:
            slot.assign(tf.ones(slot.shape))

    def edit(pairs):
        tf.cond(writes(), write, lambda: None)
        return list(pairs)

    run.step = run.make_step(edit, nest=nest)
    return run.train(2).state()


@pytest.mark.parametrize("nested", [False, True])
def test_the_step_sees_a_write_that_comes_before_it(run, nested):
    writes = lambda: replica_id() <= int(nested)  # noqa: E731
    actual = step_after_a_write(run, writes, NESTINGS["function"] if nested else None)
    assert_close(actual, step_after_a_write(momentum_run(), writes))


def test_a_write_that_cannot_reach_a_nested_step_is_an_error(run):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Write from every replica"):
        step_after_a_write(run, lambda: replica_id() == 0, NESTINGS["function"])


def test_a_read_that_would_hang_a_nested_step_is_an_error(run):
    def nest(update):
        traced(lambda: [update(), tf.reduce_sum(run.optimizer.momentums[0])])()

    with pytest.raises(RuntimeError, match=r"Read it outside `strategy\.run`"):
        run.make_step(nest=nest)()


def step_with_ones(run):
    variables = run.model.trainable_variables
    return traced(lambda: run.optimizer.apply([tf.ones(x.shape) for x in variables], variables))


def test_a_nested_step_that_was_traced_earlier(run):
    step, slots = step_with_ones(run), run.optimizer.momentums
    in_replicas(run, lambda: step())()
    in_replicas(run, lambda: ([x.assign(tf.ones(x.shape)) for x in slots], step())[1])()
    for slot in slots:
        assert slot.numpy() == pytest.approx(0.5 * 1 - 0.1 * 2)
    with pytest.raises(RuntimeError, match=r"Read it outside `strategy\.run`"):
        in_replicas(run, lambda: (tf.reduce_mean(slot), step())[0])()

    mean = traced(lambda: tf.reduce_mean(slot))
    means = in_replicas(run, lambda: (step(), mean())[1], plain)()
    assert per_replica(run.strategy, means) == pytest.approx([0.5 * 0.3 - 0.1 * 2] * 2)


def test_a_write_that_a_loops_next_step_would_miss_is_an_error(run):
    step, slot = step_with_ones(run), run.optimizer.momentums[0]
    body = lambda: (step(), slot.assign(tf.ones(slot.shape)))  # noqa: E731
    with pytest.raises(RuntimeError, match="Put the loop around"):
        in_replicas(run, lambda: NESTINGS["loop"](body))()


def compiled_steps(run):
    """Each replica's step, as XLA would get it. Collectives run under XLA only on GPUs."""
    concretes, variables = [], run.model.trainable_variables

    def replica():
        step = traced(lambda given: run.optimizer.apply(given, variables), jit_compile=True)
        concretes.append(step.get_concrete_function([tf.ones(v.shape) for v in variables]))

    in_replicas(run, replica).get_concrete_function()
    graphs = [[each.graph, *func_graphs.called_graphs(each.graph)] for each in concretes[-2:]]
    return [[op.type for graph in own for op in graph.get_operations()] for own in graphs]


def test_xla_gets_the_same_step_from_every_replica(run):
    run.make_step(compile=plain)()  # An eager step leaves no function that holds the slots.
    slot = run.optimizer.momentums[0].value
    first, second = compiled_steps(run)
    assert first == second
    assert "CollectiveReduceV2" in first
    assert "XLA compiles its step" in str(run.optimizer.report())
    assert_close(run.train(2).state(), momentum_run().train(3).state())
    assert_same([slot.numpy()], [run.optimizer.momentums[0].numpy()])


def test_xla_after_steps_with_owners_is_refused(run):
    with pytest.raises(RuntimeError, match=r"XLA compiles .* pack=False"):
        compiled_steps(run.train(1))


def test_an_export_stores_no_more_than_one_devices(tmp_path):
    def export(on, path):
        with on.scope():
            model = make_model()
        expected = model(X)
        model.export(path, verbose=False)
        loaded = tf.saved_model.load(path)
        np.testing.assert_allclose(loaded.serve(X), expected, 1e-6)
        return sorted(x for _, x in tf.train.list_variables(f"{path}/variables/variables"))

    alone = export(tf.distribute.get_strategy(), f"{tmp_path}/alone")
    assert export(strategy(), f"{tmp_path}/ours") == alone
