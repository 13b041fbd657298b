"""Runs a function on one device and partitioned, and compares what comes out."""

import numpy as np
import tensorflow as tf

from shared_vars import partition


class _WithOpenRows(partition.Partitioned):
    """Even its first trace is made for any number of rows."""

    def _choose(self, arguments, message, open_rows=False):
        return super()._choose(arguments, message, True)


def partitioned(strategy, fn, open_rows=False, **options):
    kind = _WithOpenRows if open_rows else partition.Partitioned
    return kind(strategy, fn, lambda tensors: None, **options)


def on_one_device(fn, like, open_rows=False):
    """`fn` traced with no strategy, for an array such as `like`."""
    shape = (None, *like.shape[1:]) if open_rows else like.shape
    return tf.function(fn, autograph=False).get_concrete_function(tf.TensorSpec(shape, like.dtype))


def shares(strategy, batch, counts):
    """The batch as a distributed value, with these numbers of rows."""
    parts = tf.split(batch, list(counts))
    return strategy.experimental_distribute_values_from_function(
        lambda context: parts[context.replica_id_in_sync_group]
    )


def numbers(rows, *shape, seed=0):
    """Odd sixteenths of mixed sign, which float32 adds exactly in any order."""
    drawn = np.random.default_rng(seed).integers(-16, 16, (rows, *shape))
    return ((2 * drawn + 1) / 16).astype(np.float32)


def exchanges(strategy):
    """What crosses between the replicas in the latest trace, apart from its results."""
    return [x for x in strategy.tracing_report().runs[-1].exchanges if x.op != "result"]


def gathers(strategy):
    """The types of op that something was gathered for."""
    return sorted({x.op for x in exchanges(strategy) if x.kind == "gather"})


def assert_agree(got, expected, tolerance=1e-4):
    """Compares two dicts of nested tensors, and names the keys under which they differ."""
    tf.nest.assert_same_structure(got, expected, check_types=False)
    wrong = [
        key
        for key in expected
        if not all(
            _agree(np.asarray(a), np.asarray(b), tolerance)
            for a, b in zip(tf.nest.flatten(got[key]), tf.nest.flatten(expected[key]))
        )
    ]
    assert not wrong, f"{wrong} differ. The first is {got[wrong[0]]}, not {expected[wrong[0]]}"


def _agree(a, b, tolerance):
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.dtype.kind not in "fc":
        return np.array_equal(a, b)
    scale = np.abs(b[np.isfinite(b)]).max(initial=1)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def op_types(graph):
    """Those of a graph, and of all that it calls."""
    graph = graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return {node.op for body in bodies for node in body}
