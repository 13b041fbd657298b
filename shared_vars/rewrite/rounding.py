"""Keeps Grappler's arithmetic as it is for the unmerged graph.

Grappler turns a tree of additions into one sum whose terms are sorted by node name, and factors
`v*a + v*b` once it sees that both `v` are one tensor. Either changes how floats round. So a value
that may become a term of a sum must keep its name, and repeated reads must stay distinct tensors.
The kernel of such a sum also starts from the first term whose buffer nothing else holds, so a term
of it must not share its buffer either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow as tf

from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite.graph_view import GraphView, producer
from shared_vars.rewrite.handle_analysis import Scope

# Name prefixes of the ops that Grappler never replaces with one of their inputs.
_NEVER_BYPASSED = (
    *("Assign", "BatchMatMul", "BiasAdd", "Conv", "DepthwiseConv", "Einsum", "FusedBatchNorm"),
    "MatMul",
)
# A constant input of these never becomes a term of a sum: Grappler replaces the op with its other
# input at most, or folds it into a constant that has the op's name.
_HIDE_CONSTANTS = (*_NEVER_BYPASSED, "Cast", "Fill", "Maximum", "Minimum", "Mul", "Pow", "RealDiv")
_ADDITIONS = ("Add", "AddV2")


def rounds(dtype: int) -> bool:
    return bool(tf.as_dtype(dtype).is_floating or tf.as_dtype(dtype).is_complex)


def read_may_be_summed(view: GraphView, read: NodeDef) -> bool:
    def hides_value(node: NodeDef) -> bool:
        converts = node.op == "Cast" and node.attr["SrcT"].type != node.attr["DstT"].type
        return converts or node.op.startswith(_NEVER_BYPASSED)

    return _may_be_summed(view, read, hides_value)


def constant_may_be_summed(view: GraphView, constant: NodeDef) -> bool:
    return _may_be_summed(view, constant, lambda node: node.op.startswith(_HIDE_CONSTANTS))


def read_may_be_in_long_sum(scope: Scope, read: NodeDef, *, nested: bool) -> bool:
    """Whether it may be one of three or more terms. Two give the same sum in either order."""
    view = scope.view

    def may_add(node: NodeDef | None) -> bool:
        if node is None:  # An argument or a result: the caller may add it, if there is one.
            return nested
        return node.op in (*_ADDITIONS, "AddN") or node.name in scope.callers

    def is_long(user: NodeDef | None) -> bool:
        if user is None or user.op not in _ADDITIONS:
            return may_add(user)
        terms = (_source(view, tensor) for tensor in view.data[user.name])
        return any(map(may_add, [*terms, *_users(view, user)]))

    return rounds(read.attr["dtype"].type) and any(map(is_long, _users(view, read)))


def _may_be_summed(
    view: GraphView, source: NodeDef, hides_value: Callable[[NodeDef], bool]
) -> bool:
    users = _users(view, source) if rounds(source.attr["dtype"].type) else ()
    return any(user is None or not hides_value(user) for user in users)


def _users(view: GraphView, source: NodeDef) -> Iterator[NodeDef | None]:
    """The nodes that take a value, past any Identity. None stands for a function's result."""
    same_value = [source.name]
    for name in same_value:
        if name in view.returned:
            yield None
        for consumer in map(view.nodes.__getitem__, view.consumers[name]):
            if consumer.op == "Identity":
                same_value.append(consumer.name)
            else:
                yield consumer


def _source(view: GraphView, tensor: str) -> NodeDef | None:
    """The node that makes a value, before any Identity. None stands for an argument."""
    node = view.nodes.get(producer(tensor))
    while node is not None and node.op == "Identity":
        node = view.nodes.get(producer(node.input[0]))
    return node
