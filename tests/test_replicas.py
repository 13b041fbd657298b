"""check_replicas and its Keras callback, in one process."""

import math

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

import shared_vars
from shared_vars import check_replicas, packed
from shared_vars.callbacks import CheckReplicas
from tests.support import DEVICE_TYPE, devices, every_framework, mirrored, multiplier, run_python

X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")


def with_copies(*values, dtype=None, **options):
    with mirrored(len(values)).scope():
        variable = tf.Variable(tf.constant(values[0], dtype), name="v", **options)
    for copy, value in zip(variable.values, values):
        copy.assign(tf.constant(value, dtype))
    return variable


def names(report):
    return [finding.name for finding in report.findings]


@pytest.mark.quick
@pytest.mark.gpu_subset
def test_a_finding_gives_the_name_the_devices_and_the_sizes():
    report = check_replicas(with_copies([1.0, 2.0], [1.0, 2.0], [0.5, 2.25], [math.nan, math.inf]))
    (finding,) = report.findings
    assert not report
    assert (finding.name, finding.reference) == ("v", f"{DEVICE_TYPE}:0")
    assert finding.differences == {f"{DEVICE_TYPE}:2": 0.5, f"{DEVICE_TYPE}:3": math.inf}
    assert finding.not_finite == {f"{DEVICE_TYPE}:3": 2}
    assert str(report).splitlines() == [
        "1 of 1 variables are at fault.",
        "variable  device  problem",
        f"v         {DEVICE_TYPE}:2   differs from {DEVICE_TYPE}:0 by 0.5",
        f"v         {DEVICE_TYPE}:3   differs from {DEVICE_TYPE}:0 by inf",
        f"v         {DEVICE_TYPE}:3   not finite in 2 of its values",
    ]


@pytest.mark.parametrize(
    ("dtype", "first", "second", "gap"),
    [
        (tf.float32, 1.0, 1.0 + 2**-23, 2**-23),
        (tf.float16, 60000.0, -60000.0, 120000),
        (tf.bfloat16, 1.0, 1.5, 0.5),
        (tf.complex64, 0j, 3 + 4j, 5),
        (tf.int64, 2**62, 2**62 + 1, 1),
        (tf.uint8, 1, 3, 2),
        (tf.bool, False, True, 1),
        (tf.string, "a", "b", math.inf),
    ],
)
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value]], ids=["0d", "1d"])
def test_differences_are_exact_for_every_dtype(dtype, first, second, gap, wrap):
    assert check_replicas(with_copies(wrap(first), wrap(first), dtype=dtype))
    (finding,) = check_replicas(with_copies(wrap(first), wrap(second), dtype=dtype)).findings
    on_host = DEVICE_TYPE == "GPU" and dtype == tf.string  # No GPU can hold such a variable.
    device = "CPU:0" if on_host else f"{DEVICE_TYPE}:1"
    assert (finding.differences, finding.not_finite) == ({device: gap}, {})


def test_copies_that_agree_on_nan_are_still_at_fault():
    (finding,) = check_replicas(with_copies([math.nan, 1.0], [math.nan, 1.0])).findings
    assert (finding.differences, finding.not_finite) == (
        {},
        {f"{DEVICE_TYPE}:0": 1, f"{DEVICE_TYPE}:1": 1},
    )


def test_copies_of_unlike_shapes_differ():
    (finding,) = check_replicas(with_copies([1.0], [1.0, 1.0], shape=[None])).findings
    assert finding.differences == {f"{DEVICE_TYPE}:1": math.inf}


def test_an_empty_variable_passes():
    assert check_replicas(with_copies([], []))


def test_tolerance_forgives_differences_but_not_nans():
    assert check_replicas(with_copies(1.0, 1.25), tolerance=0.25)
    assert not check_replicas(with_copies(1.0, 1.25), tolerance=0.2)
    assert not check_replicas(with_copies(1.0, math.nan), tolerance=math.inf)


def test_local_and_ignored_variables_are_passed_over():
    local = with_copies(1.0, 2.0, synchronization=tf.VariableSynchronization.ON_READ)
    drifted = with_copies(1.0, 2.0)
    report = check_replicas([local, drifted, with_copies(1.0, 1.0)], ignore=drifted)
    assert (report.findings, report.checked, report.skipped) == ((), 1, ("v", "v"))


def test_a_single_copy_is_checked_for_nans():
    with tf.distribute.experimental.CentralStorageStrategy(devices()).scope():
        central = tf.Variable(math.inf, name="central")
    plain = [tf.Variable(math.nan, name="plain"), tf.Variable(1.0), central]
    assert names(check_replicas(plain)) == ["plain", "central"]


def test_it_takes_nests_and_generators_and_counts_a_variable_once():
    variable = with_copies(1.0, 2.0)
    for source in ({"a": [variable, (variable,)]}, iter([variable])):
        report = check_replicas(source)
        assert (names(report), report.checked) == (["v"], 1)


@every_framework
def test_it_names_the_weight_of_a_layer(framework):
    with tf.distribute.MirroredStrategy(devices()).scope():
        layer = multiplier(framework, 2.0, name="head")
        layer(tf.ones((1, 1)))
        assert check_replicas(layer).checked == 2
    weight = layer.w if framework is snt else layer.kernel
    (weight.value if framework is keras else weight).values[1].assign([[5.0]])
    (finding,) = check_replicas(layer).findings
    assert finding.name in ("head/w", "head/kernel")
    assert finding.differences == {f"{DEVICE_TYPE}:1": 3.0}


