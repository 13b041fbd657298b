"""A product with a sharded weight gives one device's result, and moves whichever is smaller."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.sharding import bytes_moved
from shared_vars.partition.rules import tensor_parallel
from tests.partition.comparing import assert_agree, numbers
from tests.sharding.twins import ONE_DEVICE, assert_close, sharded, state
from tests.support import OLDEST_KERAS, needs_xla

# On three devices. The names say which axis is cut, and 50 does not divide.
SHAPES = {
    "rows": (48, 40),
    "uneven": (50, 48),
    "heads": (48, 4, 10),
    "stack": (2, 48, 40),
    "by_head": (3, 16, 40),
}
A, B = numbers(48, 2, seed=1), numbers(2, 40, seed=2)


@pytest.fixture(autouse=True)
def any_saving_counts(monkeypatch):
    monkeypatch.setattr(tensor_parallel, "LEAST_SAVING", 0)


def unpacked(packed):
    """Two numbers from each byte, as Keras's int4 layers get them."""
    packed = tf.transpose(packed[:, :20])
    halves = [packed & 15, tf.bitwise.right_shift(packed, 4)]
    return tf.cast(tf.transpose(tf.reshape(tf.stack(halves, 1), [-1, 48])[:39]), tf.float32)


def int8(x):
    return tf.cast(x * 16, tf.int8)


def ids(x):
    return tf.cast(tf.abs(x[:, :20]) * 16, tf.int32)


def bfloat16(x, w):
    rounded = (tf.cast(tf.sign(y), tf.bfloat16) for y in (x, w))
    return tf.cast(tf.matmul(*rounded), tf.float32)


CASES = {
    "summed": lambda x, w: x @ w["rows"],
    "joined": lambda x, w: tf.matmul(x, w["uneven"], transpose_b=True),
    "tied": lambda x, w: (x @ tf.transpose(w["uneven"])) @ w["uneven"],
    "weight first": lambda x, w: tf.matmul(w["uneven"], x, transpose_b=True),
    "batched": lambda x, w: tf.stack([x, -x], 1) @ w["rows"],
    "batch in the weight": lambda x, w: x @ w["stack"],
    "einsum": lambda x, w: tf.einsum("...a,abc->...cb", x, w["heads"]),
    "for each head": lambda x, w: tf.einsum(
        "rha,hab->rhb", tf.reshape(x, [-1, 3, 16]), w["by_head"]
    ),
    "merged axes": lambda x, w: x @ tf.reshape(w["by_head"], [48, 40]),
    "tensordot": lambda x, w: tf.tensordot(x[:, None], w["heads"], 1),
    "some columns": lambda x, w: x @ w["rows"][:, 20:],
    "lora": lambda x, w: x @ (w["rows"] + 0.5 * tf.matmul(A, B)),
    "scaled rows": lambda x, w: x @ (w["rows"] * A[:, :1] / B[0]),
    "two variables": lambda x, w: x @ (w["rows"] - tf.reshape(w["heads"], [48, 40])),
    "bfloat16": lambda x, w: bfloat16(x, w["rows"]),
    "int8": lambda x, w: tf.matmul(int8(x)[:1], int8(w["rows"]), output_type=tf.int32),
    "int4": lambda x, w: x @ unpacked(int8(w["rows"])),
    "no rows": lambda x, w: tf.ones([1, 48]) @ w["rows"],
    "a sum over rows": lambda x, w: tf.reduce_sum(x, 0, True) @ w["rows"],
    "lookup in lora": lambda x, w: tf.gather(w["rows"] + tf.matmul(A, B), ids(x)),
    "lookup in int4": lambda x, w: tf.gather(unpacked(int8(w["rows"])), ids(x)),
    "one position": lambda x, w: x + w["uneven"][tf.reduce_max(ids(x))],
    "last positions": lambda x, w: w["uneven"][-3:, :],
    "a slice": lambda x, w: tf.slice(w["uneven"], [tf.reduce_max(ids(x)), 0], [2, 48]),
}
# The shards are not slices of one axis after these, or the op needs all of the weight.
GATHERED = {
    "mixed axes": lambda x, w: x[:, :40] @ tf.reshape(w["uneven"], [40, 60]),
    "some rows": lambda x, w: x[:, :40] @ w["uneven"][10:],
    "lookup past a slice": lambda x, w: tf.gather(w["rows"][:48], tf.tile(ids(x), [1, 3])),
}


def weights(strategy):
    with strategy.scope():
        return {name: tf.Variable(numbers(*shape)) for name, shape in SHAPES.items()}


def compare(fn, rows, open_rows=False, **options):
    """Returns the kinds of traffic that the partitioned function has."""
    x, ours, alone = numbers(rows, 48, seed=3), weights(sharded()), weights(ONE_DEVICE)
    step = sharded().partition(lambda x: fn(x, ours), **options)
    if open_rows:
        step = tf.function(step, input_signature=[tf.TensorSpec([None, 48])])
    assert_agree(step(x), tf.function(lambda x: fn(x, alone))(x), 1e-6)
    assert_close([x.numpy() for x in ours.values()], [x.numpy() for x in alone.values()])
    return [x.kind for x in sharded().tracing_report().runs[-1].exchanges]


def every(cases):
    return lambda x, w: {name: case(x, w) for name, case in cases.items()}


@pytest.mark.parametrize("rows", [1, 2, pytest.param(6, marks=pytest.mark.soak)])
def test_small_products_gather_no_weight(rows):
    assert "weight gather" not in compare(every(CASES), rows)


