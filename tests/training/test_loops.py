"""Loops around `strategy.run`. With 8 rows in sixes, the last batch leaves a replica empty."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import shared_vars
from tests.support import mirrored
from tests.training.programs import (
    Largest,
    Penalties,
    Running,
    balanced,
    contrastive,
    descend,
    worst,
)
from tests.training.twins import (
    CLOSE,
    assert_same_weights,
    compiled,
    dense,
    no_warnings,
    rows,
    twins,
)

pytestmark = no_warnings
X, Y = rows(8, 4), abs(rows(8, 2, seed=1))
TOKENS = np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6], [7, 8, 0]] * 2, "int32")
HUBER, DICE = losses.Huber(), losses.Dice()


def run_loop(model, loss_of, data=(X, Y), traced=True, even=False, apply=descend):
    """The sum of the replicas' losses for each batch. One trace serves all batches."""
    strategy = model.distribute_strategy
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, y, model(x, training=True))
        apply(model, tape, loss)
        return loss

    def run(batch):
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    batches = tf.data.Dataset.from_tensor_slices(data).batch(6, drop_remainder=even)
    batches = strategy.experimental_distribute_dataset(batches)
    run = tf.function(run, input_signature=[batches.element_spec]) if traced else run
    return [float(run(batch)) for batch in batches]


def assert_loops_alike(make, loss_of, replicas=3, **options):
    alone, many = twins(make, mirrored(replicas))
    expected = run_loop(alone, loss_of, **{**options, "traced": False})
    np.testing.assert_allclose(run_loop(many, loss_of, **options), expected, **CLOSE)
    assert_same_weights(many, alone)


def plain():
    return compiled(dense(outputs=2))


def from_model(model, y, y_pred):
    return model.compute_loss(y=y, y_pred=y_pred)


def count():
    return tf.distribute.get_strategy().num_replicas_in_sync


@pytest.mark.parametrize("traced", [True, False])
def test_keras_losses_and_penalties_on_uneven_shares(traced):
    def make():
        layer = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
        return compiled(dense(layer, outputs=2))

    def loss_of(model, y, y_pred):
        made_here = losses.MeanAbsoluteError("sum")
        return from_model(model, y, y_pred) + HUBER(y, y_pred) + made_here(y, y_pred)

    assert_loops_alike(make, loss_of, traced=traced)
    assert type(HUBER) is losses.Huber


def test_every_reduction_with_masks_and_weights():
    def make():
        embedding = layers.Embedding(9, 2, mask_zero=True)
        return compiled(keras.Sequential([keras.Input((3,), dtype="int32"), embedding]))

    def loss_of(model, y, y_pred):
        kinds = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum")
        return sum(losses.MeanSquaredError(x)(y, y_pred, ops.abs(y[..., 0])) for x in kinds)

    assert_loops_alike(make, loss_of, data=(TOKENS, rows(8, 3, 2)))


@pytest.mark.gpu_subset
@pytest.mark.parametrize("options", [{}, {"even": True}, {"traced": False}], ids=str)
def test_losses_that_span_rows(options):
    def own(y, y_pred):
        return contrastive(y, y_pred) + balanced(y, y_pred) + worst(y, y_pred)

    def loss_of(model, y, y_pred):
        return from_model(model, y, y_pred) + DICE(y, ops.sigmoid(y_pred))

    assert_loops_alike(lambda: compiled(dense(outputs=2), own), loss_of, **options)


def test_a_shared_trace_has_the_same_corrections():
    alone, many = twins(lambda: compiled(dense(outputs=2), contrastive), mirrored(trace_once=True))
    np.testing.assert_allclose(*(run_loop(x, from_model) for x in (many, alone)), **CLOSE)
    assert_same_weights(many, alone)
    assert many.distribute_strategy.tracing_report().runs[-1].shared


def test_a_loss_that_spans_rows_trains_the_weights_that_it_uses_itself():
    def make():
        model = dense(outputs=2)
        kernel = model.layers[0].kernel
        return compiled(model, lambda y, p: worst(y, p * ops.sum(kernel)))

    assert_loops_alike(make, from_model, replicas=2)


@pytest.mark.parametrize("traced", [True, False])
def test_added_losses_of_every_make(traced):
    assert_loops_alike(lambda: compiled(dense(Penalties(), outputs=2)), from_model, traced=traced)


