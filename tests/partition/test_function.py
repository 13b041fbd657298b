"""`strategy.partition`, its report, and `check_step`."""

import json
import warnings

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf

import shared_vars
from tests.partition import catalogue
from tests.partition.catalogue import normal
from tests.support import DEVICE_COUNT, mirrored

ALONE = tf.distribute.get_strategy()
X, Y = normal(4), normal(1, seed=1)


@pytest.fixture
def strategy():
    return mirrored(min(4, DEVICE_COUNT))


def centred(x, scale=1.0):
    return (x - tf.reduce_mean(x, 0)) * scale


@pytest.mark.quick
def test_whole_batches_and_dataset_elements_give_whole_tensors(strategy):
    fn = strategy.partition(centred)
    batches = tf.data.Dataset.from_tensor_slices(X).batch(8)
    for whole, shares in zip(batches, strategy.experimental_distribute_dataset(batches)):
        for got in (fn(whole), fn(shares), fn(whole.numpy(), scale=1.0), tf.function(fn)(shares)):
            np.testing.assert_allclose(got, centred(whole), atol=1e-6)


@pytest.mark.parametrize("rows", [0, 1])
def test_batches_with_nothing_to_share(strategy, rows):
    got = strategy.partition(lambda x: tf.reduce_sum(x * 2, 0))(X[:rows])
    np.testing.assert_allclose(got, X[:rows].sum(0) * 2)


def test_other_arguments_are_whole(strategy):
    def fn(x, table, rate, name):
        return {name: tf.reduce_sum(x @ table) * rate, "rows": x.shape[0], "none": None}

    arguments = X[:6], X[:4], tf.constant(0.5), "total"
    got = strategy.partition(fn)(*arguments)
    assert float(got["total"]) == pytest.approx(float(fn(*arguments)["total"]), rel=1e-5)
    assert (int(got["rows"]), got["none"]) == (6, None)


def test_a_sum_that_is_divided_by_zero_is_infinite(strategy):
    def ratios(x, divisor):
        total = tf.reduce_sum(x)
        return tf.minimum([total / divisor, total / 0.0], 5.0)

    x = tf.constant([0.0, -1.0, 2.0, 3.0])
    assert strategy.partition(ratios)(x, tf.zeros([])).numpy().tolist() == [5, 5]


def test_sums_that_are_divided_by_counts_are_sent_as_one(strategy):
    def mean(x):
        return tf.reduce_sum(x) / tf.cast(tf.shape(x)[0], x.dtype) + tf.reduce_sum(x * x) / 4.0

    assert strategy.partition(mean)(tf.constant([0.0, -1.0, 2.0, 3.0])) == 4.5
    assert len(strategy.tracing_report().runs[-1].exchanges) == 1


def test_the_equality_operator_needs_no_gather(strategy):
    fn = strategy.partition(lambda x: tf.reduce_sum(tf.cast((x != 0) == (x > 0), tf.int32)))
    assert int(fn(X[:7])) == (X[:7] >= 0).sum()
    assert [x.kind for x in strategy.tracing_report().runs[-1].exchanges] == ["sum"]


def test_python_runs_once_for_each_shape(strategy):
    calls = []
    fn = strategy.partition(lambda x: calls.append(x.shape[0]) or tf.reduce_sum(x))
    for rows in (8, 8, 3, 8):
        fn(X[:rows])
    assert calls == [8, 3]


