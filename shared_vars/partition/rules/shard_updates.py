"""The raw ops with which legacy optimizers update a variable, run on each of its shards."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.program import Joint
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.gathering import Anchor, ByDevice

_DENSE = ("ResourceApply", "AssignAddVariableOp", "AssignSubVariableOp")
_BY_ROWS = ("ResourceSparseApply", "ResourceScatter")


def update(node: Node) -> list[Value] | None:
    """None unless the op works element by element, on variables that are all cut alike."""
    kind, definition = node.op.type, node.op.op_def
    inputs = dict(zip((x.name for x in definition.input_arg), node.inputs))
    anchors = {name: x for name, x in inputs.items() if isinstance(x, Anchor)}
    others = {name: x for name, x in inputs.items() if name not in anchors}
    cut, *other_cuts = {x.variable.cut for x in anchors.values()}
    is_known = kind.startswith((*_DENSE, *_BY_ROWS)) and "ScatterNd" not in kind
    if not is_known or other_cuts or any(x.dtype == tf.resource for x in others.values()):
        return None
    options = {x.name: node.attr(x.name) for x in definition.attr if x.type != "type"}

    def run(mesh: Any, tensors: ByDevice) -> ByDevice:
        for at, device in enumerate(mesh.devices):
            own = {name: x[at] for name, x in zip(others, tensors)}
            name = next(x for x in ("grad", "delta", "updates", "value") if x in own)
            with tf.device(device):
                if "indices" in own:
                    row = tf.constant(cut.shape[1:], tf.int32)
                    shape = tf.concat([tf.shape(own["indices"]), row], 0)
                    values = tf.reshape(tf.broadcast_to(own[name], shape), [-1, *cut.shape[1:]])
                    rows = cut.split(tf.IndexedSlices(values, tf.reshape(own["indices"], [-1])))[at]
                    own.update({name: rows.values, "indices": rows.indices})
                else:
                    own[name] = cut.split(own[name])[at]
                handles = {name: x.variable.shards[at].handle for name, x in anchors.items()}
                getattr(tf.raw_ops, kind)(**handles, **own, **options)
        return []

    joint = Joint([node.whole(list(inputs).index(name)) for name in others], run)
    node.program.add(joint, [])
    node.program.order(joint, (), list(anchors.values()))
    return []
