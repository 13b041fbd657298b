"""Draws small graphs. Each is a seeded chain of steps, which work on a pool of tensors."""

import math
import random

import tensorflow as tf

from tests.partition import comparing

STEPS = []
_MOST_ELEMENTS = 2000


class Graph:
    """Builds the graph that a seed stands for, the same whatever TensorFlow knows of the shapes.

    The pool holds pairs of a tensor and its lengths. A length is a pair too: a factor, and the
    power of the batch's rows that it is multiplied by. `control` is the chance that a step is a
    cond, a loop or a call, which take far longer to trace.
    """

    def __init__(self, seed, batch, variable, control, steps=STEPS, most_axes=4):
        self.steps, self.most_axes = steps, most_axes
        self.random, self.variable, self.control = random.Random(seed), variable, control
        self.rows = tf.shape(batch)[0]
        self.pool = [(batch, ((1, 1), *((x, 0) for x in batch.shape[1:])))]
        self.depth = 0

    def grow(self, count):
        for _ in range(count):
            is_control = self.random.random() < self.control
            step, (x, dims) = self.random.choice(CONTROL if is_control else self.steps), self.pick()
            made = step(self, x, list(dims))
            if made and _size(made[1]) <= _MOST_ELEMENTS and len(made[1]) <= self.most_axes:
                self.pool.append((made[0], tuple(made[1])))

    def pick(self):
        return self.pool[-1] if self.random.random() < 0.7 else self.random.choice(self.pool)

    def coin(self):
        return self.random.random() < 0.5

    def axis(self, dims):
        return self.random.randrange(len(dims))

    def new_length(self):
        """4 and 8 are also the rows of some batches."""
        return self.random.choice([(1, 0), (2, 0), (4, 0), (8, 0), (1, 1), (2, 1)])

    def length(self, dim):
        return math.prod([self.rows] * dim[1], start=dim[0])

    def shape(self, dims):
        return [self.length(x) for x in dims] or tf.zeros([0], tf.int32)

    def whole(self, dims):
        """A tensor that no row goes into."""
        if self.coin() and not any(power for _, power in dims):
            return tf.constant(comparing.numbers(1, *(x for x, _ in dims))[0])
        count = self.length((math.prod(x for x, _ in dims), sum(x for _, x in dims)))
        return tf.reshape(tf.sin(tf.cast(tf.range(count), tf.float32)), self.shape(dims))

    def inner(self, x, dims):
        """A function that keeps a tensor's shape, and may use the pool's other tensors."""
        seed, pool, depth = self.random.random(), list(self.pool), self.depth + 1

        def fn(x):
            graph = Graph(seed, pool[0][0], self.variable, self.control)
            graph.pool, graph.depth = [*pool, (x, tuple(dims))], depth
            graph.grow(2)
            y, found = graph.pool[-1]
            y = tf.sin(x + (y if found == tuple(dims) else tf.reduce_mean(y)))
            return tf.ensure_shape(y, x.shape) if x.shape.rank is not None else y

        return tf.autograph.experimental.do_not_convert(fn)


def _size(dims):
    return math.prod(factor * 8**power for factor, power in dims)


def _times(a, b):
    return a[0] * b[0], a[1] + b[1]


def step(fn):
    STEPS.append(fn)
    return fn


@step
def unary(graph, x, dims):
    return graph.random.choice([tf.sin, tf.tanh, tf.negative, lambda x: x / 3])(x), dims


@step
def binary(graph, x, dims):
    y, other = graph.random.choice(graph.pool)
    pairs = list(zip(dims[::-1], other[::-1]))
    if any(a != b and (1, 0) not in (a, b) for a, b in pairs):
        return None
    tail = [b if a == (1, 0) else a for a, b in pairs][::-1]
    longer = max(dims, list(other), key=len)
    op = graph.random.choice([tf.add, tf.subtract, tf.multiply])
    return op(x, y), longer[: len(longer) - len(tail)] + tail


@step
def broadcast(graph, x, dims):
    other = [graph.new_length() if d == (1, 0) else d if graph.coin() else (1, 0) for d in dims]
    y = graph.whole(other)
    dims = [b if a == (1, 0) else a for a, b in zip(dims, other)]
    if graph.coin():
        return tf.broadcast_to(x, graph.shape(dims)), dims
    return graph.random.choice([tf.add, tf.multiply])(x, y), dims


@step
def hide_lengths(graph, x, dims):
    """Reshapes to lengths that only show when the step runs."""
    zero = tf.cast(tf.reduce_sum(graph.pool[0][0]) > 1e9, tf.int32)
    return tf.reshape(x, tf.convert_to_tensor(graph.shape(dims)) + zero), dims


@step
def expand(graph, x, dims):
    at = graph.random.randrange(len(dims) + 1)
    return tf.expand_dims(x, at), [*dims[:at], (1, 0), *dims[at:]]


@step
def merge_axes(graph, x, dims):
    if len(dims) < 2:
        return None
    at = graph.axis(dims[1:])
    dims[at : at + 2] = [_times(*dims[at : at + 2])]
    shape = graph.shape(dims)
    shape[graph.axis(dims)] = -1
    return tf.reshape(x, shape), dims


