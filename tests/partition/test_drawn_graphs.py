"""Partitions drawn graphs, with their gradients."""

import pytest
import tensorflow as tf

from tests import support
from tests.partition import comparing, drawn_graphs

_GRAPHS_IN_A_TRACE = 10
# Each entry has the shares of the batches that one trace is run on. Several leave the rows open.
_SHARES = [
    [(2, 2)],
    [(3, 0, 1)],
    [(2, 3, 3), (0, 2, 2), (0, 1, 0), (3, 1, 1)],
    [(4, 4), (1, 1)],
]


def _step(seeds, variable, control):
    def step(batch):
        return {seed: drawn_graphs.run(seed, batch, variable, control) for seed in seeds}

    return tf.autograph.experimental.do_not_convert(step)


def check(seeds, counts, control):
    strategy, open_rows = support.mirrored(len(counts[0])), len(counts) > 1
    with strategy.scope():
        variable = tf.Variable(0.0)
    step = comparing.partitioned(strategy, _step(seeds, variable, control), open_rows)
    reference = _step(seeds, tf.Variable(0.0), control)
    for rows in counts:
        batch = tf.constant(comparing.numbers(sum(rows), 4, 2, seed=sum(rows)))
        comparing.assert_agree(
            step(comparing.shares(strategy, batch, rows)), reference(batch), 1e-3
        )


@pytest.mark.parametrize(
    ("trace", "control"),
    [
        *((x, 0.02) for x in range(20)),
        *(pytest.param(x, 0.02, marks=pytest.mark.soak) for x in range(20, 45)),
        *(pytest.param(x, 0.15, marks=pytest.mark.soak) for x in range(203, 219)),
    ],
)
def test_drawn_graphs_agree_with_one_device(trace, control):
    first = trace * _GRAPHS_IN_A_TRACE
    check(range(first, first + _GRAPHS_IN_A_TRACE), _SHARES[trace % len(_SHARES)], control)
