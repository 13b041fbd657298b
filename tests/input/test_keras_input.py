"""`fit`, `evaluate` and `predict` see each kind of data as they do on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.function.polymorphism import function_type

from tests.support import DEVICE_TYPE, mirrored

X = np.arange(22, dtype="float32").reshape(11, 2)
SUMS = X.sum(axis=1, keepdims=True)


def summing(library=keras, **options):
    with mirrored().scope():
        dense = library.layers.Dense(1, kernel_initializer="ones")
        model = library.Sequential([library.Input((2,)), dense])
        model.compile(library.optimizers.SGD(0.0), "mae", metrics=["mae"], **options)
    return model


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], 0 * SUMS[4 * index : 4 * index + 4]


SOURCES = {
    "arrays": lambda: {"x": X, "y": 0 * SUMS, "batch_size": 4},
    "tf.data": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, 0 * SUMS)).batch(4)},
    "generator": lambda: {"x": (Batches()[index] for index in range(3))},
    "PyDataset": lambda: {"x": Batches(workers=2)},
}


@pytest.fixture(scope="module", params=[1, 2], ids="{} a call".format)
def model(request):
    return summing(steps_per_execution=request.param)


@pytest.mark.parametrize(
    "source", [pytest.param("arrays", marks=pytest.mark.gpu_subset), *list(SOURCES)[1:]]
)
def test_every_row_counts_once(model, source):
    data = SOURCES[source]
    logs = model.fit(**data(), shuffle=False, verbose=0).history
    assert logs["mae"] == pytest.approx([SUMS.mean()])
    assert model.evaluate(**data(), verbose=0)[1] == pytest.approx(SUMS.mean())
    without_labels = {name: value for name, value in data().items() if name != "y"}
    np.testing.assert_array_equal(model.predict(**without_labels, verbose=0), SUMS)


def test_endless_data_goes_on_from_epoch_to_epoch(model):
    data = tf.data.Dataset.counter().map(lambda i: ([0.0, 0.0], [float(i)])).batch(2)
    logs = model.fit(data, epochs=2, steps_per_epoch=2, shuffle=False, verbose=0).history
    assert logs["mae"] == [1.5, 5.5]


def test_none_for_the_weights():
    model = summing()
    data = tf.data.Dataset.from_tensor_slices((X, 0 * SUMS, None)).batch(5)
    assert model.evaluate(data, verbose=0)[1] == pytest.approx(SUMS.mean())


def test_an_error_in_the_data_reaches_the_user(model):
    def failing():
        yield from (Batches()[0] for _ in range(3))
        raise OSError("the disk is full")

    with pytest.raises(tf.errors.OpError, match="the disk is full"):
        model.fit(failing(), shuffle=False, verbose=0)


def test_named_inputs_are_not_mixed_up():
    with mirrored().scope():
        inputs = {name: keras.Input((2,), name=name) for name in "ba"}
        model = keras.Model(inputs, inputs["a"] - 2 * inputs["b"])
        model.compile()
    np.testing.assert_array_equal(model.predict({"b": X, "a": X * X}, 2, verbose=0), X * X - 2 * X)


def test_a_step_is_dispatched_once_for_each_shape(monkeypatch):
    model = summing()

    def dispatches(rows):
        seen.clear()
        model.evaluate(np.ones((rows, 2), "f"), np.ones((rows, 1), "f"), 4, verbose=0)
        return len(seen)

    seen, stock = [], function_type.FunctionType.bind_with_defaults
    monkeypatch.setattr(
        function_type.FunctionType,
        "bind_with_defaults",
        lambda *args, **kwargs: seen.append(None) or stock(*args, **kwargs),
    )
    assert dispatches(8) > 0  # It traces.
    assert dispatches(8) == dispatches(40)


def test_tf_keras():
    model = summing(tf_keras)
    assert model.fit(X, 0 * SUMS, 4, verbose=0).history["mae"] == pytest.approx([SUMS.mean()])
    np.testing.assert_array_equal(model.predict(X, 4, verbose=0), SUMS)


@pytest.mark.parametrize(
    ("options", "steps_per_execution"), [({}, 1), ({}, 2), ({"step_written_for": "replicas"}, 2)]
)
def test_sliced_arrays_give_what_a_dataset_of_them_gives(options, steps_per_execution, monkeypatch):
    with mirrored(**options).scope():
        inputs = [keras.Input((2,)), keras.Input((1,), dtype="int64")]
        model = keras.Model(
            inputs, keras.ops.sum(inputs[0], 1, True) * keras.ops.cast(inputs[1], "float32")
        )
        model.compile(loss="mae", weighted_metrics=["mae"], steps_per_execution=steps_per_execution)
    x, y, weights = [X.astype("float64")[::-1], np.arange(11)[:, None]], SUMS, X[:, 0]

    def outcome(to_evaluate, to_predict):
        seen = []
        recorder = keras.callbacks.Callback()
        recorder.on_test_batch_end = lambda at, logs: seen.append((at, logs["mae"]))
        recorder.on_predict_batch_end = lambda at, logs: seen.append((at, np.size(logs["outputs"])))
        logs = model.evaluate(**to_evaluate, callbacks=[recorder], verbose=0)
        rows = model.predict(**to_predict, callbacks=[recorder], verbose=0)
        return logs, rows.dtype, rows.tolist(), seen, recorder.params

    rows = tf.data.Dataset.from_tensor_slices(((X[::-1], x[1]), y, weights)).batch(5)
    expected = outcome({"x": rows}, {"x": rows})
    if DEVICE_TYPE == "CPU":  # Accelerators keep tf.data.
        monkeypatch.setattr(model.distribute_strategy, "experimental_distribute_dataset", None)
    given = {"x": x, "batch_size": 5}
    assert outcome({**given, "y": y, "sample_weight": weights}, given) == expected


def test_arrays_that_keras_refuses_are_still_refused(model):
    with pytest.raises(ValueError, match="cardinality is ambiguous"):
        model.evaluate(X, SUMS[1:], verbose=0)
    with pytest.raises(TypeError, match="multiple values"):
        model.predict(X, x=X)
