"""What must not be packed: it gives the plain result, and the report says why."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import one_device_strategy

from shared_vars import packed
from tests.packing import training
from tests.packing.training import ONE_BUCKET, assert_close, assert_same, buckets, reasons, twins

opted_in = functools.partial(packed, elementwise=True)


class SignMomentum(keras.optimizers.Optimizer):
    def __init__(self):
        super().__init__(learning_rate=0.01)

    def build(self, variables):
        super().build(variables)
        self.traces = [self.add_variable_from_reference(v, "trace") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        trace = self.traces[self._get_variable_index(variable)]
        self.assign(trace, 0.5 * trace + gradient)
        self.assign_sub(variable, learning_rate * tf.sign(trace))
        self.assign_add(variable, -0.01 * variable)


class OwnClipping(keras.optimizers.SGD):
    def _clip_gradients(self, grads):
        return [gradient / tf.norm(gradient) for gradient in grads]


class SlotsInADict(keras.optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.sums = {self._var_key(v): self.add_variable_from_reference(v) for v in variables}

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.sums[self._var_key(variable)], gradient)
        super().update_step(gradient, variable, learning_rate)


class RatePerVariable(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        factor = [1.0, 2.0, 3.0, 4.0][self._get_variable_index(variable)]
        super().update_step(gradient, variable, learning_rate * factor)


@pytest.mark.parametrize(
    "make, wrap, reason",
    [
        (keras.optimizers.Lamb, opted_in, "Lamb looks at a whole variable"),
        (keras.optimizers.Adafactor, packed, "Adafactor looks at a whole variable"),
        pytest.param(
            keras.optimizers.Muon,
            packed,
            "Muon looks at a whole variable",
            marks=pytest.mark.skipif(
                keras.__version__.startswith("3.10."), reason="plain Muon fails on TensorFlow"
            ),
        ),
        (SignMomentum, packed, "SignMomentum is not known to be element-wise"),
        (OwnClipping, opted_in, "replaces _clip_gradients"),
        (SlotsInADict, opted_in, "is not in a list with one slot for each variable"),
        (keras.optimizers.Adam, functools.partial(packed, bucket_bytes=4), "it is large"),
    ],
)
def test_the_whole_optimizer_is_left_alone(make, wrap, reason):
    ours, theirs = twins(make, wrap)
    assert ours.ops() == theirs.ops()
    assert_same(ours.train(3).state(), theirs.train(3).state())
    assert not buckets(ours.optimizer)
    assert [reason in given for given in reasons(ours.optimizer).values()] == [True] * 4


def test_a_subclass_that_is_opted_in():
    ours, theirs = twins(SignMomentum, opted_in, on=2)
    assert_close(ours.train(50).state(), theirs.train(50).state())
    assert buckets(ours.optimizer) == ONE_BUCKET
    assert (ours.ops()["Sign"], theirs.ops()["Sign"]) == (1, 8)


def test_an_opted_in_rule_with_settings_by_variable_is_an_error():
    with pytest.raises(TypeError, match="not element-wise"):
        training.Run(RatePerVariable, opted_in).train(1)


def sparse_first(pairs):
    (gradient, variable), *rest = pairs
    rows = tf.constant([2, 0, 2])
    slices = tf.IndexedSlices(tf.gather(gradient, rows), rows, tf.shape(gradient))
    return [(slices, variable), *rest]


@pytest.mark.parametrize("on", [None, 2])
def test_sparse_gradients(on):
    ours, theirs = twins(lambda: keras.optimizers.Adagrad(0.1, weight_decay=0.1), on=on)
    for run in ours, theirs:
        run.step = run.make_step(sparse_first)
    assert_close(ours.train(50).state(), theirs.train(50).state())
    assert reasons(ours.optimizer) == {"a/kernel": "in some steps, its gradient is sparse"}


@pytest.mark.parametrize(
    "make", [keras.optimizers.Adagrad, keras.optimizers.Adam, keras.optimizers.RMSprop]
)
@pytest.mark.parametrize("edit", [sparse_first, lambda pairs: list(pairs) * 2])
def test_a_packed_variable_can_take_an_ordinary_step(make, edit):
    ours, theirs = twins(make)
    for run in ours, theirs:
        run.train(2).make_step(edit, training.plain)()
    assert_close(ours.train(2).state(), theirs.train(2).state())
    assert buckets(ours.optimizer) == ONE_BUCKET
    assert reasons(ours.optimizer)["a/kernel"].startswith("in some steps, ")


def test_buckets_go_by_dtype_and_device():
    def run(wrap):
        variables = []
        for device, dtype in 2 * [(0, "float32"), (1, "float32"), (0, "float64"), (0, "bfloat16")]:
            with tf.device(f"CPU:{device}"):
                variables.append(tf.Variable(tf.ones([2], dtype)))
        variables.append(tf.Variable(tf.ones([2], "float16"), name="alone"))
        optimizer = wrap(keras.optimizers.SGD(0.25, momentum=0.5))
        for _ in range(2):
            optimizer.apply([variable * 0.5 for variable in variables], variables)
        return optimizer, [variable.numpy() for variable in variables]

    optimizer, values = run(packed)
    assert_same(values, run(training.plain)[1])
    report = optimizer.report()
    assert [(b.dtype, b.devices[0][-5:], b.nbytes) for b in report.buckets] == [
        ("float32", "CPU:0", 16),
        ("float32", "CPU:1", 16),
        ("float64", "CPU:0", 32),
        ("bfloat16", "CPU:0", 8),
    ]
    assert reasons(optimizer) == {"alone:0": "it would be alone in its bucket"}


def test_odd_gradients():
    def run(wrap):
        variables = [keras.Variable(np.ones((2, 2), "float32"), name=name) for name in "abcde"]
        variables[4].overwrite_with_gradient = True
        optimizer = wrap(keras.optimizers.Adam(0.1))

        @tf.function(input_signature=[tf.TensorSpec(None)])
        def step(unknown_shape):
            full = tf.fill([2, 2], 3.0)
            gradients = [unknown_shape, full, tf.ones([2]), tf.cast(full, "float64"), full]
            optimizer.apply(gradients, variables)

        step(tf.eye(2))
        return optimizer, [np.array(v.numpy()) for v in variables + optimizer.variables]

    optimizer, values = run(packed)
    assert_close(values, run(training.plain)[1])
    assert buckets(optimizer) == [["a", "b", "c", "d"]]
    assert (
        reasons(optimizer)["c"] == "in some steps, its gradient differs from it in shape or dtype"
    )
    assert reasons(optimizer)["d"] == reasons(optimizer)["c"]


@pytest.mark.parametrize("on", ["stock", 2])
def test_a_slot_that_every_replica_halves_is_halved_once(on):
    ours, theirs = twins(keras.optimizers.Adam, on=on)
    for run in ours, theirs:

        def halve_a_slot(pairs, slot=run.optimizer.variables[2]):
            slot.assign(slot * 0.5)
            return pairs

        run.step = run.make_step(halve_a_slot)
    assert_close(ours.train(3).state(), theirs.train(3).state())
    assert buckets(ours.optimizer) == ONE_BUCKET


def test_an_old_keras_is_not_packed(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.9.2")
    run = training.Run(keras.optimizers.SGD).train(1)
    assert set(reasons(run.optimizer).values()) == {
        "packing needs Keras 3.10 or later, and this is 3.9.2"
    }


def test_an_unknown_strategy_is_not_packed():
    class Other(tf.distribute.Strategy):
        def __init__(self):
            super().__init__(one_device_strategy.OneDeviceExtended(self, "CPU:0"))

    strategy = Other()
    ours, theirs = twins(keras.optimizers.Adam, on=strategy)
    assert_same(ours.train(2).state(), theirs.train(2).state())
    assert set(reasons(ours.optimizer).values()) == {"packing does not support Other"}
