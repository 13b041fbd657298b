"""Random models, built in random orders. They count wrong shares and needless refusals."""

import collections
import itertools

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.distribute import shared_variable_creator

from shared_vars import VariableMismatchError, make_fn
from shared_vars.sharing import matching
from tests.sharing import programs
from tests.support import mirrored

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


def build_tower(model, order, counter):
    """The layer numbers that a tower finds in its variables."""
    found = []
    for number in order:
        scope, leaf, site = model[number]
        with tf.name_scope(scope.format(next(counter))):
            variable = SITES[site](number, leaf and leaf.format(next(counter)))
        found.append(int(variable.numpy()))
    return found


def build(factory, model, orders):
    store, counter, found = {}, itertools.count(100), []
    for device, order in enumerate(orders):
        with tf.variable_creator_scope(factory(store, device)):
            found.append(build_tower(model, order, counter))
    return found


def build_in_replicas(strategy, model, orders):
    counter, found = itertools.count(100), []
    strategy.run(lambda: found.append(build_tower(model, orders[len(found)], counter)))
    return found


@st.composite
def decidable(draw):
    """A model in which no two layers have both path and site in common, and its towers' orders."""
    model = draw(st.lists(layers, min_size=2, max_size=9, unique=True))
    everything = st.permutations(range(len(model)))
    some = st.builds(lambda order, count: order[:count], everything, st.integers(1, len(model)))
    return model, [draw(everything), *draw(st.lists(some, min_size=1, max_size=3))]


@pytest.mark.parametrize("in_replicas", [False, True], ids=["make_fn", "strategy"])
def test_any_order_gives_no_wrong_share_and_few_refusals(in_replicas):
    strategy, outcomes = mirrored(), collections.Counter()

    @settings(max_examples=60 if in_replicas else 300)
    @given(decidable())
    def check(case):
        model, orders = case
        try:
            if in_replicas:
                assert build_in_replicas(strategy, model, orders) == orders[:2]
            else:
                assert build(make_fn, model, orders) == orders
            outcomes["right"] += 1
        except VariableMismatchError:
            outcomes["refused"] += 1

    check()
    assert outcomes["refused"] < 0.1 * outcomes["right"]


@st.composite
def detours(draw):
    """A loop over layers, which one replica calls early. The first may also have extra layers."""
    count = draw(st.integers(1, 5))
    early = draw(st.lists(st.integers(0, count - 1), unique=True))
    caller, before, after = draw(st.tuples(st.integers(0, 1), st.booleans(), st.booleans()))

    def run(kit, replica):
        stack = kit.stack(count, start=1)
        if before and replica == 0:
            probe = kit.layer(0)
            probe(kit.x)
        for label in early * (replica == caller):
            stack[label](kit.x)
        programs.forward(stack, kit.x)
        if after and replica == 0:
            kit.layer(9)(kit.x)

    return run


def test_early_calls_and_extra_layers_give_no_wrong_share_and_no_refusal():
    strategy, outcomes = mirrored(), collections.Counter()

    @settings(max_examples=60)
    @given(detours(), st.sampled_from(["module", "keras"]), st.sampled_from(list(programs.NAMINGS)))
    def check(run, framework, naming):
        outcomes[programs.outcome(strategy, run, framework, naming)] += 1

    check()
    assert outcomes["right"] > 50
    assert (outcomes["wrong"], outcomes["refused"]) == (0, 0)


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
