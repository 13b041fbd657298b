"""Tells one call of `strategy.run` from another, and finds the graphs that a replica opens."""

from __future__ import annotations

import threading
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.mirrored_run import _MirroredReplicaThread
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph


def current_run() -> Any:
    """An object that the replicas of one `run` share, or None outside a replica's thread."""
    thread = threading.current_thread()
    return thread.coord if isinstance(thread, _MirroredReplicaThread) else None


def nested_graphs() -> list[Any]:
    """The functions, conds and loops that the running replica is tracing, the innermost first."""
    graphs, graph = [], tf.compat.v1.get_default_graph()
    own = getattr(threading.current_thread(), "graph", graph)
    while graph is not own and graph.building_function:
        graphs.append(graph)
        graph = graph.outer_graph
    return graphs


def outermost_function() -> Any:
    """In a replica's trace, the graph that TensorFlow will run as a whole."""
    own = threading.current_thread().graph  # type: ignore[attr-defined]
    return own if own.building_function else nested_graphs()[-1]


def is_loop_body(graph: Any) -> bool:
    return isinstance(graph, WhileBodyFuncGraph)