@step
def split_axis(graph, x, dims):
    if not dims:
        return None
    at = graph.axis(dims)
    factor, power = dims[at]
    first = graph.random.choice([1, factor, 2 - factor % 2]), graph.random.randint(0, power)
    dims[at : at + 1] = [first, (factor // first[0], power - first[1])]
    return tf.reshape(x, graph.shape(dims)), dims


@step
def transpose(graph, x, dims):
    order = graph.random.sample(range(len(dims)), len(dims))
    return dims and (tf.transpose(x, order), [dims[at] for at in order])


@step
def reduce(graph, x, dims):
    axes, keeps = [at for at in range(len(dims)) if graph.coin()], graph.coin()
    op = graph.random.choice([tf.reduce_sum, tf.reduce_mean, tf.reduce_logsumexp])
    kept = [(1, 0) if at in axes else d for at, d in enumerate(dims) if keeps or at not in axes]
    return axes and (op(x, axes, keeps) / 2, kept)


@step
def normalize(graph, x, dims):
    if not dims:
        return None
    mean, variance = tf.nn.moments(x, [graph.axis(dims)], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1), dims


@step
def along_an_axis(graph, x, dims):
    op = graph.random.choice(
        [tf.cumsum, lambda x, at: tf.reverse(x, [at]), lambda x, a: tf.roll(x, 1, a)]
    )
    return dims and (op(x, graph.axis(dims)), dims)


@step
def join(graph, x, dims):
    y = graph.whole(dims) if graph.coin() else tf.cos(x)
    if not dims or graph.random.random() < 0.2:
        return tf.stack([x, y]), [(2, 0), *dims]
    at = graph.axis(dims)
    dims[at] = _times(dims[at], (2, 0))
    return tf.concat([x, y], at), dims


@step
def tile(graph, x, dims):
    times = [graph.new_length() if graph.random.random() < 0.3 else (1, 0) for _ in dims]
    return 0 < len(dims) < 4 and (tf.tile(x, graph.shape(times)), list(map(_times, dims, times)))


@step
def cut(graph, x, dims):
    if not dims:
        return None
    at = graph.axis(dims)
    if dims[at][0] % 2:
        return x[(*[slice(None)] * at, graph.random.choice([0, -1]))], dims[:at] + dims[at + 1 :]
    dims[at] = (dims[at][0] // 2, dims[at][1])
    halves = [*tf.split(x, 2, at), x[(*[slice(None)] * at, slice(None, None, 2))]]
    return graph.random.choice(halves), dims


@step
def multiply_matrices(graph, x, dims):
    if len(dims) < 2:
        return None
    if graph.coin():
        length = graph.new_length()
        return tf.tanh(x @ graph.whole([dims[-1], length]) / 4), [*dims[:-1], length]
    first = graph.coin()
    product = tf.matmul(x, tf.cos(x), transpose_a=first, transpose_b=not first)
    return tf.tanh(product / 8), [*dims[:-2], *[dims[-1 if first else -2]] * 2]


@step
def look_up(graph, x, dims):
    if not dims:
        return None
    length = graph.new_length()
    indices = tf.range(graph.length(length)) * 3 % graph.length(dims[0])
    return tf.gather(x * 1.0, indices) * 1.0, [length, *dims[1:]]


@step
def draw(graph, x, dims):
    op = graph.random.choice([tf.random.stateless_uniform, tf.random.stateless_normal])
    return x * op(tf.shape(x) if graph.coin() else graph.shape(dims), [1, 2]), dims


@step
def use_variable(graph, x, dims):
    if graph.coin():
        graph.variable.assign_add(tf.sin(tf.reduce_mean(x)))
    return x * tf.cos(graph.variable), dims


def cond(graph, x, dims):
    if graph.depth > 1:
        return None
    first, second = graph.inner(x, dims), graph.inner(x, dims)
    test = graph.rows > 4 if graph.coin() else tf.reduce_sum(graph.pool[0][0]) > 0
    return tf.cond(test, lambda: first(x), lambda: second(x)), dims


def loop(graph, x, dims):
    if graph.depth:
        return None
    body, rounds = graph.inner(x, dims), graph.rows % 3
    return tf.while_loop(lambda i, x: i < rounds, lambda i, x: (i + 1, body(x)), (0, x))[1], dims


def call(graph, x, dims):
    return graph.depth < 2 and (tf.function(graph.inner(x, dims), autograph=False)(x), dims)


CONTROL = [cond, loop, call]


def run(seed, batch, variable, control):
    """The last tensor of a drawn graph, a loss's gradients, and the variable's last value."""
    variable.assign(0.5)
    batch = -batch
    with tf.GradientTape() as tape:
        tape.watch(batch)
        graph = Graph(seed, batch, variable, control)
        graph.grow(graph.random.randint(3, 6))
        result = graph.pool[-1][0]
        loss = tf.reduce_sum(tf.sin(result))
    gradients = tape.gradient(loss, [batch, variable], unconnected_gradients="zero")
    return [result, *map(tf.convert_to_tensor, gradients), variable.read_value()]
