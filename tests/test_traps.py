"""Each trap in docs/traps.md springs, and each remedy works.

A failure here may mean that TensorFlow or Keras has mended a trap. Then take it off the page.
"""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from shared_vars import check_replicas
from tests.support import ROOT, cpus, per_replica

X = np.random.default_rng(0).normal(size=(18, 3)).astype("float32")
ROWS = tf.data.Dataset.from_tensor_slices((X, X[:, :1]))
FULL_BATCH = ROWS.batch(16, drop_remainder=True)


@pytest.fixture(params=[tf.distribute, shared_vars], ids=["tensorflow", "ours"])
def strategy(request):
    if request.param is shared_vars:
        return shared_vars.MirroredStrategy(cpus(4))
    # TensorFlow's strategies in one process would share collective keys.
    return tf.distribute.MirroredStrategy(cpus(4), tf.distribute.ReductionToOneDevice())


def train(strategy, batches, make_layer, library=keras):
    with strategy.scope():
        last = library.layers.Dense(1, kernel_initializer="ones")
        model = library.Sequential([library.Input((3,)), make_layer(), last])
        model.compile("sgd", "mse")
    model.fit(batches, shuffle=False, verbose=0)
    return model


def synchronized():
    return keras.layers.BatchNormalization(synchronized=True)


def is_finite(model):
    return all(np.isfinite(weight).all() for weight in model.get_weights())


def assign_replica_number(strategy, **options):
    with strategy.scope():
        variable = tf.Variable(0.0, trainable=False, **options)

    def replica():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        variable.assign(tf.cast(number, tf.float32))

    strategy.run(replica)
    return variable


def test_an_assign_in_a_replica_changes_one_copy(strategy):
    variable = assign_replica_number(strategy)
    assert variable.numpy() == 0
    assert check_replicas(variable).findings[0].differences == {"CPU:1": 1, "CPU:2": 2, "CPU:3": 3}


def test_an_aggregation_keeps_the_copies_equal(strategy):
    variable = assign_replica_number(strategy, aggregation=tf.VariableAggregation.MEAN)
    assert per_replica(strategy, variable) == [1.5] * 4


def test_a_local_variable_is_combined_when_read(strategy):
    variable = assign_replica_number(
        strategy,
        aggregation=tf.VariableAggregation.SUM,
        synchronization=tf.VariableSynchronization.ON_READ,
    )
    assert variable.numpy() == 6
    assert check_replicas(variable)


def test_batch_normalization_saves_the_statistics_of_replica_0(strategy, tmp_path):
    model = train(strategy, FULL_BATCH, keras.layers.BatchNormalization)
    drifted = [finding.name.rpartition("/")[2] for finding in check_replicas(model).findings]
    assert drifted == ["moving_mean", "moving_variance"]
    model.save(tmp_path / "model.keras")
    saved = keras.saving.load_model(tmp_path / "model.keras").layers[0].moving_mean
    np.testing.assert_allclose(saved.numpy(), 0.01 * X[:4].mean(axis=0), rtol=1e-4)


@pytest.mark.parametrize(
    ("make_layer", "library"),
    [(synchronized, keras), (tf_keras.layers.BatchNormalization, tf_keras)],
    ids=["synchronized", "tf_keras"],
)
def test_the_moving_mean_can_cover_the_whole_batch(strategy, make_layer, library):
    model = train(strategy, FULL_BATCH, make_layer, library)
    assert check_replicas(model)
    mean = model.layers[0].moving_mean.numpy()
    np.testing.assert_allclose(mean, 0.01 * X[:16].mean(axis=0), rtol=1e-4)


def test_an_empty_replica_turns_batch_normalization_to_nan(strategy):
    model = train(strategy, ROWS.batch(16), keras.layers.BatchNormalization)
    gamma = check_replicas(model).findings[0]
    assert gamma.name.endswith("gamma")
    assert gamma.not_finite == dict.fromkeys(cpus(4), 3)
    assert np.isfinite(model.history.history["loss"]).all()


def test_dropping_the_short_batch_or_synchronizing_keeps_the_weights_finite(strategy):
    assert is_finite(train(strategy, FULL_BATCH, keras.layers.BatchNormalization))
    model = train(strategy, ROWS.batch(16), synchronized)
    assert is_finite(model)
    assert check_replicas(model)


@pytest.mark.parametrize(
    ("rows", "weights"),
    [(2, [1 / 4] * 2), (7, [1 / 8] * 6 + [1 / 4]), (8, [1 / 8] * 8)],
    ids=["empty", "uneven", "even"],
)
def test_only_even_shares_weigh_each_row_as_one_device_would(strategy, rows, weights):
    no_gradient = ROWS.take(8).map(lambda x, y: (0 * x, 0 * y))
    batches = no_gradient.concatenate(ROWS.take(rows)).batch(8)
    model = train(strategy, batches, keras.layers.Identity)
    gradients = 2 * (X[:rows].sum(axis=1) - X[:rows, 0])
    np.testing.assert_allclose(model.layers[-1].bias.numpy(), -0.01 * gradients @ weights, 1e-4)


def test_fit_fails_on_an_uneven_first_batch(strategy):
    with pytest.raises(tf.errors.InvalidArgumentError, match="same size and shape"):
        train(strategy, ROWS.batch(7), keras.layers.Identity)


def documented_dropout():
    page = (ROOT / "docs" / "traps.md").read_text()
    namespace = {"keras": keras, "tf": tf}
    exec(re.search(r"(?s)class ReplicaDropout.*?\n\n\n", page).group(), namespace)
    return namespace["ReplicaDropout"]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("layer_class", "masks_per_step"),
    [(keras.layers.Dropout, 1), (documented_dropout(), 4), (tf_keras.layers.Dropout, 4)],
    ids=["keras", "remedy", "tf_keras"],
)
def test_dropout_masks(strategy, layer_class, masks_per_step, traced):
    with strategy.scope():
        layer = layer_class(0.5)

    def step():
        return strategy.run(lambda: layer(tf.ones(64), training=True))

    step = tf.function(step) if traced else step
    masks = {tuple(mask) for _ in range(3) for mask in per_replica(strategy, step())}
    assert len(masks) == 3 * masks_per_step


def test_the_dropout_remedy_trains_and_keeps_its_seeds_in_step(strategy):
    model = train(strategy, FULL_BATCH, lambda: documented_dropout()(0.5))
    assert check_replicas(model)
    np.testing.assert_array_equal(model.layers[0](X), X)
