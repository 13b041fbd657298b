"""What was made outside the strategy's scope trains as it would on one device."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.support import devices, mirrored, needs_xla

ONE_DEVICE = tf.distribute.get_strategy()
X = np.random.default_rng(0).normal(size=(8, 3)).astype("f")
Y = X[:, :1]
LEGACY = tf_keras.optimizers.legacy
soak = functools.partial(pytest.param, marks=pytest.mark.soak)


def make_model(framework):
    framework.utils.set_random_seed(0)
    layers = [framework.layers.Dense(4, name="hidden"), framework.layers.Dense(1, name="out")]
    return framework.Sequential([framework.Input((3,)), *layers], name="model")


def make_optimizer(optimizers):
    return optimizers.Adam(0.05, epsilon=1e-3, clipnorm=0.5)


def fit(model):
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    return model


def again(strategy):
    return strategy if strategy is ONE_DEVICE else mirrored()


def model_before(strategy, framework, optimizers, **options):
    model = make_model(framework)
    with strategy.scope():
        model.compile(make_optimizer(optimizers), "mse", metrics=["mae"], **options)
    return fit(model)


def everything_before(strategy, framework, optimizers, **options):
    model = make_model(framework)
    model.compile(make_optimizer(optimizers), "mse", **options)
    fit(model)
    with strategy.scope():
        model.compile(model.optimizer, "mse", **options)
    return fit(model)


def optimizer_before(strategy, framework, optimizers, **options):
    optimizer, metric = make_optimizer(optimizers), framework.metrics.MeanAbsoluteError()
    with strategy.scope():
        model = make_model(framework)
        model.compile(optimizer, "mse", metrics=[metric], **options)
    return fit(model)


def compile_after(strategy, framework, optimizers, **options):
    with strategy.scope():
        model = make_model(framework)
    model.compile(make_optimizer(optimizers), "mse", **options)
    return fit(model)


def strategy_again(strategy, framework, optimizers, **options):
    with strategy.scope():
        model = make_model(framework)
    with again(strategy).scope():
        model.compile(make_optimizer(optimizers), "mse", **options)
    fit(model)
    with again(strategy).scope():
        return fit(model)


def lora_after(strategy, framework, optimizers, **options):
    with strategy.scope():
        model = make_model(framework)
    model.layers[0].enable_lora(2)
    with strategy.scope():
        model.compile(make_optimizer(optimizers), "mse", **options)
    return fit(model)


def session_cleared(strategy, framework, optimizers, **options):
    with strategy.scope():
        for _ in range(2):
            framework.backend.clear_session()
        model = make_model(framework)
        model.compile(make_optimizer(optimizers), "mse", **options)
    assert not tf.distribute.has_strategy() and not hasattr(tf.Variable(0.0), "values")
    return fit(model)


PROGRAMS = [model_before, optimizer_before, compile_after, strategy_again, session_cleared]
CASES = [
    *((x, keras, keras.optimizers) for x in (*PROGRAMS, lora_after)),
    *((x, tf_keras, LEGACY) for x in (model_before, optimizer_before)),
    soak(everything_before, keras, keras.optimizers),
    *(soak(x, tf_keras, tf_keras.optimizers) for x in PROGRAMS),
]
UNMIRRORED = {model_before: 4, everything_before: 4, lora_after: 2}


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for a, e in zip(actual, expected):
        np.testing.assert_allclose(a, e, atol=1e-5)


@pytest.mark.parametrize(
    ("program", "framework", "optimizers"), CASES, ids=lambda x: x.__name__.split(".")[-1]
)
def test_fit(program, framework, optimizers):
    ours, alone = (program(x, framework, optimizers) for x in (mirrored(), ONE_DEVICE))
    assert_same(ours.get_weights(), alone.get_weights())
    assert int(ours.optimizer.iterations.numpy()) == int(alone.optimizer.iterations.numpy())
    run = ours.distribute_strategy.tracing_report().runs[-1]
    assert (run.step, run.replicas, run.partitioned) == ("train_step", 2, True)
    assert sum(not hasattr(getattr(x, "_value", x), "values") for x in ours.weights) == (
        UNMIRRORED.get(program, 0)
    )
    assert shared_vars.check_replicas(ours)
    if framework is keras:
        report = shared_vars.packing_report(ours)
        assert len(report.unmirrored) == UNMIRRORED.get(program, 0)
        assert ("not mirrored: " in str(report)) == (program in UNMIRRORED)
        assert bool(report.owners) == (program not in UNMIRRORED)


@pytest.mark.parametrize("program", [lora_after, soak(strategy_again)])
def test_an_eager_fit(program):
    ours, alone = (
        program(x, keras, keras.optimizers, run_eagerly=True) for x in (mirrored(), ONE_DEVICE)
    )
    assert_same(ours.get_weights(), alone.get_weights())
    assert shared_vars.check_replicas(ours)


def loop(strategy, model, optimizer, through):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(X))
    if through == "partition" and strategy is not ONE_DEVICE:
        call = strategy.partition(step)
    else:
        call = tf.function(lambda x: strategy.run(step, (x,)))
    call(batch), call(batch)
    return model.get_weights()


@pytest.mark.parametrize(
    ("outside", "through"),
    [("model", "run"), soak("model", "partition"), soak("former", "run"), ("former", "partition")],
)
def test_a_loop(outside, through):
    """The model is from outside every scope, or it and the optimizer are a former strategy's."""

    def trained(strategy):
        former = ONE_DEVICE if outside == "model" else again(strategy)
        with former.scope():
            model = make_model(keras)
        with (strategy if outside == "model" else former).scope():
            optimizer = make_optimizer(keras.optimizers)
        return loop(strategy, model, optimizer, through)

    assert_same(trained(mirrored()), trained(ONE_DEVICE))


