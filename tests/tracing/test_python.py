"""A step's Python runs for every replica, unless the strategy has `trace_once=True`."""

import pytest
import tensorflow as tf

from tests.support import mirrored
from tests.tracing.programs import REPLICAS, compare, shares


@pytest.mark.quick
@pytest.mark.parametrize(
    "options, calls", [({}, REPLICAS), ({"trace_once": None}, REPLICAS), ({"trace_once": True}, 1)]
)
def test_how_often_python_runs(options, calls):
    strategy, seen = mirrored(REPLICAS, **options), []
    tf.function(lambda x: strategy.run(seen.append, (x,)))(shares(strategy))
    assert len(seen) == calls


def test_tensors_can_leave_through_python_state():
    strategy, kept = mirrored(REPLICAS), []

    @tf.function
    def run(x):
        strategy.run(lambda x: kept.append(tf.reduce_sum(x)), (x,))
        return tf.stack(kept)

    assert run(shares(strategy)).numpy().tolist() == [10, 50, 90]


def test_autograph_converts_a_shared_step():
    def step(x):
        while tf.reduce_sum(x) < 60:
            x *= 2
        return x if x[0, 0] > 10 else -x

    run = compare(lambda strategy: step)
    assert (run.reason, run.traces) == (None, 1)