@needs_xla
def test_products_under_xla():
    cases = {name: CASES[name] for name in ("tied", "lora", "int8", "one position")}
    assert "weight gather" not in compare(every(cases), 4, jit_compile=True)


def test_what_needs_all_of_a_weight_gathers_it():
    assert compare(every(GATHERED), 4).count("weight gather") == len(GATHERED)


@pytest.mark.parametrize(("rows", "open_rows"), [(300, False), (3, True)])
def test_a_large_or_unknown_batch_gathers_the_weight(rows, open_rows):
    cases = {name: CASES[name] for name in ("summed", "joined", "lora", "int4", "two variables")}
    kinds = compare(every(cases), rows, open_rows=open_rows)
    assert kinds.count("weight gather") == 6
    assert "result from shards" not in kinds


def test_a_small_saving_is_not_worth_the_waits(monkeypatch):
    monkeypatch.setattr(tensor_parallel, "LEAST_SAVING", 48 * 40 * 4)
    assert "weight gather" in compare(every({"summed": CASES["summed"]}), 3)


def test_a_slice_past_the_end_fails():
    table = weights(sharded())["rows"]
    step = sharded().partition(lambda start: tf.slice(table, [start, 0], [2, 40]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Expected size\[0\] in \[0, 1\]"):
        step(tf.constant(47))


def test_a_decoding_loop_gathers_no_weight():
    def decode(x, w):
        outside = tf.transpose(w["uneven"])
        for position in tf.range(3):
            token = tf.argmax(x @ outside, 1)
            x = tf.gather(w["uneven"], token) + w["uneven"][position]
            if position > 0:
                x = tf.matmul(tf.sign(x @ w["rows"]), w["rows"], transpose_b=True)
        return {"x": x}

    assert "weight gather" not in compare(decode, 4)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_product_uses_the_value_that_was_read(is_nested):
    def step(x, w):
        def double():
            w["rows"].assign(w["rows"] * 2)

        double = tf.function(double) if is_nested else double
        first, total = w["rows"] * 1, tf.zeros([4, 40])
        for _ in tf.range(2):
            before = tf.identity(w["rows"])
            double()
            total += x @ first + x @ before * 3 + x @ w["rows"] * 5
        return {"total": total, "after": x @ first}

    compare(step, 4)


def test_a_loop_with_a_gradient_gathers_once():
    def step(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in tf.range(2):
                y = tf.tanh(tf.matmul(y, w["uneven"], transpose_b=True)[:, :48] / 16)
        return {"gradients": tape.gradient(y, [x, w["uneven"]])}

    assert compare(step, 4).count("weight gather") == 1


@pytest.mark.parametrize("rows", [pytest.param(2, marks=pytest.mark.gpu_subset), 3])
def test_training_on_a_few_tokens_moves_no_weight(rows):
    def make(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = [
                keras.layers.Dense(200, "tanh", False),
                keras.layers.EinsumDense("abc,cde->abde", (2, 3, 70), "tanh"),
                keras.layers.EinsumDense("abcd,cde->abe", (2, 190)),
            ]
            model = keras.Sequential([keras.Input((2, 190)), *layers])
            model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=False)
        return model

    x, ours, alone = numbers(2 * rows, 2, 190), make(sharded()), make(ONE_DEVICE)
    for model in (ours, alone):
        model.fit(x, -x, batch_size=rows, shuffle=False, verbose=0)
    assert_close(state(ours), state(alone))
    kinds = {x.kind for x in sharded().tracing_report().runs[-1].exchanges}
    has_open_rows = OLDEST_KERAS and rows == 2  # Its steps do not know the size of uneven shares.
    assert bool(kinds & {"weight gather", "gradient to shards"}) == has_open_rows
    assert bytes_moved(ours, x[:rows], x[:rows])[0].sum() < 4 * ours.count_params() / 2


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_a_large_batch_sums_each_gradient_on_the_shards(dtype):
    def make(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            dense = keras.layers.Dense(20, use_bias=False, dtype=dtype, kernel_regularizer="l2")
            model = keras.Sequential([keras.Input((20,)), dense])
            model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=False)
        model.train_on_batch(numbers(100, 20), numbers(100, 20, seed=1))
        return model.get_weights()

    np.testing.assert_allclose(make(sharded()), make(ONE_DEVICE), atol=1e-3)
    large = [x.kind for x in sharded().tracing_report().runs[-1].exchanges if x.shape == (20, 20)]
    # One gather is for the product, and one for the penalty's value.
    assert sorted(large) == ["gradient to shards", "weight gather", "weight gather"]


def test_a_factor_and_a_gradient_of_unknown_rank():
    with sharded().scope():
        kernel, optimizer = keras.Variable(np.ones((3, 50), "f")), keras.optimizers.SGD(1.0)

    def step(x):
        hidden = tf.numpy_function(lambda y: y, [x], tf.float32)
        product = tf.raw_ops.MatMul(a=hidden, b=kernel.value)
        optimizer.apply([tf.numpy_function(lambda y: y, [product], tf.float32)], [kernel])

    sharded().partition(step)(np.diag([1, 2, 3]).astype("f"))
    assert_close([kernel.numpy()], [np.outer([0, -1, -2], np.ones(50))])


def test_the_gradient_of_a_table_that_is_cut_by_columns():
    with sharded().scope():
        table, optimizer = keras.Variable(np.zeros((4, 50), "f")), keras.optimizers.SGD(1.0)

    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table.value, rows) * tf.range(50.0))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    sharded().partition(step)(np.array([0, 3, 3, 1]))
    assert_close([table.numpy()], [np.outer([-1, -1, 0, -2], range(50))])
