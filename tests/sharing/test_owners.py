"""Variables whose owners open no name scope."""

import gc
import weakref

import keras
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

from shared_vars import VariableMismatchError, VariableStore
from tests.sharing.programs import Gain, KerasChain
from tests.sharing.test_matching import towers
from tests.support import each_replica, mirrored


class Module(tf.Module):
    def __init__(self, name=None):
        super().__init__(name)
        self.w = tf.Variable(1.0)


class Outer(tf.Module):
    def __init__(self, name, make_inner):
        super().__init__(name)
        self.inner = make_inner()


class Plain:
    def __init__(self, name):
        self.name = name
        self.w = tf.Variable(1.0)


class KerasState(keras.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.w = keras.Variable("ones", (), name="w")


class SonnetState(snt.Module):
    @snt.no_name_scope
    def make(self):
        return tf.Variable(1.0)


def built(layer):
    layer.build((1, 1))
    return layer.weights[0]


def deferred(name):
    """Keras 3 makes a sublayer's variables once a symbolic call of the model has returned."""
    model = KerasChain([keras.layers.Dense(1, name=name)], "model")
    model(tf.ones([1, 1]))
    return model.parts[0].kernel.value


OWNERS = {
    "tf_keras_metric": lambda name: tf_keras.metrics.Mean(name=name).total,
    "tf_keras_build": lambda name: built(tf_keras.layers.Dense(1, name=name)),
    "tf_keras_model": lambda name: built(tf_keras.Sequential([tf_keras.layers.Dense(1)], name)),
    "tf_keras_optimizer": lambda name: tf_keras.optimizers.SGD(name=name).iterations,
    "legacy_optimizer": lambda name: tf_keras.optimizers.legacy.SGD(name=name).iterations,
    "keras_metric": lambda name: keras.metrics.Mean(name=name).total.value,
    "keras_variable": lambda name: KerasState(name).w.value,
    "keras_deferred": deferred,
    "sonnet": lambda name: SonnetState(name).make(),
    "module": lambda name: Module(name).w,
    "nested": lambda name: Outer(name, Module).inner.w,
    "nested_twice": lambda name: Outer("net", lambda: Outer(name, Module)).inner.inner.w,
    "nested_metric": lambda name: Outer(name, tf_keras.metrics.Mean).inner.total,
    "plain_class": lambda name: Plain(name).w,
}
every_owner = pytest.mark.parametrize("variable_of", OWNERS.values(), ids=OWNERS)


@every_owner
@pytest.mark.parametrize("names", [("aux", "loss"), ("head_1", "head_2")])
@pytest.mark.parametrize("build", [towers, each_replica])
def test_an_owners_name_picks_the_variable(build, names, variable_of):
    first, second = build(lambda d: {name: variable_of(name) for name in names[d:]})
    assert second[names[1]] is first[names[1]]


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["tf_keras_metric", "tf_keras_build", "module", "nested"])
def test_an_owners_name_picks_the_variable_in_a_trace(kind):
    made = {}

    def step():
        replica = tf.distribute.get_replica_context()._replica_id
        if replica not in made:
            made[replica] = [OWNERS[kind](name) for name in ["aux", "loss"][replica:]]

    mirrored().run(tf.function(step))
    assert made[1][0] is made[0][1]


@every_owner
@pytest.mark.parametrize("names", [("tower_0", "tower_1"), ("t0", "t1"), ("left", "right")])
def test_towers_of_different_names_share(names, variable_of):
    first, second = towers(lambda d: variable_of(names[d]))
    assert first is second


def test_towers_of_different_names_share_when_written_out_twice():
    def build(device):
        if device == 0:
            return Module("left").w, built(tf_keras.Sequential([tf_keras.layers.Dense(1)], "left"))
        return Module("right").w, built(tf_keras.Sequential([tf_keras.layers.Dense(1)], "right"))

    first, second = towers(build)
    assert list(map(id, first)) == list(map(id, second))


def test_a_tower_does_not_take_a_variable_of_another_name_that_it_passed_over():
    def build(device):
        return [Module("loss"), Module("extra")] if device else [Module("aux"), Module("loss")]

    with pytest.raises(VariableMismatchError, match="extra"):
        towers(build)


@every_owner
@pytest.mark.parametrize("second", [("loss", "extra"), ("extra", "loss"), ("extra",)])
def test_an_owner_that_the_first_replica_lacks_is_refused(second, variable_of):
    with pytest.raises(VariableMismatchError, match="extra"):
        each_replica(lambda r: [variable_of(name) for name in (second if r else ("aux", "loss"))])


@pytest.mark.parametrize("kind", ["tf_keras_metric", "module", "nested"])
def test_owners_of_different_names_on_different_lines_are_refused(kind):
    with pytest.raises(VariableMismatchError, match="loss"):
        each_replica(lambda r: OWNERS[kind]("loss") if r else OWNERS[kind]("aux"))


def tf_keras_slot(variables):
    optimizer = tf_keras.optimizers.SGD(momentum=0.5)
    optimizer.build(variables)
    return optimizer.momentums[-1]


def legacy_slot(variables):
    optimizer = tf_keras.optimizers.legacy.SGD()
    return [optimizer.add_slot(variable, "m") for variable in variables][-1]


def keras_slot(variables):
    optimizer = keras.optimizers.SGD(momentum=0.5)
    optimizer.build(variables)
    return optimizer.momentums[-1].value


def sonnet_slot(variables):
    optimizer = snt.optimizers.Momentum(0.1, 0.5)
    optimizer.apply([tf.zeros([])] * len(variables), variables)
    return optimizer.accumulated_momentum[-1]


def moving_average(variables):
    average = tf.train.ExponentialMovingAverage(0.5)
    average.apply(variables)
    return average.average(variables[-1])


SLOTS = [tf_keras_slot, legacy_slot, keras_slot, sonnet_slot, moving_average]


@pytest.mark.parametrize("last_slot", SLOTS)
def test_a_slot_follows_its_variable(last_slot):
    first, second = towers(lambda d: last_slot([Module(name).w for name in ("a", "b")][d:]))
    assert first is second


def test_keras_cannot_swallow_a_refusal():
    def build(device):
        return KerasChain([keras.layers.Dense(1 + device, name="head")], "net")(tf.ones([1, 1]))

    with pytest.raises(VariableMismatchError, match=r"net/head/kernel' with shape \(1, 2\)"):
        towers(build)
    assert build(1).shape == (1, 2)  # Keras is left able to build other models.


def test_a_dict_from_locals_keeps_its_contents():
    def build(device):
        arguments, layer = locals(), Gain()
        layer(0)
        return arguments["device"]

    assert towers(build) == [0, 1]


def test_the_store_keeps_no_owner_alive():
    store = VariableStore()
    with store.scope(0):
        layer = Gain()
        layer(0)
    owner = weakref.ref(layer)
    del layer
    gc.collect()
    assert owner() is None
    assert "gain/Variable" in store.report()