def test_it_sees_through_mixed_precision():
    with mirrored().scope():
        layer = tf_keras.layers.Dense(1, dtype=tf_keras.mixed_precision.Policy("mixed_float16"))
        layer.build((1, 1))
    layer.bias.values[1].assign([2**-40])
    (finding,) = check_replicas(layer).findings
    assert finding.differences == {f"{DEVICE_TYPE}:1": 2**-40}


def compiled(middle, optimizer=keras.optimizers.SGD, like_one_device=True, **options):
    with mirrored(like_one_device=like_one_device).scope():
        model = keras.Sequential([keras.Input((3,)), middle(), keras.layers.Dense(1)], name="net")
        model.compile(optimizer(), "mse", metrics=["mae"], **options)
    return model


def drifting(**options):
    """Without the corrections, each replica keeps batch statistics of its own."""
    return compiled(keras.layers.BatchNormalization, like_one_device=False, **options)


def fit(model, *callbacks):
    return model.fit(X, X[:, :1], batch_size=4, epochs=2, callbacks=callbacks, verbose=0).epoch


def test_a_trained_model_passes_and_brings_its_optimizer():
    model = compiled(lambda: keras.layers.Dropout(0.5), keras.optimizers.Adam)
    fit(model)
    assert check_replicas([model, model.metrics])
    steps = model.optimizer.variables[0]
    steps.value.values[1].assign_add(1)
    assert names(check_replicas(model)) == [steps.path]


def test_it_names_the_slot_of_a_packed_optimizer():
    model = compiled(lambda: keras.layers.Dense(2), lambda: packed(keras.optimizers.Adam()))
    fit(model)
    assert check_replicas(model)
    slot = model.optimizer.variables[-1]
    slot.assign([math.nan])  # It has one copy, on its owner.
    (finding,) = check_replicas(model).findings
    assert (finding.name, finding.differences) == (slot.path, {})
    assert list(finding.not_finite.values()) == [1]


@pytest.mark.parametrize("source", [None, 3, "weights", np.ones(2), tf.ones(2), [tf.ones(2)]])
def test_other_things_are_refused(source):
    with pytest.raises(TypeError, match="Expected a model, a variable or a list"):
        check_replicas(source)


def test_nothing_to_check_is_an_error_not_a_pass():
    with pytest.raises(ValueError, match="Has the model been built"):
        check_replicas(keras.layers.Dense(1))


def test_it_refuses_to_run_inside_a_step():
    variable = with_copies(1.0, 1.0)
    for run in (lambda fn: tf.function(fn, autograph=False)(), variable.distribute_strategy.run):
        with pytest.raises(RuntimeError, match="between steps"):
            run(lambda: check_replicas(variable))


def test_the_callback_lets_a_sound_model_train():
    callback = CheckReplicas(2)
    assert fit(compiled(lambda: keras.layers.Dense(2)), callback) == [0, 1]
    assert (callback.report.findings, callback.report.checked) == ((), 6)


@pytest.mark.parametrize(
    ("every", "per_execution", "moment"),
    # Older releases of Keras number an execution by its first batch, newer ones by its last.
    [(None, 1, "epoch 1"), (3, 1, "batch 3 of epoch 1"), (3, 2, "batch [34] of epoch 1")],
)
def test_the_callback_raises_at_the_first_check(every, per_execution, moment):
    model = drifting(steps_per_execution=per_execution)
    with pytest.raises(
        RuntimeError, match=f"(?s)After {moment}, 2 of .*moving_mean +{DEVICE_TYPE}:1"
    ):
        fit(model, CheckReplicas(every))


@pytest.mark.parametrize(("action", "steps", "count"), [("stop", 5, 1), ("warn", 16, 4)])
def test_the_callback_can_stop_or_warn(action, steps, count):
    model = drifting()
    with pytest.warns(RuntimeWarning, match="moving_mean") as caught:
        fit(model, CheckReplicas(5, action=action))
    assert sum("moving_mean" in str(warning.message) for warning in caught) == count
    assert model.optimizer.iterations.numpy() == steps


def test_the_callback_passes_on_what_to_forgive():
    model = drifting()
    ignoring = CheckReplicas(ignore=iter(model.layers[0].non_trainable_weights))
    assert fit(model, ignoring, CheckReplicas(tolerance=100)) == [0, 1]
    assert len(ignoring.report.skipped) >= 2


def test_the_callback_follows_tensorflow_to_tf_keras(monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    program = """
import shared_vars, tf_keras
with shared_vars.MirroredStrategy(shared_vars.split_cpu(2)).scope():
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,), name="head")])
    model.compile("sgd", "mse")
model.layers[0].bias.values[1].assign([1.0])
check = shared_vars.callbacks.CheckReplicas(1, action="stop")
history = model.fit([[1.0]] * 4, [1.0] * 4, 2, epochs=3, callbacks=[check], verbose=0)
print(history.epoch, [finding.name for finding in check.report.findings])
"""
    assert run_python("-c", program).strip() == "[0] ['head/bias']"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"every_n_batches": 0}, ValueError),
        ({"every_n_batches": "epoch"}, TypeError),
        ({"action": "log"}, ValueError),
        ({"tolerance": -1}, ValueError),
        ({"tolerance": math.nan}, ValueError),
        ({"tolerance": None}, TypeError),
    ],
)
def test_the_callback_refuses_bad_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        shared_vars.callbacks.CheckReplicas(**options)
