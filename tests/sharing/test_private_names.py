"""Each private name that sharing looks for is found in the installed TensorFlow, Keras and Sonnet.

These lookups give None or nothing for a name that is gone, so each is shown to find something.
"""

import keras
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

from shared_vars._tf import initial_values, keras_owners, variable_makers
from shared_vars.sharing import sites
from tests.sharing import test_owners
from tests.sharing.programs import KerasChain
from tests.support import mirrored, per_replica

pytestmark = pytest.mark.quick


def seen_by_a_creator(look, make):
    """What `look()` returns, other than None, each time that `make()` creates a variable."""
    seen = []

    def creator(next_creator, **arguments):
        seen.append(look())
        return next_creator(**arguments)

    with tf.variable_creator_scope(creator):
        make()
    return [x for x in seen if x is not None]


def on_the_stack(read):
    return lambda: next((x for x in map(read, sites.stack()) if x is not None), None)


def test_the_model_that_is_compiling():
    model = keras.Sequential()
    assert keras_owners.is_imported()
    assert keras_owners.compiling() is None
    assert model in seen_by_a_creator(keras_owners.compiling, lambda: model.compile("sgd", "mse"))


def test_the_layer_that_is_building():
    layer = keras.layers.Dense(1)
    assert seen_by_a_creator(keras_owners.building, lambda: layer.build((1, 1))) == [[layer]] * 2


def test_a_models_steps():
    class Traced(keras.Sequential):
        @tf.function
        def test_step(self, data):
            return {}

    model, steps = Traced([keras.Input((1,)), keras.layers.Dense(1)]), []
    for name in ("train_step", "test_step", "predict_step"):
        assert keras_owners.step_of(getattr(model, name)) == (model, name)

    class Recording(tf.distribute.OneDeviceStrategy):
        def run(self, fn, *args, **kwargs):
            steps.append(keras_owners.step_of(fn))
            return super().run(fn, *args, **kwargs)

    with Recording("CPU:0").scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.predict_on_batch(tf.ones([1, 1]))
    assert steps == [(model, "predict_step")]


def test_layers_as_they_are_constructed():
    made = []

    def creator(next_creator, **arguments):
        return next_creator(**arguments)

    keras_owners.on_new_layer_under(creator, made.append)
    with tf.variable_creator_scope(creator):
        layers = [keras.layers.Dense(1), keras.layers.Dense(1, name="named")]
        layers[0](keras.ops.abs(keras.Input((1,))))
    keras.layers.Dense(1)
    assert [x for x in made if not isinstance(x, keras.layers.InputLayer)] == layers


@pytest.mark.parametrize("framework", [keras, tf_keras], ids=lambda module: module.__name__)
def test_layers_that_have_yet_to_build(framework):
    class Plain(framework.layers.Layer):
        pass

    outer = Plain(name="outer")
    outer.inner = framework.layers.Dense(1)
    assert variable_makers.name_of(outer) == "outer"
    assert keras_owners.layers_in(outer) == [outer, outer.inner]
    assert list(map(keras_owners.has_yet_to_build, (outer, outer.inner))) == [False, True]
    outer.inner(tf.ones([1, 1]))
    assert not keras_owners.has_yet_to_build(outer.inner)


@pytest.mark.parametrize("make", [tf.Module, snt.Module, keras.optimizers.SGD, keras.metrics.Sum])
def test_an_owners_name(make):
    assert variable_makers.name_of(make(name="mine")) == "mine"


def test_the_keras_variable_that_is_being_made():
    def paths(read, make):
        return [variable.path for variable in seen_by_a_creator(on_the_stack(read), make)]

    def at_once():
        keras.layers.Dense(1, use_bias=False, name="a").build((1, 1))

    def after_a_symbolic_call():
        model = KerasChain([keras.layers.Dense(1, use_bias=False, name="a")], "net")
        assert variable_makers.sublayers(model) == list(model.parts)
        model(tf.ones([1, 1]))

    assert paths(variable_makers.keras_variable, at_once) == ["a/kernel"]
    assert paths(variable_makers.deferred_variable, at_once) == []
    assert paths(variable_makers.deferred_variable, after_a_symbolic_call) == ["net/a/kernel"]


def test_variables_that_keras_has_put_off():
    with keras.StatelessScope():
        variable = keras.Variable("ones", ())
        assert list(map(id, variable_makers.deferred_variables())) == [id(variable)]
        variable_makers.fail_deferred_variables(KeyError("refused"))
    with pytest.raises(KeyError, match="refused"):
        variable.numpy()


@pytest.mark.parametrize("make_slot", test_owners.SLOTS)
def test_the_variable_that_a_slot_is_for(make_slot):
    variable = tf.Variable(1.0)
    look = on_the_stack(variable_makers.slotted_variable_id)
    assert variable._unique_id in seen_by_a_creator(look, lambda: make_slot([variable]))


def test_the_names_of_a_mirrored_variables_copies():
    strategy, made = mirrored(), []

    def step():
        if not made:
            made.append(tf.Variable(lambda: tf.random.uniform([])))

    initial_values.concrete_function(tf.function(lambda: strategy.run(step), autograph=False))
    first, second = per_replica(strategy, made[0])
    assert first == second
