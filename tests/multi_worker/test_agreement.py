"""Workers that build different models are all told where."""

import time

import keras
import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.support import error_of


def head(units):
    layers = [keras.layers.Dense(3, name="body"), keras.layers.Dense(units, name="head")]
    keras.Sequential([keras.Input((4,)), *layers], name="net")


def in_traced_run(strategy, size):
    made = []

    def replica():
        if not made:
            made.append(tf.Variable(lambda: tf.zeros(size), name="lazy"))

    tf.function(lambda: strategy.run(replica))()


def in_order(names):
    for name in names:
        tf.Variable(0.0, name=name)


# Each takes the strategy and whether this is the odd worker. Then come the two sides' words.
CASES = {
    "shape": (
        lambda _, odd: head(12 if odd else 10),
        "head/kernel' with shape (3, 10) and dtype float32, at test_agreement.py",
        "head/kernel' with shape (3, 12) and dtype float32, at test_agreement.py",
    ),
    "same size": (
        lambda _, odd: tf.Variable(tf.zeros((2, 3) if odd else (3, 2)), name="w"),
        "'w' with shape (3, 2) and dtype float32",
        "'w' with shape (2, 3) and dtype float32",
    ),
    "dtype": (
        lambda _, odd: tf.Variable(1, dtype=tf.int32 if odd else tf.float32, name="w"),
        "'w' with shape () and dtype float32",
        "'w' with shape () and dtype int32",
    ),
    "order": (lambda _, odd: in_order("ba" if odd else "ab"), "'a' with", "'b' with"),
    "trainable": (
        lambda _, odd: tf.Variable(0.0, trainable=not odd),
        "trainable True",
        "trainable False",
    ),
    "aggregation": (
        lambda _, odd: tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM if odd else None),
        "aggregation NONE",
        "aggregation SUM",
    ),
    "long name": (
        lambda _, odd: tf.Variable(0.0, name="x" * 900 if odd else "w"),
        "'w' with",
        f"'{'x' * 900}' with",
    ),
    "eager run": (
        lambda strategy, odd: strategy.run(lambda: tf.Variable(tf.zeros(2 + odd), name="w")),
        "'w' with shape (2,)",
        "'w' with shape (3,)",
    ),
    "traced run": (
        lambda strategy, odd: in_traced_run(strategy, 2 + odd),
        "lazy' with shape (2,)",
        "lazy' with shape (3,)",
    ),
}
WORKERS = ["chief", "worker 0", "worker 1"]
ODD_RANKS = [0, 2]


def worker(rank):
    time.sleep([0.5, 0, 1][rank])  # One worker arrives before the chief, and one after it.
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    results = {}

    def error_in_scope(build, *arguments):
        def call():
            with strategy.scope():
                build(*arguments)

        return error_of(call)

    results["second"] = error_in_scope(lambda: [tf.Variable(tf.zeros(n)) for n in (1, 1 + rank, 1)])
    for odd in ODD_RANKS:
        for name, (build, *_) in CASES.items():
            results[name, odd] = error_in_scope(build, strategy, rank == odd)

    with strategy.scope():
        # Each worker first uses a variable at another point, and in another way.
        made = []
        for number in range(4):
            made.append(tf.Variable(10.0 * rank + number))
            if number == rank:
                uses = [
                    made[-1].numpy,
                    lambda: made[-1].assign_add(0.0),
                    tf.function(made[-1].value),
                ]
                results["first use"] = float(uses[rank]())
    results["made"] = [variable.numpy() for variable in made]

    with strategy.scope():
        with tf.name_scope("outer" if rank else ""):
            harmless = tf.Variable(lambda: 7.0 + rank, name=f"dense_{rank}/w")
        results["harmless"] = harmless.numpy()

    calls = [lambda: shared_vars.check_replicas(harmless), lambda: tf.Variable(0, name="extra")]
    results["out of step"] = error_in_scope(calls[rank == 1])
    return results


@pytest.fixture(scope="module")
def results(run_cluster):
    return run_cluster(worker, size=3, chief=True)


@pytest.mark.parametrize("odd", ODD_RANKS)
@pytest.mark.parametrize("case", CASES)
def test_every_worker_is_told_both_sides(results, case, odd):
    _, usual, unusual = CASES[case]
    others = ", ".join(name for rank, name in enumerate(WORKERS) if rank != odd)
    for result in results:
        kind, message = result[case, odd]
        assert kind == "VariableMismatchError"
        sides = dict(line.strip().split(": ", 1) for line in message.splitlines() if ": '" in line)
        assert sides.keys() == {others, WORKERS[odd]}
        assert usual in sides[others]
        assert unusual in sides[WORKERS[odd]]


def test_the_error_numbers_the_variable_and_is_the_same_everywhere(results):
    (error,) = {result["second"] for result in results}
    assert error[1].startswith("The workers' models first differ at variable 2, in its shape.")
    assert all(f"shape ({size},)" in error[1] for size in (1, 2, 3))


def test_counters_and_outer_scopes_may_differ_and_errors_leave_the_cluster_usable(results):
    assert [result["harmless"] for result in results] == [7.0] * 3


def test_a_variable_has_the_chiefs_value_whenever_it_is_first_used(results):
    assert [result["first use"] for result in results] == [0.0, 1.0, 2.0]
    assert [result["made"] for result in results] == [[0.0, 1.0, 2.0, 3.0]] * 3


def test_workers_at_different_calls_are_told_what_each_is_doing(results):
    for kind, message in (result["out of step"] for result in results):
        assert kind == "UnavailableError"
        assert "chief is in check_replicas" in message
        assert "worker 0 is making variable" in message
        assert "'extra' with shape () and dtype int32" in message
