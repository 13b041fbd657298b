"""Finds the ops whose state lives in their kernel, such as a seeded op's place in its stream.

Each copy of a function gets kernels of its own. If a copy and its original both ran, each would
start from the first state, and random numbers would repeat.
"""

from __future__ import annotations

import tensorflow as tf

from shared_vars._tf import kernels
from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite.graph_view import GraphView, Library, reached

# Name prefixes of the ops that are marked stateful but remember nothing between runs.
_WITHOUT_KERNEL_STATE = (
    "Assert",
    "CheckNumerics",
    "Collective",
    "EagerPyFunc",
    "Nccl",
    "PrintV2",
    "PyFunc",
)


def op_with_state(function: GraphView, library: Library) -> str | None:
    """An op of a function, at any depth, whose kernel may remember its earlier runs."""
    nodes = (node for _, node in reached(function, function.live, library))
    return next((node.op for node in nodes if _may_have_state(node)), None)


def is_unseeded(node: NodeDef) -> bool:
    """Whether it is a random op that draws other numbers in every kernel."""
    op = kernels.op_def(node.op)
    if op is None or not any(attr.name == "seed" for attr in op.attr):
        return False
    return not any(node.attr[key].i for key in ("seed", "seed2") if key in node.attr)


def _may_have_state(node: NodeDef) -> bool:
    op = kernels.op_def(node.op)
    if (
        op is None
        or not op.is_stateful
        or node.op.startswith(_WITHOUT_KERNEL_STATE)
        or is_unseeded(node)
    ):
        return False
    # The state of these two kinds is in the resource or the function that they are given.
    takes_resource = any(x.type == tf.resource.as_datatype_enum for x in op.input_arg)
    takes_function = any(attr.type in ("func", "list(func)") for attr in op.attr)
    return not (takes_resource or takes_function)
