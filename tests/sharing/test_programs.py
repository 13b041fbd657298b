"""Replicas that take different routes to the same layers, and what the end of a run checks."""

import keras
import pytest
import tensorflow as tf

from shared_vars import VariableMismatchError
from tests.sharing import programs
from tests.sharing.programs import FRAMEWORKS, NAMINGS, PROGRAMS, Gain, outcome
from tests.sharing.test_matching import towers, value
from tests.support import each_replica, mirrored

# The evidence conflicts in these, so an error will do. TensorFlow gives them wrong variables.
MAY_BE_REFUSED = {
    programs.each_replica_warms_up_another_layer,
    programs.extra_layer_in_a_growing_list,
}


@pytest.fixture(scope="module")
def strategy():
    return mirrored()


@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_a_valid_program_gets_the_right_variables(strategy, run):
    cases = [(framework, "unnamed") for framework in FRAMEWORKS]
    cases += [("keras", "numbered"), ("module", "numbered"), ("module", "named")]
    allowed = {"right", "refused"} if run in MAY_BE_REFUSED else {"right"}
    outcomes = {case: outcome(strategy, run, *case) for case in cases}
    assert {case: result for case, result in outcomes.items() if result not in allowed} == {}


@pytest.mark.gpu_subset
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("run", [PROGRAMS[0], programs.early_call_of_a_models_part])
def test_a_traced_program_gets_the_right_variables(strategy, run, framework):
    assert outcome(strategy, run, framework, "unnamed", traced=True) == "right"


@pytest.mark.quick
@pytest.mark.parametrize("naming", NAMINGS)
def test_tensorflows_strategy_shows_that_an_outcome_can_be_wrong(strategy, naming):
    theirs = tf.distribute.MirroredStrategy(strategy.extended.worker_devices)
    assert outcome(theirs, programs.opposite_orders, "keras", naming) == "wrong"
    assert outcome(strategy, programs.opposite_orders, "keras", naming) == "right"


def early_call(device):
    first = [value(0.0, "w_0")] if device == 0 else []
    return first + [value(float(i), f"w_{i}") for i in range(len(first), 3)]


def test_only_a_run_can_accept_an_early_call():
    assert each_replica(early_call, 3) == [[0.0, 1.0, 2.0]] * 3
    with pytest.raises(VariableMismatchError, match="ambiguous"):
        towers(early_call)


def test_an_extra_layer_that_looked_like_an_early_call_is_refused_at_the_end():
    finished = []

    def step(replica):
        if replica == 0:
            keras.layers.Dense(1)(tf.ones([1, 1]))
        for _ in range(2):
            keras.layers.Dense(1)(tf.ones([1, 1]))
        finished.append(replica)

    with pytest.raises(VariableMismatchError, match="never asked for 'dense_2/kernel'"):
        each_replica(step)
    assert finished == [0, 1]


def test_swapped_helpers_do_not_pass_for_an_early_call():
    def encoder(name):
        return value(1.0, name)

    def decoder(name):
        return value(2.0, name)

    def step(replica):
        return [decoder("w"), encoder("w_1")] if replica else [encoder("w"), decoder("w_1")]

    with pytest.raises(VariableMismatchError, match="ambiguous"):
        each_replica(step)


def two_lines(*names):
    a = value(1.0, names[0])
    return [a, *(value(2.0, name) for name in names[1:])]


def test_overlapping_counters_are_accepted_if_the_lines_agree():
    assert each_replica(lambda r: two_lines(f"w_{r}", f"w_{r + 1}")) == [[1.0, 2.0]] * 2


@pytest.mark.parametrize(
    ("second", "message"), [(("w_2", "w_1"), "ambiguous"), (("w_2",), "never asked for 'w_2'")]
)
def test_swapped_or_skipped_names_do_not_pass_for_overlapping_counters(second, message):
    with pytest.raises(VariableMismatchError, match=message):
        each_replica(lambda r: two_lines(*(second if r else ("w_1", "w_2"))))


def test_layers_swapped_between_two_lines_are_refused():
    def step(replica):
        stack = [Gain(), Gain()]
        stack[replica](0)
        stack[1 - replica](0)

    with pytest.raises(VariableMismatchError, match="ambiguous"):
        each_replica(step)
