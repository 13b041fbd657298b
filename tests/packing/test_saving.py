"""Files written with a packed optimizer are the plain optimizer's, and the other way round."""

import functools
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from shared_vars import packed, packing_report
from tests.packing import training
from tests.packing.training import ONE_BUCKET, Run, X, Y, assert_close, assert_same, plain, state
from tests.support import mirrored

adam = functools.partial(keras.optimizers.Adam, 0.01, amsgrad=True, name="adam")
small_buckets = functools.partial(packed, bucket_bytes=64)


def trained(wrap, make_optimizer=adam, on=None, steps=3):
    with training.strategy(on).scope():
        model = training.make_model()
        model.compile(wrap(make_optimizer()), "mse", jit_compile=False)
    for _ in range(steps):
        step(model)
    return model


def step(model):
    model.fit(X, Y, batch_size=len(X), shuffle=False, verbose=0)
    return state(model)


def datasets(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: getattr(item, "shape", None)}))
    return found


def test_a_keras_file_resumes_with_the_plain_optimizer(tmp_path):
    model = trained(packed, on=2, steps=2)
    assert training.buckets(model.optimizer) == ONE_BUCKET
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert not [name for name in archive.namelist() if b"shared_vars" in archive.read(name)]
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.optimizer) is keras.optimizers.Adam
    assert_close(step(loaded), step(model))


def test_a_plain_keras_file_resumes_packed(tmp_path):
    original = trained(plain)
    original.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(packed(model.optimizer), "mse")
    assert_close(step(model), step(original))
    assert training.buckets(model.optimizer) == ONE_BUCKET


@pytest.mark.parametrize("scaled", [False, True])
def test_keras_files_have_the_plain_layout_and_load_either_way(tmp_path, scaled):
    def make():
        inner = keras.optimizers.Adam(0.01, use_ema=True, name="adam")
        return keras.optimizers.LossScaleOptimizer(inner, name="scaled") if scaled else inner

    models = {"packed": trained(packed, make), "plain": trained(plain, make, steps=1)}
    configs = {}
    for name, model in models.items():
        model.save_weights(tmp_path / f"{name}.weights.h5")
        model.save(tmp_path / f"{name}.keras")
        with zipfile.ZipFile(tmp_path / f"{name}.keras") as archive:
            configs[name] = json.loads(archive.read("config.json"))["compile_config"]
    assert configs["packed"] == configs["plain"]
    assert datasets(tmp_path / "packed.weights.h5") == datasets(tmp_path / "plain.weights.h5")

    saved = {name: state(model) for name, model in models.items()}
    following = {name: step(model) for name, model in models.items()}
    for reader, writer in [("packed", "plain"), ("plain", "packed")]:
        models[reader].load_weights(tmp_path / f"{writer}.weights.h5")
        assert_same(state(models[reader]), saved[writer])
        assert_close(step(models[reader]), following[writer])


