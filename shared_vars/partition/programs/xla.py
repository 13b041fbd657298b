"""Decides which ops of a program XLA compiles.

A stage is cut into segments, which XLA and TensorFlow's runtime take in turn. So an op that XLA
cannot take keeps few others from it.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_pieces, xla_kernels
from shared_vars.partition.programs.program import Joint, Program

NO_COMPILER = "XLA has no compiler for these devices"
# XLA draws other numbers than the runtime does, so these are compiled wherever they stand.
_DRAWS = re.compile("Stateless(?!If|While|Case)|Stateful(?!Partitioned)")
# XLA has kernels for these. But it pads their results, which it cannot do across a call.
_SHAPED_BY_DATA = ("DynamicPartition", "NonMaxSuppression", "Unique", "Where")
_CANNOT_CROSS = {
    tf.variant: "a list or an optional",
    tf.string: "a string",
    tf.resource: "a handle",
}


def is_compiled(segment: int) -> bool:
    return segment % 2 == 1


def segments(
    program: Program, times: Mapping[Any, int], draws_only: bool
) -> tuple[dict[Any, int], dict[Any, str]]:
    """Each op's segment in its stage, and the reason for each op that is left to the runtime.

    Args:
        program: A finished program.
        times: The time of each of its live ops and steps, in an order in which they can run.
        draws_only: Whether it is the body of one op of a replica. XLA compiles that op with its
            body, or else is not worth a call in every turn.
    """
    ops = [x for x in times if isinstance(x, tf.Operation) and not _is_given(x)]
    left_out = {op: reason for op in ops if (reason := _refusal(program, op))}
    for op in _on_varying_shapes(program, times, left_out):
        left_out.setdefault(op, "its shapes depend on the data, and each would be compiled anew")
    for op in ops if draws_only else ():
        if not _DRAWS.match(op.type):
            left_out.setdefault(op, "it is inside a cond or a loop")
    for op in (x for x in ops if x.type.endswith(("Case", "If", "While"))):
        # Without this, XLA does not know inside the op how many rows the replica has.
        graph_pieces.mark(op, "_xla_propagate_compile_time_consts")
    links = _links(program, times)
    while True:
        found: dict[Any, int] = {}
        for op in ops:
            earlier = (found.get(x, 0) for x in program.needs(op) if times.get(x) == times[op])
            ready = max(earlier, default=0)
            found[op] = ready + (is_compiled(ready) == (op in left_out))
        places = {op: (times[op], found[op]) for op in ops if op not in left_out}
        cut = [(op, what) for op in places for x, what in links[op] if places.get(x) != places[op]]
        if not cut:
            return found, left_out
        while cut:
            op, what = cut.pop()
            if op in places and op not in left_out:
                left_out[op] = f"{what} would have to enter or leave compiled code"
                cut += links[op]


def _is_given(op: Any) -> bool:
    return op.type in ("Const", "Placeholder")


def _refusal(program: Program, op: Any) -> str | None:
    """Why XLA cannot take an op, whatever is around it."""
    device_type = program.options.device_type
    if not xla_kernels.has_compiler(device_type):
        return NO_COMPILER
    for node in graph_pieces.nodes_run_by(op):
        if not xla_kernels.has_kernel(node, device_type):
            return f"XLA has no kernel for {node.op}, or none for its dtypes"
    if op in program.uses_unmirrored:
        return "it uses a variable or a table that is not mirrored"
    if op.type.startswith(_SHAPED_BY_DATA):
        return "the shape of its result depends on the data"
    if op.type == "EmptyTensorList" and tf.get_static_value(op.inputs[1]) == -1:
        return "its loop has no maximum_iterations"
    is_loop = op.type in ("While", "StatelessWhile")
    if is_loop and not all(y.shape.is_subtype_of(x.shape) for x, y in zip(op.inputs, op.outputs)):
        return "a shape changes from one turn of the loop to the next"
    return None


def _on_varying_shapes(program: Program, nodes: Any, refused: Mapping[Any, str]) -> list[Any]:
    """The ops whose inputs may have new shapes in every step, or are the lengths of such shapes."""

    def is_open(tensor: Any) -> bool:
        return not (tensor.shape.is_fully_defined() or tensor.ref() in program.shaped_by_rows)

    varying = {x.ref() for x in program.inputs if program.parent and is_open(x)}
    lengths: set[Any] = set()
    found: list[Any] = []
    for node in nodes:
        given = [x.ref() for x in node.inputs]
        is_op, is_affected = isinstance(node, tf.Operation), not varying.isdisjoint(given)
        is_refused = node in refused and node not in program.uses_unmirrored
        if is_affected or is_refused or (isinstance(node, Joint) and node.schedules):
            varying.update(x.ref() for x in node.outputs if is_open(x))
        if is_affected and is_op:
            if node.type in ("Shape", "ShapeN", "Size") or not lengths.isdisjoint(given):
                measured = {x.ref() for x in node.outputs if x.dtype.is_integer}
                lengths |= measured
                varying |= measured
            found += [] if _DRAWS.match(node.type) else [node]
    return found


def _links(program: Program, nodes: Any) -> dict[Any, list[tuple[Any, str]]]:
    """For each op, those with which it shares a tensor that cannot cross, and what that is."""
    links = collections.defaultdict(list)
    uses = [
        *((x, node) for node in nodes for x in node.inputs),
        *((x, None) for x in program.outputs),
    ]
    for tensor, user in uses:
        what, kind = _CANNOT_CROSS.get(tensor.dtype), tensor.op.type
        if what and kind != "Const" and (kind, tensor.dtype) != ("Placeholder", tf.resource):
            links[user].append((tensor.op, what))
            links[tensor.op].append((user, what))
    return links
