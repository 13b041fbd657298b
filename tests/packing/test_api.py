"""The arguments of `packed`, and the object it returns."""

import copy
import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from shared_vars import packed
from tests.packing import training
from tests.packing.training import ONE_BUCKET, Run, assert_close, assert_same, buckets, plain


@pytest.mark.parametrize(
    "value", ["adam", None, keras.optimizers.Adam, tf.compat.v1.train.AdamOptimizer()]
)
def test_anything_but_a_keras_3_optimizer_is_a_type_error(value):
    with pytest.raises(TypeError, match="supports instances of Keras 3 optimizers"):
        packed(value)


def test_a_tf_keras_optimizer_is_a_type_error():
    tf_keras = pytest.importorskip("tf_keras")
    with pytest.raises(TypeError, match=r"Keras 3 optimizers.* but got an instance of tf_keras"):
        packed(tf_keras.optimizers.Adam())


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("bucket_bytes", 0, ValueError),
        ("bucket_bytes", 1.5, TypeError),
        ("max_variable_bytes", -1, ValueError),
        ("max_variable_bytes", True, TypeError),
        ("elementwise", "no", TypeError),
    ],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=f"`{name}` must be"):
        packed(keras.optimizers.SGD(), **{name: value})


@pytest.mark.parametrize("on", [None, 2])
def test_an_optimizer_that_has_taken_steps_keeps_its_state(on):
    ours, theirs = (Run(keras.optimizers.Nadam, plain, on=on).train(3) for _ in range(2))
    ours.optimizer = packed(ours.optimizer)
    ours.step = ours.make_step()
    assert_close(ours.train(3).state(), theirs.train(3).state())
    assert buckets(ours.optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, 2])
def test_a_step_traced_before_packing_shares_the_slots_with_the_packed_one(on):
    ours, theirs = (Run(keras.optimizers.Adam, plain, on=on).train(1) for _ in range(2))
    packed(ours.optimizer)
    ours.train(1).make_step()()
    assert_close(ours.train(1).state(), theirs.train(3).state())
    assert buckets(ours.optimizer) == ONE_BUCKET


@pytest.mark.quick
@pytest.mark.parametrize("on", [None, 2])
def test_a_function_traced_before_the_first_step_sees_the_slots(on):
    def momentum(run):
        total = tf.function(lambda: sum(map(tf.reduce_sum, run.optimizer.variables[2:])))
        assert total() == 0
        run.train(1)
        return float(total())

    ours, theirs = map(momentum, training.twins(keras.optimizers.Adam, on=on))
    assert ours == pytest.approx(theirs, rel=1e-5) != 0


def test_the_argument_and_the_result_share_one_state():
    original = keras.optimizers.Adam()
    ours, theirs = Run(lambda: original).train(2), Run(keras.optimizers.Adam, plain).train(2)
    assert type(original) is keras.optimizers.Adam
    original.learning_rate = theirs.optimizer.learning_rate = 0.1
    ours.train(1).optimizer = original
    ours.make_step()()
    assert_close(ours.state(), theirs.train(2).state())


def test_packing_twice():
    run = Run(keras.optimizers.Adam, lambda o: packed(packed(o, bucket_bytes=1))).train(1)
    assert buckets(packed(run.optimizer)) == ONE_BUCKET
    with pytest.raises(ValueError, match="buckets cannot change"):
        packed(run.optimizer, bucket_bytes=64)


def test_it_passes_for_the_plain_optimizer():
    def make():
        return keras.optimizers.AdamW(0.1, name="adamw")

    ours, theirs = (run.train(1).optimizer for run in training.twins(make))
    assert isinstance(ours, keras.optimizers.AdamW)
    assert keras.optimizers.serialize(ours) == keras.optimizers.serialize(theirs)
    assert type(ours.from_config(ours.get_config())) is keras.optimizers.AdamW
    assert copy.deepcopy(packed(make())).get_config() == theirs.get_config()
    assert [(v.path, v.shape) for v in ours.variables] == [
        (v.path, v.shape) for v in theirs.variables
    ]


def test_slots_are_read_and_written_one_by_one():
    optimizer = Run(keras.optimizers.Adam, on=2).train(1).optimizer
    values = [np.full(v.shape, i, v.dtype) for i, v in enumerate(optimizer.variables)]
    optimizer.set_weights(values)
    optimizer.variables[2].assign_add(np.ones((3, 4)))
    values[2] += 1
    assert_same([np.array(variable) for variable in optimizer.variables], values)
    assert_same([optimizer.variables[2][1].numpy()], [values[2][1]])


def test_the_report_reads_well():
    run = Run(keras.optimizers.SGD, lambda o: packed(o, max_variable_bytes=16), build=False)
    assert str(run.optimizer.report()) == "nothing is packed yet: the optimizer is not built"
    assert str(run.train(1).optimizer.report()) == (
        "packed 2 of 4 variables\n"
        "  bucket 0: 2 float32 variables, 24 bytes\n"
        "  skipped a/kernel, b/kernel: it is large (over 16 bytes)"
    )


def test_nothing_keeps_a_packed_optimizer_alive():
    variables = [tf.Variable(1.0), tf.Variable(2.0)]
    optimizer = packed(keras.optimizers.Adam())
    optimizer.apply([tf.constant(1.0)] * 2, variables)
    references = [weakref.ref(optimizer), weakref.ref(optimizer.variables[-1].value)]
    del optimizer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_pickle_holds_the_plain_optimizer():
    pickled = pickle.dumps(Run(lambda: keras.optimizers.Adam(0.25)).train(1).optimizer)
    restored = pickle.loads(pickled)
    assert b"shared_vars" not in pickled
    assert type(restored) is keras.optimizers.Adam
    assert float(restored.learning_rate) == 0.25
