"""What towers need beside their variables: late builds, `adapt`, partitions and regularizers."""

import copy
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from shared_vars import VariableMismatchError, VariableStore, make_fn
from shared_vars._tf import classes, keras_owners

v1 = tf.compat.v1
X = np.float32([[1.0, 2.0], [3.0, 6.0]])
either_keras = pytest.mark.parametrize("framework", [keras, tf_keras], ids=lambda x: x.__name__)
either_store = pytest.mark.parametrize("new_store", [VariableStore, dict])


def in_scopes(store, make, count=2):
    """A VariableStore's own scopes, or those of `make_fn` for a dict."""
    made = []
    for device in range(count):
        if isinstance(store, VariableStore):
            scope = store.scope(device)
        else:
            scope = tf.variable_creator_scope(make_fn(store, device))
        with scope:
            made.append(make(device))
    return made


def sequential(framework):
    return framework.Sequential([framework.layers.Dense(2, name="late")])


def subclassed(framework):
    """Keras 3 makes this model's variables only after a symbolic call."""

    class Net(framework.Model):
        def __init__(self):
            super().__init__()
            self.head = framework.layers.Dense(2, name="late")

        def call(self, x):
            return self.head(x)

    return Net()


def made_in_build(framework):
    class Block(framework.layers.Layer):
        def build(self, input_shape):
            self.inner = framework.layers.Dense(2, name="late")

        def call(self, x):
            return self.inner(x)

    return framework.Sequential([Block()])


@pytest.mark.quick
@either_keras
@either_store
@pytest.mark.parametrize("make", [sequential, subclassed, made_in_build])
def test_a_model_builds_in_its_scope_or_not_at_all(framework, new_store, make):
    first, second = in_scopes(new_store(), lambda _: make(framework))
    first(X)
    for _ in range(2):
        with pytest.raises(VariableMismatchError, match="builds after that scope has ended"):
            second(X)

    store = new_store()
    towers = in_scopes(store, lambda _: make(framework))
    in_scopes(store, lambda device: towers[device](X))
    towers[0].set_weights([np.eye(2), np.ones(2)])
    np.testing.assert_array_equal(towers[1](X), X + 1)
    built = keras_owners.layers_in(towers[1])
    assert not [x for layer in built for x in vars(layer).values() if classes.is_wrapped(x)]


@either_keras
@either_store
def test_an_explicit_build_and_a_first_fit_are_refused_too(framework, new_store):
    _, second, third = in_scopes(new_store(), lambda _: sequential(framework), 3)
    with pytest.raises(VariableMismatchError, match="builds after that scope has ended"):
        second.build((None, 2))
    third.compile("sgd", "mse")
    with pytest.raises(VariableMismatchError, match="builds after that scope has ended"):
        third.fit(X, X, verbose=0)


def test_a_creator_that_is_kept_checks_only_the_layers_of_its_own_scopes():
    store = {}
    first, second = make_fn(store, 0), make_fn(store, 1)
    with tf.variable_creator_scope(second):
        late = keras.layers.Dense(2, name="head")
    with tf.variable_creator_scope(first):
        early = keras.layers.Dense(2, name="head")
    assert keras.layers.Dense(3)(X).shape == (2, 3)
    with pytest.raises(VariableMismatchError, match="'head'"):
        late(X)
    for create, layer in (first, early), (second, late):
        with tf.variable_creator_scope(create):
            layer(X)
    assert late.kernel.value is early.kernel.value


def test_a_bare_layer_is_refused_in_a_trace_and_can_then_be_built_in_its_scope():
    store = VariableStore()
    layers = in_scopes(store, lambda _: keras.layers.Dense(2, name="head"))
    with pytest.raises(VariableMismatchError, match="'head'"):
        tf.function(lambda: layers[1](X))()
    in_scopes(store, lambda device: layers[device](X))
    assert layers[1].kernel.value is layers[0].kernel.value


@either_keras
@either_store
def test_layers_that_need_no_sharing_may_build_late(framework, new_store):
    common = framework.layers.Dense(2)

    def make(_):
        own = framework.layers.Reshape((2, 1))
        return framework.Sequential([common]), framework.Sequential([own])

    (first, _), (second, reshape) = in_scopes(new_store(), make)
    np.testing.assert_array_equal(second(X), first(X))
    assert reshape(X).shape == (2, 2, 1)
    assert framework.layers.Dense(3)(X).shape == (2, 3)


