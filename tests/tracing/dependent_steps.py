"""Steps whose Python differs by replica or has effects, each with a part of the reported reason."""

import collections
import enum
import functools
import itertools
import random
import threading

import keras
import numpy as np
import tensorflow as tf

from tests.tracing.programs import ON_READ, REPLICAS

context = tf.distribute.get_replica_context
CALLS = 0
REFUSED = {}


def refused(reason):
    return lambda make: REFUSED.setdefault(make, reason)


@refused("uses .")
def last_replica_branches(strategy):
    return lambda x: (
        x * (2.0 if tf.get_static_value(context().replica_id_in_sync_group) == 2 else 1)
    )


@refused("in a name")
def private_index(strategy):
    return lambda x: x + getattr(context(), "_replica_id")  # noqa: B009


@refused("reads the replica's index")
def index_by_a_computed_name(strategy):
    name = "_replica" + "_id".lower()
    return lambda x: x + getattr(context(), name)


@refused("uses .device")
def device(strategy):
    return lambda x: x + int(tf.identity(x).device[-1])


@refused("in a name")
def name_scope(strategy):
    return lambda x: x + float("replica_2" in tf.identity(x).name)


@refused("threading")
def thread(strategy):
    return lambda x: x + threading.current_thread().replica_id


@refused("rand")
def numpy_draw(strategy):
    return lambda x: x + np.random.rand()


@refused("Generator")
def numpy_generator(strategy):
    generator = np.random.default_rng(0)
    return lambda x: x + generator.random()


@refused("numpy")
def numpy_under_another_name(strategy):
    def draw(module):
        return module.random.rand()

    return lambda x: x + draw(np)


@refused("random")
def python_draw(strategy):
    return lambda x: x + random.random()


@refused("Python's random numbers")
def draw_inside_keras(strategy):
    return lambda x: x + keras.initializers.RandomNormal()((2,))


@refused("next")
def counter(strategy):
    count = itertools.count()
    return lambda x: x + next(count)


@refused("changes seen")
def list_of_shapes(strategy):
    seen = []
    return lambda x: seen.append(x.shape.rank) or x, lambda: seen


@refused("list.append")
def bound_method(strategy):
    seen = []
    note = seen.append
    return lambda x: note(1) or x, lambda: seen


@refused("changes log")
def list_given_to_a_helper(strategy):
    seen = []

    def note(log):
        log += [1]

    return lambda x: note(seen) or x, lambda: seen


@refused("changes total")
def array_under_another_name(strategy):
    state = {"total": np.zeros([], "float32")}

    def step(x):
        total = state["total"]
        total += 1
        return x + float(total)

    return step


@refused("changes counts")
def item_of_a_dict(strategy):
    counts = collections.Counter()

    def step(x):
        counts["calls"] += 1
        return x * counts["calls"]

    return step


@refused("assigns to calls")
def nonlocal_counter(strategy):
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x * calls

    return step


@refused("assigns to CALLS")
def global_counter(strategy):
    def step(x):
        global CALLS
        CALLS += 1
        return x * (CALLS % REPLICAS)

    return step


@refused("assigns to calls")
def property_of_a_nested_object(strategy):
    class Counter:
        calls = 0

        @property
        def value(self):
            self.calls += 1
            return self.calls

    holder = {"counters": [Counter()]}
    return functools.partial(lambda held, x: x * held["counters"][0].value, holder)


@refused("changes seen")
def activation_that_keras_calls(strategy):
    seen = []
    layer = keras.layers.Activation(lambda x: seen.append(1) or x * len(seen))
    return lambda x: layer(x), lambda: seen


@refused("changes seen")
def custom_gradient(strategy):
    seen = []

    @tf.custom_gradient
    def scaled(x):
        seen.append(1)
        return x * len(seen), lambda upstream: upstream

    return lambda x: scaled(x)


@refused("RandomState")
def method_of_an_enum(strategy):
    class Noise(enum.Enum):
        UNIFORM = 1

        def draw(self):
            return np.random.rand()

    kind = Noise.UNIFORM
    return lambda x: x + kind.draw()


@refused("changes seen")
def nested_tf_function(strategy):
    seen = []
    inner = tf.function(lambda x: seen.append(1) or x * len(seen))
    return lambda x: inner(x), lambda: seen


@refused("not one of its arguments")
def distributed_value_by_closure(strategy):
    mirrored_sum = strategy.extended.update(tf.Variable(1.0), lambda v: v + 1)
    return lambda x: x + mirrored_sum


@refused("one particular copy")
def one_copy_by_closure(strategy):
    variable = tf.Variable(0.0, **ON_READ)
    last = variable.values[-1]
    last.assign(5.0)
    return lambda x: x + last, lambda: len(variable.values)


@refused("uses .values")
def one_copy_by_index(strategy):
    variable = tf.Variable(0.0, **ON_READ)
    variable.values[-1].assign(5.0)
    return lambda x: x + variable.values[-1]


@refused("uses .merge_call")
def merge_call(strategy):
    return lambda x: context().merge_call(lambda s, y: s.reduce("SUM", y, None), (x,))
