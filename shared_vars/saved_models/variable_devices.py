"""Asks a Session where it has put a model's variables."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf.saved_model_internals import MetaGraphDef
from shared_vars.rewrite import HANDLES_OP, device_label, made_by


def in_session(session: Any, source: MetaGraphDef) -> dict[str, str]:
    """Each variable's device by its shared name, in a session on `source` or on its merged copy."""
    names = [x.name for x in source.graph_def.node if x.op == "VarHandleOp" and not x.input]
    trace = tf.compat.v1.RunMetadata()
    options = tf.compat.v1.RunOptions(output_partition_graphs=True)
    session.run(names, options=options, run_metadata=trace)
    nodes = (node for graph in trace.partition_graphs for node in graph.node)
    return {
        variable.shared_name: device_label(variable.device)
        for node in nodes
        if node.op in ("VarHandleOp", HANDLES_OP)
        for variable in made_by(node)
    }