def test_a_scope_leaves_rematerialization_alone_and_keeps_no_layer():
    def make(_):
        with keras.RematScope("full"):
            inner = keras.layers.Dense(1)
        return inner, keras.layers.Dense(1)

    store = VariableStore()
    with keras.RematScope("activations"):
        _, layers = in_scopes(store, make)
    assert [layer._remat_mode.mode for layer in layers] == ["full", "activations"]
    assert keras.layers.Dense(1)._remat_mode is None
    layers = list(map(weakref.ref, layers))
    gc.collect()
    assert [layer() for layer in layers] == [None, None]


@pytest.mark.quick
@either_keras
def test_adapting_or_loading_one_tower_reaches_all(framework, tmp_path):
    store, towers = {}, []
    for device in range(3):
        with tf.variable_creator_scope(make_fn(store, device)):
            layers = [framework.Input((2,)), framework.layers.Normalization()]
            towers.append(framework.Sequential(layers))
    file = str(tmp_path / "unadapted.weights.h5")
    towers[0].save_weights(file)
    apart = copy.deepcopy(towers[2])

    towers[1].layers[0].adapt(X)
    for tower in towers:
        np.testing.assert_allclose(tower(X), [[-1, -1], [1, 1]])
    np.testing.assert_allclose(apart(X), X)
    towers[0].load_weights(file)
    for tower in towers:
        np.testing.assert_allclose(tower(X), X)


def test_adapted_boundaries_reach_all_towers_of_tf_keras():
    def make(_):
        layer = tf_keras.layers.Discretization(num_bins=2)
        layer.build((None, 2))
        return layer

    first, second = in_scopes(VariableStore(), make)
    first.adapt(X)
    assert second(np.float32([[0.0, 9.0]])).numpy().tolist() == [[0, 1]]


@either_keras
@either_store
@pytest.mark.parametrize("adapted", [0, 1])
@pytest.mark.parametrize("kind", ["StringLookup", "TextVectorization"])
def test_a_tower_that_adapt_did_not_reach_says_so(framework, new_store, adapted, kind):
    layer, words = getattr(framework.layers, kind), tf.constant([["b"], ["a"]])
    towers = in_scopes(new_store(), lambda _: framework.Sequential([layer()]))
    one, other = towers[adapted], towers[1 - adapted]
    one.layers[0].adapt(["a", "b", "b"])
    with pytest.raises(VariableMismatchError, match="Make the layer once, before the towers"):
        other(words)
    other.layers[0].set_vocabulary(one.layers[0].get_vocabulary())
    np.testing.assert_array_equal(other(words), one(words))


def tf1_towers(make, count=3):
    store, made = {}, []
    for device in range(count):
        with (
            v1.variable_scope(f"tower_{device}"),
            tf.variable_creator_scope(make_fn(store, device)),
        ):
            made.append(make(device))
    return made


@pytest.mark.quick
@pytest.mark.parametrize("use_resource", [True, False])
def test_partitions_keep_the_first_towers_name_and_are_regularized_once(use_resource, tmp_path):
    def make(_):
        options = {"use_resource": use_resource, "regularizer": tf.reduce_sum}
        v1.get_variable("b", initializer=100.0, **options)
        v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, tf.constant(1000.0))  # Its own.
        parts = v1.fixed_size_partitioner(2)
        return v1.get_variable("w", initializer=tf.range(4.0), partitioner=parts, **options)

    with tf.Graph().as_default(), v1.Session() as session:
        towers = tf1_towers(make)
        session.run(v1.global_variables_initializer())
        assert session.run(tf.convert_to_tensor(towers[2])).tolist() == [0, 1, 2, 3]
        assert session.run(v1.losses.get_regularization_loss()) == 3106
        path = v1.train.Saver().save(session, str(tmp_path / "model"))
    assert tf.train.list_variables(path) == [("tower_0/b", []), ("tower_0/w", [4])]


def test_parts_of_another_whole_are_refused():
    def make(device):
        parts = v1.fixed_size_partitioner(3 - device)
        return v1.get_variable("w", [6 - 2 * device], partitioner=parts)

    with tf.Graph().as_default(), pytest.raises(VariableMismatchError, match="same partitioner"):
        tf1_towers(make, 2)
