"""Partial sums at the edges of each dtype, counts beyond int32, and high ranks."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.partition import comparing

INF = float("inf")


def check(fns, batch, counts=(2, 0, 2), strategy=None):
    """Compares a dict of functions of the batch with one device."""

    @tf.autograph.experimental.do_not_convert
    def step(x):
        return {name: fn(x) for name, fn in fns.items()}

    strategy, batch = strategy or support.mirrored(len(counts)), tf.constant(batch)
    got = comparing.partitioned(strategy, step)(comparing.shares(strategy, batch, counts))
    comparing.assert_agree(got, step(batch))


def total(x):
    return tf.reduce_sum(x, 0)


def test_a_sum_meets_infinity_and_zero_only_once_it_is_complete():
    strategy = support.mirrored(3)
    with strategy.scope():
        infinite, zero, weights = map(tf.Variable, (INF, 0.0, [[INF], [1.0]]))
    check(
        {
            "constant": lambda x: total(x) * INF,
            "variable": lambda x: infinite * total(x),
            "huge": lambda x: total(x) * 1e38,
            "no_nan": lambda x: tf.math.multiply_no_nan(total(x), infinite),
            "over_zero": lambda x: (total(x) / 0.0, total(x) / zero),
            "over_tiny": lambda x: (total(x) / 2e-38, tf.math.divide_no_nan(total(x), 2e-38)),
            "over_no_elements": lambda x: total(x) / tf.cast(tf.size(x[:, :0]), x.dtype),
            "matrix": lambda x: total(x)[None] @ weights,
            "einsum": lambda x: tf.einsum("a,ab->b", total(x), weights),
            "root": lambda x: tf.raw_ops.SqrtGrad(y=tf.fill([2], zero), dy=total(x)),
            "inverse_root": lambda x: tf.raw_ops.RsqrtGrad(y=tf.fill([2], infinite), dy=total(x)),
        },
        np.float32([[9, -9], [1, -1], [-4, 4], [-5, 5]]),
        strategy=strategy,
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_sum_overflows_where_one_devices_does(dtype):
    wider = np.float32 if dtype == np.float16 else np.float64
    fns = {"widened": lambda x: tf.cast(total(x), wider)}
    if dtype == np.float16:
        fns |= {
            "scaled": lambda x: (total(x) * 0.5, total(x) / 2),
            "difference": lambda x: total(x) - total(x),
            "moved": lambda x: tf.cast(tf.reshape(total(x), [1, 1]), wider),
            "product": lambda x: tf.cast(tf.matmul(x, tf.ones_like(x), True), wider),
        }
    check(fns, np.full([4, 1], np.finfo(dtype).max * 0.3, dtype))


def test_float16_squares_overflow_in_a_variance():
    def variance(x):
        return tf.reduce_mean(tf.square(x - tf.reduce_mean(x, 0, True)), 0)

    check({"variance": variance}, np.float16([[0], [0], [200], [440]]))


def test_terms_of_float16_do_not_overflow_where_their_sum_does_not():
    batch = np.float16([[4e4], [4e4], [-4e4], [-3.9e4]])
    fns = [total, lambda x: tf.raw_ops.BiasAddGrad(out_backprop=x)]
    if support.DEVICE_TYPE == "CPU":
        fns.append(lambda x: tf.matmul(x, tf.ones_like(x), True)[0])
    strategy = support.mirrored(2)
    step = comparing.partitioned(strategy, lambda x: [fn(x) for fn in fns])
    for got in step(comparing.shares(strategy, batch, (2, 2))):
        assert got.numpy() == batch.astype(np.float32).sum(0).astype(np.float16)


def test_integers_wrap_and_divide_as_on_one_device():
    def of(dtype):
        def fn(x):
            x = tf.cast(x, dtype) * (dtype.max // 10)
            s, extremes = total(x), [tf.reduce_max(x, 0), tf.reduce_min(x, 0), tf.reduce_prod(x, 0)]
            quotients = [s // 7, tf.truncatediv(s, 7), s / 7, tf.reduce_mean(x, 0)]
            return s * 3, s + s, tf.cast(s, tf.int64), tf.cast(s, tf.float32), quotients, extremes

        return fn

    dtypes = [tf.int8, tf.uint8, tf.int16, tf.uint16, tf.int32, tf.uint32, tf.int64, tf.uint64]
    check({x.name: of(x) for x in dtypes}, np.int32([[9, 1], [8, 2], [7, 3], [9, 5]]))


def test_booleans_are_not_added():
    def scattered(x):
        return tf.scatter_nd(tf.cast(x > 0, tf.int32), x[:, 0] > -9, [3])

    check(
        {
            "cast": lambda x: tf.cast(total(x), tf.bool),
            "chosen": lambda x: tf.where(tf.reduce_any(x > 0), total(x) > 0, tf.reduce_all(x > 0)),
            "scattered": scattered,
        },
        np.float32([[1], [2], [-1], [-2]]),
    )


def test_ordinary_sums_are_still_sent_late_and_together():
    strategy = support.mirrored(3)
    with strategy.scope():
        weight = tf.Variable(comparing.numbers(128, 2))

    def loss(x):
        count = tf.cast(tf.shape(x)[0], x.dtype)
        mean = tf.math.divide_no_nan(tf.reduce_sum(x), weight[0, 0]) * count
        return mean / 2 + 0.1 * tf.reduce_sum(x * x) / count

    fns = {"loss": loss, "adapter": lambda x: tf.matmul(x, x, True) @ weight}
    check(fns, comparing.numbers(4, 128), strategy=strategy)
    assert not comparing.exchanges(strategy)  # Only the results are sent.


def test_rules_take_any_rank_that_one_device_takes():
    def moments(x):
        return tf.nn.moments(x, [0, 2])

    fns = {
        "extremes": lambda x: [
            f(x, 0, True) for f in (tf.reduce_max, tf.reduce_min, tf.reduce_prod)
        ],
        "truth": lambda x: (tf.reduce_any(x > 0, 0), tf.reduce_all(x > 0, [0, 1], True)),
        "sums": lambda x: (total(x), tf.reduce_mean(x, 0), moments(x), tf.norm(x, axis=0)),
        "gathered": lambda x: tf.cumsum(x),
        "beside_whole": lambda x: x + tf.cumsum(tf.ones(x.shape)),
        "blocks": lambda x: tf.concat([x, -x], 0) * tf.cumsum(tf.ones([8, *x.shape[1:]])),
        "drawn": lambda x: x * tf.random.stateless_normal(tf.shape(x), [1, 2]),
        "rows_last": lambda x: tf.cumsum(tf.transpose(x), -1),
    }
    for rank in (8, 9, 28):
        check(
            fns,
            comparing.numbers(4, 2, 3, *[1] * (rank - 4), 2),
            (2, 0, 2) if rank == 8 else (3, 1),
        )


def test_counts_of_a_batch_with_more_than_two_billion_elements():
    """A tensor that is only measured is never filled."""
    strategy, width = support.mirrored(4), 2**20

    def large(x):
        return tf.broadcast_to(x, [tf.shape(x)[0], width])

    def counts(x):
        return tf.size(large(x), tf.int64), tf.shape(tf.reshape(large(x), [-1]), tf.int64)[0]

    batch = comparing.shares(strategy, tf.ones([4096, 1]), [1024] * 4)
    assert [*comparing.partitioned(strategy, counts, True)(batch)] == [4096 * width] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="must_fit_int32"):
        comparing.partitioned(strategy, lambda x: tf.size(large(x)), True)(batch)


def test_fused_normalization_counts_beyond_int32():
    """It is only traced. The count is that of 4,096 images at ResNet-50's first layer."""

    def variance(x):
        return tf.compat.v1.nn.fused_batch_norm(x, tf.ones([64]), tf.zeros([64]))[2]

    step = support.mirrored(4).partition(variance)
    traced = tf.function(lambda x: step(x)).get_concrete_function(
        tf.TensorSpec([4096, 112, 112, 64])
    )
    nodes = [x for f in traced.graph.as_graph_def().library.function for x in f.node_def]
    constants = [tf.make_ndarray(x.attr["value"].tensor) for x in nodes if x.op == "Const"]
    assert 4096 * 112 * 112 in [x.item() for x in constants if x.size == 1]