def test_sonnet_builds_and_trains_in_the_function(strategy):
    def outcome(strategy, wrap):
        tf.random.set_seed(0)
        with strategy.scope():
            stack = snt.Sequential([snt.Linear(5), tf.tanh])
            norm, head = snt.BatchNorm(True, True), snt.Linear(1)
            optimizer = snt.optimizers.Momentum(0.1, 0.9)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((head(norm(stack(x), is_training=True)) - y) ** 2)
            weights = [*stack.trainable_variables, *head.trainable_variables]
            optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        step = wrap(step)
        losses = [step(X[at : at + 8], Y[at : at + 8]) for at in (0, 8, 16)]
        return losses, [*stack.variables, *norm.variables, *head.variables]

    losses, variables = outcome(strategy, strategy.partition)
    expected_losses, expected = outcome(ALONE, tf.function)
    np.testing.assert_allclose(losses, expected_losses, 1e-4)
    assert len(variables) == len(expected)
    for ours, theirs in zip(variables, expected):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-5)
    assert shared_vars.check_replicas(variables)


@pytest.mark.quick
@pytest.mark.parametrize("inside_first", [False, True])
def test_a_nested_function_also_serves_other_callers(strategy, inside_first):
    with strategy.scope():
        count = tf.Variable(0.0)
    add = tf.function(lambda x: count.assign_add(tf.reduce_sum(x)))
    calls = [add, strategy.partition(lambda x: add(x)), lambda x: strategy.run(lambda: add(x))]
    for call in calls[1:] + calls[:1] if inside_first else calls:
        call(tf.ones([4]))
    assert {float(x) for x in count.values} == {12.0}


def test_keras_draws_with_no_seed_leave_no_mirrored_state(strategy):
    def draws(wrap):
        keras.backend.clear_session()  # Older releases do not reseed their global generator.
        keras.utils.set_random_seed(0)
        fn = wrap(lambda x: x + keras.random.normal(tf.shape(x)))
        return [fn(X[:8]), fn(X[:8]), keras.random.normal([2])]

    for ours, theirs in zip(draws(strategy.partition), draws(tf.function)):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_shares_of_different_lengths_are_refused(strategy):
    shares = strategy.experimental_distribute_values_from_function(
        lambda context: tf.ones([2, 1 + context.replica_id_in_sync_group])
    )
    with pytest.raises(ValueError, match="differ in more than their rows"):
        strategy.partition(centred)(shares)


def test_misuse_is_named(strategy):
    with pytest.raises(RuntimeError, match=r"outside `strategy\.run`"):
        strategy.run(strategy.partition(centred), (X,))
    with pytest.raises(ValueError, match="makes new variables each time"):
        strategy.partition(lambda x: x * tf.Variable(1.0))(X)
    x = tf.constant(X)
    with pytest.raises(LookupError, match="inside the function"), tf.GradientTape() as tape:
        tape.watch(x)
        tape.gradient(strategy.partition(centred)(x), x)


def test_report_names_each_exchange_and_its_line(strategy):
    def step(x):
        return tf.reduce_sum(tf.roll(x - tf.reduce_mean(x, 0), 1, 0) * x)

    strategy.partition(step)(X[:8])
    report = strategy.tracing_report()
    listed = [(x.number, x.kind, x.bytes, x.op) for x in report.runs[-1].exchanges]
    assert listed == [(1, "sum", 16, "Sub"), (2, "gather", 128, "Roll"), (3, "sum", 4, "result")]
    line = f"test_function.py:{step.__code__.co_firstlineno + 1} in step"
    assert report.runs[-1].exchanges[1].line == line
    assert line in str(report)
    assert json.dumps(report.as_dict())


def test_one_warning_for_a_large_gather_that_a_rule_would_spare(strategy):
    def step(x):
        return tf.nn.fractional_avg_pool(x[..., None, None], [1, 2, 1, 1], seed=1)[0]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="gast")
        for rows in (8, 4096, 4100):
            strategy.partition(step).concrete_function(tf.ones([rows, 256]))
    (warning,) = caught
    assert "no rule for running FractionalAvgPool (test_function.py" in str(warning.message)


def state_of(model):
    metrics = [x for metric in model.metrics for x in metric.variables]
    return [x.numpy() for x in (*model.variables, *model.optimizer.variables, *metrics)]


