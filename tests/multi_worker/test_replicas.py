"""check_replicas across workers."""

import math

import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.support import error_of
from tests.support import DEVICE_TYPE

FIRST, SECOND, THIRD = (f"/job:worker/task:{task}/{DEVICE_TYPE}:0" for task in range(3))


def worker(rank, ours):
    library = shared_vars if ours else tf.distribute
    strategy = library.MultiWorkerMirroredStrategy()
    with strategy.scope():
        variables = [tf.Variable(tf.ones(1001), name=f"v{index}") for index in range(30)]
        count = tf.Variable(3, dtype=tf.int64, name="count")
        local = tf.Variable(0.0, synchronization=tf.VariableSynchronization.ON_READ, name="local")
    own = tf.Variable(float(rank), name="own")
    everything = [*variables, count, local, own]

    def drift():
        local.assign(float(rank))
        if rank == 2:
            variables[4].assign(tf.ones(1001) + tf.one_hot(1000, 1001) / 4)
        if rank == 0:
            count.assign(5)
        if rank == 1:
            variables[7].assign(tf.fill([1001], math.nan))

    before = shared_vars.check_replicas(everything)
    strategy.run(drift)
    return {
        "before": before,
        "after": shared_vars.check_replicas(everything),
        "unequal": error_of(lambda: shared_vars.check_replicas(variables[: 2 + (rank == 1)])),
    }


@pytest.fixture(scope="module", params=[True, False], ids=["ours", "tensorflow's"])
def results(request, run_cluster):
    return run_cluster(worker, size=3, ours=request.param)


def test_copies_that_agree_pass(results):
    for report in (result["before"] for result in results):
        assert (report.findings, report.checked, report.skipped) == ((), 32, ("local",))


def test_every_worker_learns_which_copies_differ_and_by_how_much(results):
    for report in (result["after"] for result in results):
        assert [(f.name, f.reference, f.differences, f.not_finite) for f in report.findings] == [
            ("v4", FIRST, {THIRD: 0.25}, {}),
            ("v7", FIRST, {SECOND: math.inf}, {SECOND: 1001}),
            ("count", FIRST, {SECOND: 2, THIRD: 2}, {}),
        ]


def test_workers_must_pass_the_same_variables(results):
    for kind, message in (result["unequal"] for result in results):
        assert kind == "ValueError"
        assert "worker 0 has 2, worker 1 has 3, worker 2 has 2" in message
