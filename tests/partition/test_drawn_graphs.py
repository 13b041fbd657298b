"""Partitions drawn graphs, with their gradients."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.partition import comparing, drawn_edges, drawn_graphs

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
        *((x, 0.15) for x in range(203, 205)),
        *(pytest.param(x, 0.15, marks=pytest.mark.soak) for x in range(205, 219)),
    ],
)
def test_drawn_graphs_agree_with_one_device(trace, control):
    first = trace * _GRAPHS_IN_A_TRACE
    check(range(first, first + _GRAPHS_IN_A_TRACE), _SHARES[trace % len(_SHARES)], control)


def edges(seeds, counts, can_fail=False):
    """A partitioned step of such graphs and one device's, each with its state."""
    strategy = support.mirrored(len(counts[0]))
    with strategy.scope():
        states = [drawn_edges.State()]
    states.append(drawn_edges.State())
    step, reference = (
        tf.autograph.experimental.do_not_convert(
            lambda batch, state=state: {
                x: drawn_edges.run(x, batch, state, can_fail) for x in seeds
            }
        )
        for state in states
    )
    step = comparing.partitioned(strategy, step, len(counts) > 1)
    return lambda batch, rows: step(comparing.shares(strategy, batch, rows)), reference, states


@pytest.mark.parametrize(
    "trace", [1, 2, *(pytest.param(x, marks=pytest.mark.soak) for x in range(3, 40))]
)
def test_drawn_edges_agree_with_one_device(trace):
    first, counts = 2 * trace * _GRAPHS_IN_A_TRACE, _SHARES[trace % len(_SHARES)]
    step, reference, _ = edges(range(first, first + 2 * _GRAPHS_IN_A_TRACE), counts)
    for rows in counts:
        batch = tf.constant(comparing.numbers(sum(rows), 4, 2, seed=sum(rows)))
        comparing.assert_agree(step(batch, rows), reference(batch), 1e-3)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(x, marks=pytest.mark.soak) for x in range(3, 20))]
)
def test_drawn_steps_go_on_from_equal_copies_after_they_fail(seed):
    """What a failed step has written is not fixed on one device either."""
    rows = (1, 1, 1, 2)
    step, reference, (mirrored, alone) = edges([seed], [rows], can_fail=True)
    batch = comparing.numbers(5, 4, 2)
    for bad_row in [*range(5)] * 20:
        with pytest.raises(tf.errors.OpError):
            step(np.where(np.arange(5)[:, None, None] == bad_row, np.nan, batch), rows)
        for variable, own in zip(mirrored.changing(), alone.changing()):
            own.assign(variable.values[0])
            assert all(np.array_equal(own, copy) for copy in variable.values)
    comparing.assert_agree(step(batch, rows), reference(tf.constant(batch)), 1e-3)
