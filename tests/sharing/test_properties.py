"""Random models, built in random orders: never a wrong variable without an error."""

import itertools

import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.distribute import shared_variable_creator

from shared_vars import VariableMismatchError, make_fn
from shared_vars.sharing import matching

# Each is a creation site of its own.
SITES = [
    lambda value, name: tf.Variable(value, name=name),
    lambda value, name: tf.Variable(value, name=name),
    lambda value, name: tf.Variable(value, name=name),
    lambda value, name: tf.Variable(value, name=name),
]

# A scope, a leaf and a site. "{}" stands for a counter that runs on through all the towers.
layers = st.tuples(
    st.sampled_from(["", "enc", "enc_1", "enc_12", "dec/fc_2", "auto_{}"]),
    st.sampled_from([None, "w", "w_1", "w_11", "slot_{}_m"]),
    st.sampled_from(range(len(SITES))),
)


def build(factory, model, orders):
    """For each tower, the layer numbers that it found in its variables."""
    store, counter, found = {}, itertools.count(100), []
    for device, order in enumerate(orders):
        found.append([])
        with tf.variable_creator_scope(factory(store, device)):
            for number in order:
                scope, leaf, site = model[number]
                with tf.name_scope(scope.format(next(counter))):
                    variable = SITES[site](number, leaf and leaf.format(next(counter)))
                found[-1].append(int(variable.numpy()))
    return found


@st.composite
def decidable(draw):
    """A model in which no two layers have both path and site in common, and its towers' orders."""
    model = draw(st.lists(layers, min_size=2, max_size=9, unique=True))
    everything = st.permutations(range(len(model)))
    some = st.builds(lambda order, count: order[:count], everything, st.integers(1, len(model)))
    return model, [draw(everything), *draw(st.lists(some, min_size=1, max_size=3))]


def test_no_silent_wrong_share():
    outcomes = []

    @settings(max_examples=300)
    @given(decidable())
    def check(case):
        model, orders = case
        try:
            assert build(make_fn, model, orders) == orders
            outcomes.append("shared")
        except VariableMismatchError:
            outcomes.append("refused")

    check()
    assert outcomes.count("shared") > 0.9 * len(outcomes)


@settings(max_examples=100)
@given(st.lists(layers, min_size=1, max_size=9), st.integers(2, 3))
def test_towers_that_do_the_same_are_always_shared(model, towers):
    orders = [list(range(len(model)))] * towers
    assert build(make_fn, model, orders) == orders


def test_the_property_catches_tensorflows_creator():
    model, orders = [("enc", "w", 0), ("dec/fc_2", "w", 0)], [[0, 1], [1, 0]]
    assert build(shared_variable_creator.make_fn, model, orders) == [[0, 1], [0, 1]]
    assert build(make_fn, model, orders) == orders


def test_matching_looks_at_each_record_a_fixed_number_of_times(monkeypatch):
    looks = []

    class Counting(dict):
        def __contains__(self, record):
            looks.append(record)
            return super().__contains__(record)

    class Claims(matching.Claims):
        def __init__(self, *args):
            super().__init__(*args)
            self._taken = Counting()

    monkeypatch.setattr("shared_vars.sharing.creator.Claims", Claims)
    counts = []
    for size in (50, 500):
        looks.clear()
        build(make_fn, [("auto_{}", "w", 0)] * size, [range(size)] * 2)
        counts.append(len(looks))
    assert 9 * counts[0] < counts[1] < 11 * counts[0]