def test_a_loop_with_an_optimizer_from_outside():
    def trained(strategy, through):
        with strategy.scope():
            model = make_model(keras)
        return loop(strategy, model, make_optimizer(keras.optimizers), through)

    assert_same(trained(mirrored(), "partition"), trained(ONE_DEVICE, "run"))
    with pytest.raises(RuntimeError, match=r"outside the scope.*make it in `strategy.scope\(\)`"):
        trained(mirrored(), "run")


@pytest.mark.parametrize("framework", [keras, tf_keras], ids=lambda x: x.__name__)
@pytest.mark.parametrize(
    "other", [functools.partial(mirrored, 3), lambda: tf.distribute.MirroredStrategy(devices())]
)
def test_a_variable_of_a_different_strategy_is_named(framework, other):
    with other().scope():
        layer = make_model(framework).layers[0]
    with mirrored().scope():
        model = framework.Model()
        model.layer, model.built = layer, True
        with pytest.raises(ValueError, match="make or load its model again") as info:
            model.compile("sgd", "mse")
    assert str(info.value).startswith("'") and "hidden/kernel:0' belongs" in str(info.value)


def test_the_default_graph_is_reset_in_the_scope():
    with mirrored().scope():
        tf.compat.v1.reset_default_graph()
    assert not tf.distribute.has_strategy() and not hasattr(tf.Variable(0.0), "values")


@pytest.mark.parametrize(
    "options", [{}, soak({"shard": True}), soak({"step_written_for": "replicas"})]
)
def test_a_model_with_state_that_is_loaded_before_the_scope(options, tmp_path):
    """Each replica would take its own batch statistics and masks, so that model has none."""
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5, seed=1)]
    layers = [] if "step_written_for" in options else layers
    saved = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    saved.compile("adam", "mse")
    saved.save(tmp_path / "model.keras")

    def trained(strategy):
        model = keras.saving.load_model(tmp_path / "model.keras")
        with strategy.scope():
            optimizer = keras.optimizers.AdamW(0.05, use_ema=True, gradient_accumulation_steps=2)
            model.compile(optimizer, "mse")
        return [*fit(model).get_weights(), model.predict(X, verbose=0)]

    assert_same(trained(mirrored(**options)), trained(ONE_DEVICE))


def fit_what_each_worker_made_for_itself(rank, strategy=None):
    strategy = strategy or shared_vars.MultiWorkerMirroredStrategy(timeout=100)
    model = make_model(keras)
    model.set_weights([x + rank for x in model.get_weights()])
    with strategy.scope():
        if strategy is not ONE_DEVICE:
            keras.backend.clear_session()
        model.compile(make_optimizer(keras.optimizers), "mse")
    return fit(model).get_weights()


@pytest.mark.soak
def test_workers_train_the_chiefs_model_from_outside(run_cluster):  # noqa: F811
    expected = fit_what_each_worker_made_for_itself(0, ONE_DEVICE)
    for weights in run_cluster(fit_what_each_worker_made_for_itself, replicas=2):
        assert_same(weights, expected)


@pytest.mark.soak
@needs_xla
def test_xla_and_a_model_that_is_on_none_of_the_replicas_devices():
    def trained(strategy):
        return model_before(strategy, keras, keras.optimizers, jit_compile=True).get_weights()

    assert_same(trained(shared_vars.MirroredStrategy(devices(3)[1:])), trained(ONE_DEVICE))
