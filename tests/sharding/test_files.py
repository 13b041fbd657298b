"""Files have one device's layout, whichever side writes them."""

import keras
import pytest
import tensorflow as tf

import shared_vars
from tests.sharding.twins import IDS, ONE_DEVICE, assert_close, make_model, sharded, state


def with_drawn_state(strategy):
    model = make_model(strategy, keras.optimizers.Adam)
    for at, variable in enumerate([*model.weights, *model.optimizer.variables[2:]]):
        variable.assign(tf.random.stateless_uniform(variable.shape, [at, 0]))
    return model


def through_keras_file(model, strategy, folder):
    model.save(folder / "model.keras")
    with strategy.scope():
        return keras.saving.load_model(folder / "model.keras")


def through_weights_file(model, strategy, folder):
    model.save_weights(folder / "model.weights.h5")
    other = make_model(strategy, keras.optimizers.Adam)
    other.load_weights(folder / "model.weights.h5")
    return other


def through_checkpoint(model, strategy, folder):
    path = tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    other = make_model(strategy, keras.optimizers.Adam)
    tf.train.Checkpoint(model=other).read(path).assert_consumed()
    return other


@pytest.mark.parametrize("through", [through_keras_file, through_weights_file, through_checkpoint])
def test_from_three_shards_to_one_device_to_two_shards(through, tmp_path):
    alone = through(with_drawn_state(sharded()), ONE_DEVICE, tmp_path)
    again = through(alone, sharded(2), tmp_path)
    assert len(shared_vars.packing_report(again).sharded) == 2
    for model in (alone, again):
        assert_close(state(model), state(with_drawn_state(ONE_DEVICE)), 0)


def test_a_checkpoint_that_is_read_before_the_variable_exists(tmp_path):
    path = tf.train.Checkpoint(weight=tf.Variable(tf.range(60.0))).write(str(tmp_path / "saved"))
    checkpoint = tf.train.Checkpoint()
    status = checkpoint.read(path)
    with sharded().scope():
        checkpoint.weight = tf.Variable(tf.zeros([60]))
    status.assert_consumed()
    assert checkpoint.weight.shards[2].numpy().tolist() == list(range(40, 60))


@pytest.mark.parametrize("save", ["export", "saved_model"])
def test_an_export_has_plain_weights(save, tmp_path):
    def exported(strategy, folder):
        model = make_model(strategy)
        model(IDS)
        if save == "export":
            model.export(folder, verbose=False)
        else:
            module = tf.Module()
            module.weights = [x.value for x in model.weights]
            module.serve = tf.function(model.call, [tf.TensorSpec([None, 2], tf.int32)])
            tf.saved_model.save(module, folder)
        stored = tf.train.list_variables(f"{folder}/variables/variables")
        loaded = tf.saved_model.load(folder)
        return stored, loaded.serve(IDS)

    ours, alone = exported(sharded(), f"{tmp_path}/ours"), exported(ONE_DEVICE, f"{tmp_path}/alone")
    assert ours[0] == alone[0]
    assert_close([ours[1]], [alone[1]])