@pytest.mark.parametrize("sync", [None, False])
def test_check_step_compares_a_model_and_changes_nothing(sync):
    with mirrored(sync_batch_norm=sync).scope():
        layers = keras.layers
        stack = [layers.Dense(5), layers.BatchNormalization(name="norm"), layers.Dropout(0.2)]
        model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    model.train_on_batch(X[:8], Y[:8])
    before = state_of(model)
    report = shared_vars.check_step(model, X[:7], Y[:7])
    assert bool(report) == (sync is None), report
    assert ("norm/gamma" in str(report)) == ("result['loss']" in str(report)) == (sync is False)
    assert json.dumps(report.as_dict())
    for now, then in zip(state_of(model), before):
        np.testing.assert_array_equal(now, then)
    assert shared_vars.check_replicas(model)


def test_check_step_names_a_copy_that_has_drifted(strategy):
    with strategy.scope():
        weight = tf.Variable(1.0, name="weight")
    step = strategy.partition(lambda x: weight.assign_add(tf.reduce_mean(x * weight)))
    assert shared_vars.check_step(step, tf.ones([8]))
    weight.values[1].assign(3.0)
    report = shared_vars.check_step(step, tf.ones([8]))
    assert {x.name for x in report.differences} == {"result", "weight"}
    assert [float(x) for x in weight.values[:2]] == [1.0, 3.0]


def test_check_step_refuses_what_it_cannot_compare():
    with mirrored(step_written_for="replicas").scope():
        model = catalogue.half_precision()
    with pytest.raises(ValueError, match="written for replicas"):
        shared_vars.check_step(model, X, Y)
    with pytest.raises(TypeError, match="not function"):
        shared_vars.check_step(centred, X)


def padded_batches(strategy):
    data = tf.data.Dataset.range(3, 9).map(lambda n: tf.ones([6 - n // 8, n]))
    return strategy.experimental_distribute_dataset(data)


@pytest.mark.parametrize(
    ("wrap", "options", "traces"),
    [
        (None, {}, 3),
        (None, {"reduce_retracing": False}, 6),
        (None, {"input_signature": [tf.TensorSpec([None, None])]}, 1),
        (None, {"input_signature": [tf.TensorSpec(None)]}, 1),
        ({"input_signature": [tf.TensorSpec([None, None])]}, {}, 1),
    ],
)
def test_few_traces_serve_many_lengths(wrap, options, traces):
    def total(x):
        return tf.reduce_sum(x)

    strategy = mirrored(2)
    step = strategy.partition(total if wrap is None else tf.function(total, **wrap), **options)
    assert [float(step(x)) for x in padded_batches(strategy)] == [18, 24, 30, 36, 42, 40]
    assert len(strategy.tracing_report().runs) == traces


def test_a_tf_functions_reduce_retracing_holds_for_whole_batches():
    strategy = mirrored(2)
    step = strategy.partition(tf.function(lambda x: tf.reduce_sum(x), reduce_retracing=True))
    assert [float(step(tf.ones([n, n]))) for n in range(2, 6)] == [4, 9, 16, 25]
    assert len(strategy.tracing_report().runs) == 2


def test_an_input_signature_converts_binds_and_checks():
    strategy = mirrored(2)
    signature = [tf.TensorSpec([None, 2]), tf.TensorSpec([])]
    step = strategy.partition(lambda x, k=2.0: k * tf.reduce_sum(x), input_signature=signature)
    results = step(np.ones((3, 2))), step([[1, 2]], k=3), step(np.ones((0, 2)), 1)
    assert list(map(float, results)) == [12, 9, 0]
    with pytest.raises(TypeError, match=r"input_signature has.*None, 2.*batch has.*3, 3"):
        step(np.ones((3, 3)))
    data = padded_batches(strategy)
    step = strategy.partition(lambda x: tf.reduce_sum(x), input_signature=[data.element_spec])
    assert float(step(next(iter(data)))) == 18