class Autoencoder(keras.Model):
    """Its penalty comes of its layers' outputs. One of those has several entries for each row."""

    def __init__(self):
        super().__init__()
        self.hidden, self.each, self.head = layers.Dense(4), layers.Dense(1), layers.Dense(2)
        self.dropout = layers.Dropout(0.5, seed=1)

    def call(self, x, training=False):
        self.code = self.dropout(self.hidden(x), training=training)
        pairs = self.each(ops.reshape(self.code, [-1, 2]))
        self.add_loss(ops.sum(ops.square(self.code)) + ops.mean(ops.square(pairs)))
        return self.head(self.code)


@pytest.mark.quick
def test_a_penalty_on_a_layer_that_is_called_twice():
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(4)

        def call(self, x):
            code = self.inner(2 * self.inner(x) + 1)
            self.add_loss(ops.sum(ops.square(ops.mean(code, axis=0))))
            return code[:, :2]

    def make():
        model = Twice()
        model(X)
        return compiled(model)

    assert_loops_alike(make, from_model, replicas=2)


def test_a_penalty_uses_what_the_inner_layers_drew():
    strategy = mirrored(3)
    with strategy.scope():
        model = Autoencoder()
        model(X)

    def step(x):
        with tf.GradientTape() as tape:
            model(x, training=True)
            code = model.code
            loss = model.compute_loss()
            # The second term is a mean over 8 rows of 2 pairs.
            pairs = model.each(tf.reshape(code, [-1, 2]))
            own = tf.reduce_sum(tf.square(code)) + tf.reduce_sum(tf.square(pairs)) / 16
            difference = loss - own
        assert model.code.graph is loss.graph
        return difference, tape.gradient(difference, model.hidden.kernel)

    batches = strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensor_slices(X).batch(8)
    )
    run = tf.function(lambda x: strategy.run(step, (x,)), input_signature=[batches.element_spec])
    for difference in run(next(iter(batches))):
        np.testing.assert_allclose(strategy.reduce("SUM", difference, axis=None), 0, atol=1e-4)


@pytest.mark.parametrize("even", [False, True])
def test_a_loss_that_finds_rows_in_its_closure(even):
    def loss_of(model, y, y_pred):
        scaled = 2 * y_pred

        class Closes(losses.Loss):
            def call(self, y_true, _):
                return worst(y_true, scaled)

        return Closes()(y, y_pred)

    assert_loops_alike(plain, loss_of, replicas=2, even=even)


def test_a_loss_by_rows_that_is_written_for_the_rows_of_one_share():
    def loss_of(model, y, y_pred):
        class Fixed(losses.Loss):
            def call(self, y_true, y_pred, rows=y.shape[0]):
                return tf.reduce_sum(tf.reshape(tf.square(y_true - y_pred), [rows, 2]), 1)

        return Fixed()(y, y_pred)

    assert_loops_alike(plain, loss_of, replicas=2, even=True)


def test_a_loss_in_a_nested_function_that_serves_even_and_uneven_shares():
    nested = tf.function(lambda y, y_pred: HUBER(y, y_pred))
    strategy = mirrored(2)
    for sizes in ((2, 2), (2, 1)):
        parts = np.split(np.stack([X, 0 * X], 1)[: sum(sizes)], sizes[:1])
        shares = strategy.experimental_distribute_values_from_function(
            lambda context, parts=parts: tf.constant(parts[context.replica_id_in_sync_group])
        )
        run = tf.function(lambda x: strategy.run(lambda x: nested(x[:, 0], x[:, 1]), (x,)))
        expected = HUBER(X[: sum(sizes)], 0 * X[: sum(sizes)])
        np.testing.assert_allclose(strategy.reduce("SUM", run(shares), None), expected, **CLOSE)


def test_a_loss_in_a_cond_weighs_uneven_shares():
    def loss_of(model, y, y_pred):
        return tf.cond(tf.size(y) >= 0, lambda: HUBER(y, y_pred), lambda: 0.0)

    assert_loops_alike(plain, loss_of)
    with pytest.raises(ValueError, match=r"'dice' needs all replicas' rows.*strategy\.partition"):
        run_loop(twins(plain)[1], lambda _, y, p: tf.cond(y[0, 0] > 0, lambda: DICE(y, p), float))


