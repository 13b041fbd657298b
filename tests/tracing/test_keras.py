"""Keras's objects, and its steps that run on each replica, under `trace_once=True`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks import models
from tests.support import mirrored, needs_xla
from tests.tracing.programs import REPLICAS, latest, shares

X = np.linspace(-1, 1, 48, dtype="float32").reshape(12, 4)
Y = X[:, :1] * 2


class Scaled(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.factors = [0.5, 2.0]

    def build(self, shape):
        super().build(shape)
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        terms = []
        for factor in self.factors:
            terms.append(x * factor)
        x += keras.ops.add(*terms)
        return x * self.gain


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.after_update(x)
        return {metric.name: metric.result() for metric in self.metrics} | {"loss": loss}

    def after_update(self, x):
        pass


class LooksAgain(OwnStep):
    def after_update(self, x):
        self.metrics[0].update_state(self(x))


def trained(
    trace_once, layer=Scaled, cls=keras.Sequential, loss="mse", everything=False, **options
):
    keras.utils.set_random_seed(0)
    strategy = mirrored(REPLICAS, trace_once=trace_once, step_written_for="replicas", **options)
    with strategy.scope():
        model = cls([keras.Input((4,)), keras.layers.Dense(3), layer(), keras.layers.Dense(1)])
        metrics = ["mae"] if cls is keras.Sequential else None  # The step builds these.
        model.compile(keras.optimizers.SGD(0.01, momentum=0.5), loss, metrics=metrics)
    results = [model.fit(X, Y, batch_size=6, shuffle=False, verbose=0).history["loss"]]
    if everything:
        results.append(model.evaluate(X, Y, batch_size=6, verbose=0))
        results.append(model.predict(X, batch_size=6, verbose=0))
    tf.random.set_seed(None)
    return [*results, *model.get_weights()], strategy.tracing_report().runs


def compare(**options):
    (expected, _), (actual, runs) = trained(False, **options), trained(True, **options)
    for got, wanted in zip(actual, expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
    return runs


@pytest.mark.gpu_subset
def test_fit_evaluate_and_predict(as_large):
    def block():
        layers = keras.layers
        return keras.Sequential([Scaled(), layers.Dropout(0.5), layers.BatchNormalization()])

    runs = compare(layer=block, everything=True)
    assert {(run.reason, run.traces) for run in runs} == {(None, 1)}
    assert len({run.step for run in runs}) == 3


@pytest.mark.parametrize("options", [{"cls": OwnStep}, {"pack": False}], ids=str)
def test_other_steps_that_are_shared(options):
    assert {run.reason for run in compare(**options)} == {None}


def test_a_step_that_reads_weights_after_updating_them():
    assert "after an optimizer's update" in compare(cls=LooksAgain)[-1].reason


@needs_xla
def test_jit_compile_compiles_each_replicas_gradients():
    def fit(jit_compile):
        keras.utils.set_random_seed(0)
        strategy = mirrored(2, trace_once=True, step_written_for="replicas")
        with strategy.scope():
            layers = keras.layers
            model = keras.Sequential(
                [keras.Input((2,)), layers.Embedding(9, 2), layers.Flatten(), layers.Dense(1)]
            )
            model.compile("adam", "mse", jit_compile=jit_compile)
        # The last batch leaves one replica without rows.
        model.fit(np.arange(10).reshape(5, 2) % 9, Y[:5], batch_size=4, shuffle=False, verbose=0)
        tf.random.set_seed(None)
        return np.concatenate([x.ravel() for x in model.get_weights()]), strategy.tracing_report()

    (plain, _), (compiled, report) = fit("auto"), fit(True)
    np.testing.assert_allclose(compiled, plain, atol=1e-6)
    assert report.runs[0].compiled


def test_a_step_that_xla_cannot_compile_says_so():
    with mirrored(step_written_for="replicas").scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=True)
    with pytest.warns(UserWarning, match="proceeds without XLA"):
        model.train_on_batch(X, Y)


@pytest.mark.parametrize("built, pack", [(False, True), (True, False)])
def test_a_dropped_trace_leaves_no_layer_or_optimizer_half_built(built, pack):
    def train(trace_once):
        strategy = mirrored(REPLICAS, trace_once=trace_once, pack=pack)
        with strategy.scope():
            layer = Scaled()
            if built:
                layer.build(None)
            optimizer = keras.optimizers.Adam(0.1)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x) ** 2)
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

        tf.function(lambda x: strategy.run(step, (x,)))(shares(strategy))
        return [x.numpy() for x in layer.weights + optimizer.variables], strategy

    (expected, _), (actual, strategy) = train(False), train(True)
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
    assert strategy.tracing_report().runs[0].reason == "it makes variables"
    assert (latest(strategy).step, latest(strategy).shared) == ("step", True)


def test_a_model_that_keras_builds_by_a_symbolic_call_gets_its_variables():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.head = keras.layers.Dense(3), keras.layers.Dense(1)

        def call(self, x):
            return self.head(self.body(x))

    strategy = mirrored(REPLICAS, trace_once=True)
    with strategy.scope():
        model = Net()
    x = shares(strategy)
    run = tf.function(lambda x: strategy.gather(strategy.run(model, (x,)), 0))
    outputs = run(x)
    assert [len(weight.value.values) for weight in model.weights] == [REPLICAS] * 4
    np.testing.assert_allclose(outputs, model(strategy.gather(x, 0)), atol=1e-5)


def test_work_does_not_grow_with_the_replicas():
    def ops(replicas):
        strategy = mirrored(replicas, trace_once=True)
        with strategy.scope():
            model = models.transformer(blocks=1, width=8, length=2)
        x = strategy.experimental_distribute_values_from_function(lambda _: tf.ones([1, 2, 8]))
        graph = tf.function(lambda x: strategy.run(model, (x,))).get_concrete_function(x).graph
        library = graph.as_graph_def().library.function
        return len(graph.get_operations()) + sum(len(function.node_def) for function in library)

    assert ops(4) < 1.3 * ops(2)