def checkpoint(run):
    return tf.train.Checkpoint(model=run.model, optimizer=run.optimizer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of a packed run, its state then, and its state two steps later."""
    run = Run(adam, on=2).train(3)
    path = checkpoint(run).write(str(tmp_path_factory.mktemp("saved") / "checkpoint"))
    return path, run.state(), run.train(2).state()


@pytest.mark.parametrize(
    "wrap, when",
    [(packed, "stepped"), (plain, "built")]
    + [(small_buckets, when) for when in ("unbuilt", "built", "stepped")],
)
def test_a_checkpoint_resumes_whatever_the_buckets(saved, wrap, when):
    path, then, later = saved
    run = Run(adam, wrap, on=2, build=when != "unbuilt").train(int(when == "stepped"))
    status = checkpoint(run).read(path)
    with run.strategy.scope():
        run.optimizer.build(run.model.trainable_variables)
    status.assert_consumed()
    assert_same(run.state(), then)
    assert_close(run.train(2).state(), later, 0 if wrap is packed else 1e-6)


def test_a_restore_waits_for_the_step_that_builds_the_optimizer(saved):
    path, _, later = saved
    run = Run(adam, on=2, build=False)
    checkpoint(run).read(path)
    assert_same(run.train(2).state(), later)


def test_a_plain_checkpoint_has_the_same_keys_and_resumes_packed(saved, tmp_path):
    theirs = Run(adam, plain).train(2)
    path = checkpoint(theirs).write(str(tmp_path / "checkpoint"))
    assert tf.train.list_variables(path) == tf.train.list_variables(saved[0])
    ours = Run(adam).train(1)
    checkpoint(ours).read(path).assert_consumed()
    assert_close(ours.train(2).state(), theirs.train(2).state())


@pytest.mark.parametrize("when", ["unbuilt", "built", "stepped"])
@pytest.mark.parametrize(
    "writer, reader",
    [
        (keras.optimizers.SGD, adam),
        (keras.optimizers.Adamax, keras.optimizers.Adam),
    ],
    ids=["no slots", "slots of another rule"],
)
def test_a_checkpoint_without_the_slots_is_an_error(tmp_path, writer, reader, when):
    path = checkpoint(Run(writer).train(1)).write(str(tmp_path / "checkpoint"))
    run = Run(reader, on=1, build=when != "unbuilt").train(int(when == "stepped"))
    with pytest.raises(ValueError, match=r"restores optimizer 'adam.*' but has no value for"):
        checkpoint(run).read(path).expect_partial()
        run.optimizer.build(run.model.trainable_variables)


@pytest.mark.parametrize("build", [True, False])
def test_a_checkpoint_with_loss_scaling(tmp_path, build):
    def make():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(), dynamic_growth_steps=2)

    first, second = Run(make).train(3), Run(make, build=build)
    checkpoint(second).read(checkpoint(first).write(str(tmp_path / "checkpoint")))
    if not build:
        second.optimizer.build(second.model.trainable_variables)
    assert_same(second.train(2).state(), first.train(2).state())


def test_slots_of_another_shape_are_an_error(tmp_path):
    def stepped(shape):
        variables = [tf.Variable(tf.ones(shape)) for _ in range(2)]
        optimizer = packed(keras.optimizers.Adam())
        optimizer.apply([tf.ones(shape)] * 2, variables)
        return tf.train.Checkpoint(slot=optimizer.variables[-1])

    path = stepped([2, 3]).write(str(tmp_path / "checkpoint"))
    with pytest.raises(ValueError, match=r"has shape \(3, 2\) .* of shape \(2, 3\)"):
        stepped([3, 2]).read(path)


def test_checkpoints_that_owe_no_slots_are_no_error(saved, tmp_path):
    run = Run(adam)
    unbuilt = checkpoint(Run(adam, build=False)).write(str(tmp_path / "checkpoint"))
    checkpoint(run).read(unbuilt)
    tf.train.Checkpoint(model=run.train(1).model).read(saved[0]).expect_partial()
    assert_same(run.model.get_weights(), saved[1][:4])
    assert run.optimizer.iterations.numpy() == 1


def test_an_asynchronous_checkpoint(tmp_path):
    run = Run(adam).train(1)
    writer, expected = checkpoint(run), run.state()
    path = writer.write(str(tmp_path / "checkpoint"), tf.train.CheckpointOptions(enable_async=True))
    run.train(1)
    writer.sync()
    checkpoint(run).read(path)
    assert_same(run.state(), expected)


def test_a_saved_model_holds_the_slots(tmp_path):
    model = trained(packed, on=2, steps=1)
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    slots = [np.array(variable.numpy()) for variable in loaded.optimizer._variables]
    assert_same(slots, state(model)[4:])


@pytest.mark.parametrize("on", [None, 1])
def test_an_exported_step_goes_on_training(tmp_path, on):
    module, run = tf.Module(), Run(adam, on=on).train(1)
    module.model, module.optimizer, module.step = run.model, run.optimizer, run.step
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    for _ in range(2):  # The second export reuses the first one's trace.
        run.train(1)
        tf.saved_model.save(module, str(tmp_path), options=options)
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step()
    slots = [np.array(variable.numpy()) for variable in loaded.optimizer._variables]
    assert_close(slots, run.train(1).state()[4:])


@pytest.mark.gpu_subset
def test_owned_slots_load_on_other_replica_counts_and_without_us(tmp_path):
    """TensorFlow's strategy writes what the first release of this package wrote."""
    x, y = np.tile(X, (1, 400)), Y

    def compiled(on):
        with training.strategy(on).scope():
            seeded = keras.initializers.GlorotUniform(seed=1)
            layers = [keras.layers.Dense(n, kernel_initializer=seeded) for n in (8, 2)]
            model = keras.Sequential([keras.Input((1200,)), *layers])
            model.compile(keras.optimizers.AdamW(), "mse", jit_compile=False)
            model.optimizer.build(model.trainable_variables)
        return model

    places = [mirrored(2), mirrored(1), "stock", None]
    for writer in places[::2]:
        model = compiled(writer)
        model.fit(x, y, verbose=0)
        model.save(tmp_path / "model.keras")
        model.save_weights(tmp_path / "model.weights.h5")
        tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
        for reader in places:
            with training.strategy(reader).scope():
                whole = keras.saving.load_model(tmp_path / "model.keras")
            weights, restored = compiled(reader), compiled(reader)
            weights.load_weights(tmp_path / "model.weights.h5")
            tf.train.Checkpoint(model=restored).read(str(tmp_path / "checkpoint")).assert_consumed()
            for loaded in (whole, weights, restored):
                assert_same(state(loaded), state(model))
                assert bool(packing_report(loaded).owners) == (reader in places[:2])