@pytest.mark.parametrize("own", [False, True])
def test_a_loss_that_works_row_by_row_takes_one_exchange(own, monkeypatch):
    exchanges, all_reduce = [], tf.distribute.ReplicaContext.__mro__[1].all_reduce
    monkeypatch.setattr(
        tf.distribute.ReplicaContext.__mro__[1],
        "all_reduce",
        lambda *args: exchanges.append(args) or all_reduce(*args),
    )
    loss = (lambda y, p: ops.mean(ops.abs(y - p), axis=-1)) if own else "mae"
    _, many = twins(lambda: compiled(dense(outputs=2), loss), mirrored(2))
    run_loop(many, from_model, apply=lambda model, tape, x: tape.gradient(x, model.weights))
    assert len(exchanges) == 2  # One for each replica.


def squares(y, y_pred):
    return tf.reduce_mean(tf.square(y - y_pred), 1)


def test_a_loop_that_scales_itself_is_not_scaled_twice():
    def loss_of(model, y, y_pred):
        kept = 3 if isinstance(model.distribute_strategy, shared_vars.MirroredStrategy) else 1
        return tf.reduce_mean(squares(y, y_pred)) / kept + DICE(y, ops.sigmoid(y_pred)) / kept

    def asking(model, y, y_pred):
        per_row = losses.Huber(reduction=None)(y, y_pred)
        average = tf.nn.compute_average_loss(per_row, global_batch_size=6)
        return average + tf.reduce_mean(squares(y, y_pred)) / count() + HUBER(y, y_pred)

    assert_loops_alike(plain, loss_of, even=True)
    assert_loops_alike(plain, asking, even=True)


def test_an_eager_loop_that_would_scale_a_loss_twice_is_refused():
    with pytest.raises(ValueError, match="has done so already"):
        run_loop(twins(plain)[1], lambda _, y, y_pred: DICE(y, y_pred) / count(), traced=False)


def test_a_plain_mean_is_refused_unless_its_gradient_is_scaled():
    def mean(model, y, y_pred):
        return HUBER(y, y_pred) + tf.reduce_mean(squares(y, y_pred))

    def only_mean(model, y, y_pred):
        return tf.reduce_mean(squares(y, y_pred))

    def divided_later(model, tape, loss):
        gradients = tape.gradient(loss, model.trainable_weights)
        model.optimizer.apply([x / 3 for x in gradients], model.trainable_weights)

    alone, many = twins(plain)
    for even in (False, True):
        with pytest.raises(ValueError, match=r"test_loops.py:\d+.* 3 times too large.*partition"):
            run_loop(many, mean, even=even)
    for model, apply in ((alone, descend), (many, divided_later)):
        run_loop(model, only_mean, even=True, apply=apply)
    assert_same_weights(many, alone)
    _, uncorrected = twins(plain, mirrored(3, like_one_device=False))
    assert run_loop(uncorrected, only_mean, even=True)[0] > 0


def test_an_earlier_tapes_mean_is_no_loss():
    def adversarial(model, y, y_pred):
        with tf.GradientTape() as tape:
            tape.watch(y)
            distance = tf.reduce_mean(squares(y, y_pred))
        return HUBER(y + tf.stop_gradient(tf.sign(tape.gradient(distance, y))), y_pred)

    assert_loops_alike(plain, adversarial, even=True)


@pytest.mark.parametrize("traced", [True, False])
def test_state_from_one_replicas_rows_needs_an_aggregation(traced):
    def make(aggregation="mean"):
        return compiled(dense(Running(aggregation), outputs=2))

    assert_loops_alike(make, from_model, even=True, traced=traced)
    _, many = twins(lambda: make("none"))
    with pytest.raises(ValueError, match=r"'running' assigns its variable 'level'.*partition"):
        run_loop(many, from_model, traced=traced)


def test_metrics_that_are_no_sums_over_rows():
    def results(strategy):
        with strategy.scope():
            metrics = [Largest(), keras.metrics.MeanMetricWrapper(contrastive)]
        batches = tf.data.Dataset.from_tensor_slices((X[:, :2], Y)).batch(6)
        batches = strategy.experimental_distribute_dataset(batches)

        @tf.function(input_signature=[batches.element_spec])
        def update(batch):
            strategy.run(lambda *pair: [x.update_state(*pair) for x in metrics] and None, batch)

        for batch in batches:
            update(batch)
        return [float(x.result()) for x in metrics]

    np.testing.assert_allclose(results(mirrored(3)), results(tf.distribute.get_strategy()), **CLOSE)
