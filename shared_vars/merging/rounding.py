"""Keeps Grappler's arithmetic as it is for the unmerged graph.

Grappler turns a tree of additions into one sum whose terms are sorted by node name, and factors
`v*a + v*b` once it sees that both `v` are one tensor. Either changes how floats round. So a value
that may become a term of a sum must keep its name, and equal reads must stay apart in its eyes.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from shared_vars._tf.protos import NodeDef
from shared_vars.merging.body import Body

# Ops that Grappler never simplifies to one of their inputs, by the start of their names.
_OPAQUE = (
    *("Assign", "BatchMatMul", "BiasAdd", "Conv", "DepthwiseConv", "Einsum", "FusedBatchNorm"),
    "MatMul",
)
# It simplifies these to their other input at most, or folds them under their own name.
_OPAQUE_TO_CONSTANTS = (*_OPAQUE, "Cast", "Fill", "Maximum", "Minimum", "Mul", "Pow", "RealDiv")


def rounds(dtype: int) -> bool:
    return bool(tf.as_dtype(dtype).is_floating or tf.as_dtype(dtype).is_complex)


def read_may_be_summed(body: Body, read: NodeDef) -> bool:
    def opaque(node: NodeDef) -> bool:
        converts = node.op == "Cast" and node.attr["SrcT"].type != node.attr["DstT"].type
        return converts or node.op.startswith(_OPAQUE)

    return _may_be_summed(body, read, opaque)


def constant_may_be_summed(body: Body, constant: NodeDef) -> bool:
    return _may_be_summed(body, constant, lambda node: node.op.startswith(_OPAQUE_TO_CONSTANTS))


def _may_be_summed(body: Body, source: NodeDef, opaque: Callable[[NodeDef], bool]) -> bool:
    carriers = [source.name] if rounds(source.attr["dtype"].type) else []
    for name in carriers:
        if name in body.returned:
            return True
        for consumer in map(body.nodes.__getitem__, body.consumers[name]):
            if consumer.op == "Identity":
                carriers.append(consumer.name)
            elif not opaque(consumer):
                return True
    return False
