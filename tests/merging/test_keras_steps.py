"""`explain` on the functions with which Keras trains, evaluates and predicts."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from tests.support import mirrored, total


def compiled(strategy, framework=keras, **options):
    with strategy.scope():
        model = framework.Sequential([framework.Input((2,)), framework.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False, **options)
    model.make_train_function(), model.make_test_function(), model.make_predict_function()
    return model


def batches():
    return tf.data.Dataset.range(4, output_type=tf.float32).map(
        lambda i: (tf.fill([4, 2], i), tf.ones([4, 1]))
    )


@pytest.mark.parametrize(
    ("framework", "steps"),
    [pytest.param(keras, 1, marks=pytest.mark.quick), (keras, 2), (tf_keras, 1)],
)
def test_nothing_is_trained_and_no_batch_is_taken(framework, steps):
    strategy = mirrored()
    model = compiled(strategy, framework, steps_per_execution=steps)
    weights, iterator = (
        model.get_weights(),
        iter(strategy.experimental_distribute_dataset(batches())),
    )
    for fn in (model.train_function, model.test_function, model.predict_function):
        report = shared_vars.explain(fn, iterator)
        assert total(report, "handles_merged") >= 4
        assert not report.notes
    np.testing.assert_equal(model.get_weights(), weights)
    assert not np.any(strategy.experimental_local_results(next(iterator)[0])[0])
    model.train_function(iterator)
    assert int(model.optimizer.iterations.numpy()) == steps


def test_without_a_strategy_and_with_any_kind_of_data():
    model = compiled(tf.distribute.get_strategy())
    unweighted = batches().map(lambda x, y: (x, y, None))
    for data in (iter(batches()), unweighted, list(batches()), (batch for batch in batches())):
        report = shared_vars.explain(model.test_function, iterator=data)
        assert report.changed
        assert "runs unmerged" in report.notes[0]
    assert shared_vars.explain(model.predict_function, [tf.ones([1, 2])]).changed


def test_what_cannot_be_explained_says_why():
    model = compiled(tf.distribute.get_strategy(), run_eagerly=True)
    assert "run_eagerly" in str(shared_vars.explain(model.train_function, iter(batches())))
    with pytest.raises(TypeError, match="in fit, evaluate and predict"):
        shared_vars.explain(keras.Sequential().train_function, iter(batches()))
    with pytest.raises(TypeError, match="loop over data"):
        shared_vars.explain(lambda: next(iter([])))
    with pytest.raises(ValueError, match="empty"):
        shared_vars.explain(compiled(tf.distribute.get_strategy()).train_function, [])
