"""Packed training follows plain training, in the weights and in every optimizer variable."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

from shared_vars import packed
from tests.packing import training
from tests.packing.training import ONE_BUCKET, assert_close, buckets, reasons, twins
from tests.support import needs_xla

P = functools.partial


def schedule():
    return optimizers.schedules.ExponentialDecay(0.05, 10, 0.5)


RULES = {
    "SGD": P(optimizers.SGD, 0.05),
    "Nesterov": P(optimizers.SGD, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": P(optimizers.Adam, 0.01),
    "AMSGrad": P(optimizers.Adam, 0.01, amsgrad=True),
    "AdamW": P(optimizers.AdamW, 0.01, weight_decay=0.1),
    "RMSprop": P(optimizers.RMSprop, 0.002, momentum=0.5, centered=True),
    "Adagrad": P(optimizers.Adagrad, 0.1),
    "Adadelta": P(optimizers.Adadelta, 1.0),
    "Adamax": P(optimizers.Adamax, 0.01),
    "Nadam": P(optimizers.Nadam, 0.01),
    "Lion": P(optimizers.Lion, 0.003),
    "Ftrl": P(optimizers.Ftrl, 0.1, l1_regularization_strength=0.01, weight_decay=0.1),
}
if hasattr(optimizers, "ScheduleFreeAdamW"):
    RULES["ScheduleFreeAdamW"] = P(optimizers.ScheduleFreeAdamW, 0.01, weight_decay=0.1)

FEATURES = {
    "clipnorm": lambda: optimizers.SGD(schedule(), 0.5, clipnorm=0.05, weight_decay=0.1),
    "clipvalue": lambda: optimizers.SGD(schedule(), 0.5, clipvalue=0.02, use_ema=True),
    "global_clipnorm": lambda: optimizers.SGD(0.1, global_clipnorm=0.1, loss_scale_factor=64.0),
}


def follow(pair, steps=50, tolerance=2e-5):
    ours, theirs = pair
    before = ours.model.get_weights()
    assert_close(ours.train(steps).state(), theirs.train(steps).state(), tolerance)
    assert not np.allclose(before[2], ours.model.get_weights()[2])
    for variable in ours.model.weights:
        first, *others = ours.strategy.experimental_local_results(variable.value)
        for other in others:
            np.testing.assert_array_equal(first.numpy(), other.numpy())
    return ours


@pytest.mark.parametrize(
    "rule, replicas", [*zip(RULES, itertools.cycle([None, 2, 2])), ("Adam", 1), ("Adam", 4)]
)
def test_every_elementwise_rule(rule, replicas):
    assert buckets(follow(twins(RULES[rule], on=replicas)).optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, "one device", "stock", "central"])
def test_tensorflows_strategies(on):
    assert buckets(follow(twins(RULES["AdamW"], on=on)).optimizer) == ONE_BUCKET


@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("feature", FEATURES)
def test_features_with_a_constraint_and_a_large_variable(feature, replicas):
    model = P(training.make_model, bias_constraint=keras.constraints.NonNeg())
    wrap = P(packed, max_variable_bytes=32)
    ours = follow(twins(FEATURES[feature], wrap, on=replicas, model=model))
    assert buckets(ours.optimizer) == [["a/bias", "b/kernel", "b/bias"]]
    assert reasons(ours.optimizer) == {"a/kernel": "it is large (over 32 bytes)"}


@pytest.mark.parametrize("replicas, excluded_first", [(1, True), (2, False), (4, True)])
def test_weight_decay_exclusions(replicas, excluded_first):
    def exclude(optimizer):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    def make():
        return optimizers.SGD(schedule(), weight_decay=0.5)

    wrap = (lambda o: packed(exclude(o))) if excluded_first else (lambda o: exclude(packed(o)))
    ours = follow([training.Run(make, w, on=replicas) for w in (wrap, exclude)])
    assert buckets(ours.optimizer) == [["a/kernel", "b/kernel"], ["a/bias", "b/bias"]]


@pytest.mark.parametrize("on", [None, "stock", 2])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_subsets_and_missing_gradients_leave_the_other_slots_alone(on):
    def drop_one(pairs):
        return [(None if v.path == "b/bias" else g, v) for g, v in pairs]

    def train(run):
        steps = [run.step, run.make_step(drop_one), run.make_step(lambda p: list(p)[::-3])]
        for turn in range(50):
            steps[turn % 3]()
        return run.state()

    ours, theirs = twins(RULES["Nesterov"], on=on)
    assert_close(train(ours), train(theirs))
    assert buckets(ours.optimizer) == ONE_BUCKET


def test_a_first_step_on_some_variables():
    pair = twins(RULES["Adam"])
    for run in pair:
        run.make_step(lambda pairs: list(pairs)[2:])()
    assert buckets(follow(pair).optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, 2])
def test_a_layer_frozen_after_some_steps(on):
    pair = twins(RULES["AdamW"], on=on)
    for run in pair:
        run.train(3).model.get_layer("a").trainable = False
        run.step = run.make_step()
    frozen = pair[0].model.get_weights()[:2]
    training.assert_same(follow(pair).model.get_weights()[:2], frozen)


@pytest.mark.parametrize("on", [None, 2])
def test_gradient_accumulation_with_ema_overwrites(on):
    make = P(
        optimizers.Adam,
        0.01,
        gradient_accumulation_steps=3,
        global_clipnorm=0.5,
        weight_decay=0.1,
        use_ema=True,
        ema_momentum=0.5,
        ema_overwrite_frequency=4,
    )
    assert buckets(follow(twins(make, on=on)).optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, "stock", 2])
def test_dynamic_loss_scaling_with_mixed_precision(on):
    def make():
        inner = optimizers.SGD(0.05, momentum=0.5)
        return optimizers.LossScaleOptimizer(inner, 64.0, dynamic_growth_steps=20)

    model = P(training.make_model, "mixed_float16")
    pair = twins(make, on=on, model=model)
    overflow = tf.Variable(0.0)
    for run in pair:
        run.step = run.make_step(lambda pairs: [(g + overflow, v) for g, v in pairs])
        overflow.assign(np.inf)
        run.train(2)
    overflow.assign(0.0)
    ours = follow(pair, tolerance=2e-3)
    assert buckets(ours.optimizer) == ONE_BUCKET
    assert ours.optimizer.iterations.numpy() == 50
    assert ours.optimizer.dynamic_scale.numpy() == 64 / 2**2 * 2**2


@pytest.mark.parametrize("on, build", [(None, False), (2, True), (2, False)])
def test_eager_steps(on, build):
    pair = twins(RULES["Nadam"], on=on, build=build)
    for run in pair:
        run.step = run.make_step(compile=training.plain)
    assert buckets(follow(pair, 3).optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, 2])
def test_an_optimizer_built_by_its_first_traced_step(on):
    ours = training.Run(RULES["Nadam"], on=on, build=False)
    follow([ours, training.Run(RULES["Nadam"], training.plain, on=on)])
    assert buckets(ours.optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, 2])
def test_buckets_cost_no_extra_trace(on):
    run = training.Run(RULES["Adam"], on=on)
    traces = []

    @tf.function(autograph=False)
    def step(name):
        traces.append(name)
        variables = run.model.get_layer(name).trainable_variables
        run.strategy.run(lambda: run.optimizer.apply([2 * v for v in variables], variables))

    for name in "abab":
        step(name)
    assert traces == ["a", "b"]
    assert buckets(run.optimizer) == ONE_BUCKET


@needs_xla
def test_xla():
    pair = twins(RULES["AdamW"])
    for run in pair:
        run.step = run.make_step(compile=P(tf.function, jit_compile=True))
    assert buckets(follow(pair).optimizer) == ONE_BUCKET


def test_one_reduction_and_one_update_for_each_bucket():
    ours, theirs = twins(RULES["Adam"], on="stock")
    assert (ours.ops()["Sqrt"], theirs.ops()["Sqrt"]) == (2 * 2, 2 * 2 * 4)
    assert (ours.ops()["AddN"], theirs.ops()["AddN"]) == (1, 4)

    two = training.Run(RULES["Adam"], P(packed, bucket_bytes=64), on="stock")
    assert (two.ops()["Sqrt"], two.ops()["AddN"]) == (2 * 2 * 2, 2)
    assert [bucket.nbytes for bucket in two.optimizer.report().buckets] == [64, 40]


def test_one_more_variable_costs_a_read_and_a_write():
    def count(number):
        variables = [tf.Variable(tf.ones([2 + i, 3])) for i in range(number)]
        gradients = [tf.TensorSpec(variable.shape) for variable in variables]
        optimizer = packed(optimizers.Adam())
        step = tf.function(lambda g: optimizer.apply(g, variables)).get_concrete_function(gradients)
        return sum(op.type != "Placeholder" for op in step.graph.get_operations())

    assert count(12) - count(2) == 2 * 10
