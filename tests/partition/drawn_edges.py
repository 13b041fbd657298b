"""Draws graphs that go to the edges: of dtypes and ranks, with state, and with steps that fail.

Their numbers are small integers times powers of two, so no order of adding changes where a float
overflows. They have no gradients.
"""

import tensorflow as tf

from tests.partition import drawn_graphs

INF = float("inf")
_INTEGERS = [tf.int8, tf.uint8, tf.int32, tf.int64]
_FLOATS = [tf.float16, tf.float16, tf.float32, tf.float64]


class State:
    def __init__(self):
        self.count, self.table = tf.Variable(0, dtype=tf.int64), tf.Variable(tf.zeros([3]))
        self.tries = tf.Variable(0)  # No step reads it, so nothing waits for its write.
        self.infinite, self.zero = tf.Variable(INF), tf.Variable(0.0)

    def changing(self):
        return [self.count, self.table, self.tries]


def convert(graph, x, dims):
    """A float is not cast to an integer, which is undefined for infinity."""
    dtypes = [*_FLOATS, tf.bool, *([] if x.dtype.is_floating else _INTEGERS)]
    return tf.cast(x, graph.random.choice(dtypes)), dims


def deepen(graph, x, dims):
    while len(dims) < 8:
        dims.insert(graph.random.randint(0, len(dims)), (1, 0))
    return tf.reshape(x, graph.shape(dims)), dims


def reduce(graph, x, dims):
    """It favours the axes with rows. A sum of float16 has one sign, or its order would matter."""
    axes = [at for at, dim in enumerate(dims) if graph.random.random() < 0.2 + 0.6 * dim[1]]
    ops = [tf.reduce_sum] * 4 + [tf.reduce_max, tf.reduce_min]
    ops += [tf.reduce_mean, tf.reduce_prod] * x.dtype.is_integer
    op, keeps = (
        graph.random.choice([tf.reduce_any, tf.reduce_all] if x.dtype.is_bool else ops),
        graph.coin(),
    )
    kept = [(1, 0) if at in axes else d for at, d in enumerate(dims) if keeps or at not in axes]
    return axes and (op(tf.abs(x) if x.dtype == tf.float16 else x, axes, keeps), kept)


def scale(graph, x, dims):
    if x.dtype.is_bool:
        return tf.where(x, graph.rows > 4, ~x), dims
    if x.dtype.is_integer:
        return graph.random.choice([x * 37, x // 3, x + x, tf.truncatediv(x, 5)]), dims
    number = graph.random.choice(
        [0.5, -2.0, 0.0, INF, graph.variable.infinite, graph.variable.zero]
    )
    op = graph.random.choice([tf.multiply, tf.divide, tf.math.divide_no_nan])
    return op(x, tf.cast(number, x.dtype)), dims


def add_up(graph, x, dims):
    """Goes straight on from a partial sum, in several ways."""
    for way in (convert, scale, scale):
        if made := reduce(graph, x, dims):
            y, kept = way(graph, *made)
            graph.pool.append((y, tuple(kept)))


def use_state(graph, x, dims):
    state, signs = graph.variable, tf.reshape(tf.cast(x, tf.float32) > 0, [-1])
    if graph.coin():
        state.count.assign_add(tf.math.count_nonzero(signs))
    else:
        slots = tf.cast(signs, tf.int32)[:, None]
        state.table.scatter_nd_add(slots, tf.ones_like(signs, tf.float32))
    return tf.where(
        state.count % 2 == tf.cast(state.table[1], tf.int64) % 2, x, tf.zeros_like(x)
    ), dims


def fail(graph, seed):
    """Fails if the batch has a NaN: on that row's replica, on all, or on the host."""
    batch, state = graph.pool[0][0], graph.variable
    is_bad = tf.math.is_nan(batch)
    ways = [
        lambda: tf.debugging.check_numerics(batch, "bad"),
        lambda: tf.debugging.check_numerics(tf.reduce_sum(batch), "bad"),
        lambda: tf.strings.to_number(tf.where(is_bad, "bad", "1")),
    ]
    state.tries.assign_add(1)
    state.table.assign_add(tf.ones([3]) * tf.reduce_sum(ways[seed % len(ways)]()))


_MOVES = ["cut", "expand", "hide_lengths", "merge_axes", "split_axis", "tile", "transpose"]
STEPS = [getattr(drawn_graphs, name) for name in _MOVES]
STEPS += [convert, deepen, deepen, reduce, reduce, scale, use_state, use_state, add_up]


def run(seed, batch, state, can_fail=False):
    """Every tensor of a drawn graph, and the state after it."""
    graph = drawn_graphs.Graph(seed, batch, state, 0, STEPS, 8)
    dtype = graph.random.choice([*_FLOATS, *_FLOATS, *_INTEGERS, tf.bool])
    start = tf.cast(batch * 16, tf.int32) * (1024 if dtype == tf.float16 else 3)
    graph.pool.append((tf.cast(start, dtype), graph.pool[0][1]))
    if can_fail:
        fail(graph, seed)
    graph.grow(2)
    add_up(graph, *graph.pool[1])
    graph.grow(1)
    return [x for x, _ in graph.pool[2:]], state.count + 0, state.table + 0
