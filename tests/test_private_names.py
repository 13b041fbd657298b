"""Each frame and closure of Keras's trainer that we look for by name is found in this version.

Those lookups give None or False for a name that is gone, so each is shown to find something.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from shared_vars._tf import keras_steps, keras_trainer
from tests.support import mirrored

pytestmark = pytest.mark.quick
X = np.ones((4, 1), "float32")


def recorded(monkeypatch, name):
    """What a lookup returns, from now on."""
    lookup, found = getattr(keras_trainer, name), []

    def record(*args):
        found.append(lookup(*args))
        return found[-1]

    # The lookups pass over the package's own frames, so this one must look like those.
    monkeypatch.setattr(
        keras_trainer,
        name,
        type(record)(record.__code__, {"__name__": "shared_vars.test"}, closure=record.__closure__),
    )
    return found


def use(library, strategy, **options):
    with strategy.scope():
        model = library.Sequential([library.Input((1,)), library.layers.Dense(1)])
        model.compile("sgd", "mse", **options)
    model.fit(X, X, verbose=0)
    model.evaluate(X, X, verbose=0)
    model.predict(X, verbose=0)
    return model


def test_the_trainer_is_seen_to_read_datasets_and_to_make_steps(monkeypatch):
    callers = recorded(monkeypatch, "caller")
    model = use(keras, mirrored())
    assert all(caller.model is model for caller in callers)
    assert {caller.method for caller in callers} == {
        "_maybe_symbolic_build",
        "fit",
        "evaluate",
        "predict",
    }
    for made in (model.train_function, model.test_function, model.predict_function):
        assert keras_steps.steps_of(made).model is model


def test_the_steps_of_tf_keras_are_known(monkeypatch):
    steps, by_keras = recorded(monkeypatch, "step_of"), recorded(monkeypatch, "is_running_step")
    model = use(tf_keras, mirrored())
    assert set(steps) == {(model, f"{name}_step") for name in ("train", "test", "predict")}
    assert set(by_keras) == {True}


def test_keras_lets_us_compile_with_xla(recwarn):
    with mirrored().scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=True)
    assert keras_trainer.wants_xla(model)
    assert not [x for x in recwarn if "jit_compile" in str(x.message)]


def test_the_global_seed_generator_is_seen_being_made():
    seen = []

    def creator(next_creator, **arguments):
        seen.append(keras_trainer.is_making_global_seed())
        return next_creator(**arguments)

    keras.utils.clear_session(free_memory=False)
    with tf.variable_creator_scope(creator):
        keras.random.SeedGenerator(1)
        keras.random.normal([1])
    assert seen == [False, True]
