"""Walks through a one-device graph, and builds what the replicas run in its place."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces
from shared_vars.partition import updates
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import WHOLE, Split
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.program import Program
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import RULES, containers, integers, signatures, state, weights


def walk(
    program: Program, graph: Any, arguments: Sequence[Value], wanted: Collection[int]
) -> list[Any]:
    """Partitions `graph` into `program`, and returns its outputs. Those not `wanted` are None."""
    values = {id(tensor): value for tensor, value in zip(graph.inputs, arguments)}
    outputs = [graph.outputs[at] for at in wanted]
    ops = _in_order(graph, [*(x.op for x in outputs), *graph.control_outputs])
    inputs = [op.inputs for op in ops]
    used = {id(x) for tensors in (outputs, *inputs) for x in tensors}
    with program.building():
        for op, tensors in zip(ops, inputs):
            if op.type == "Placeholder" and id(op.outputs[0]) in values:
                continue
            needed = [at for at, x in enumerate(op.outputs) if id(x) in used]
            program.start_on(op)
            node = Node(op, [values[id(x)] for x in tensors], program, needed, walk)
            values.update(zip(map(id, op.outputs), _partition(node)))
            # TensorFlow leaves a control dependency off an op if one of its inputs has it.
            constants = [x.op for x in tensors if x.op.type == "Const"]
            if awaited := [x for each in (op, *constants) for x in each.control_inputs]:
                _hold_back(node, awaited, values)
    return [values[id(x)] if at in wanted else None for at, x in enumerate(graph.outputs)]


def _hold_back(node: Node, awaited: list[Any], values: dict[int, Value]) -> None:
    """Gradients use control dependencies to put work off, so that its results need not be kept."""
    op, program = node.op, node.program
    earlier = [values.get(id(x.outputs[0])) for x in awaited if x.outputs]
    for result in filter(None, (values.get(id(x)) for x in op.outputs)):
        if result.origin is node and isinstance(result.layout, Split):
            program.held_back[result.forms[result.layout].op] = list(filter(None, earlier))


def _partition(node: Node) -> Sequence[Value]:
    if (update := updates.update_of(node.op)) is not None:
        updates.partition(node, update)
        return []
    if (from_shards := weights.partition(node)) is not None:
        return from_shards
    entries = integers.evaluate(node)
    if entries is not None and all(isinstance(x, int) for array in entries for x in array.flat):
        return [node.result(at, WHOLE, None, Facts(x.shape, x)) for at, x in enumerate(entries)]
    results = _by_rule(node)
    for value, array in zip(results, entries or ()):
        if value.layout is WHOLE:
            value.facts = dataclasses.replace(value.facts, entries=array)
    return results


def _by_rule(node: Node) -> Sequence[Value]:
    kind = node.op.type
    rule = RULES.get(kind)
    if kind in ("AddN", "ZerosLike") and node.inputs[0].dtype == tf.variant:
        rule = containers.container_op
    if rule is None and (body := graph_pieces.body_called_by_type(node.op)):
        return walk(node.program, body, node.inputs, node.wanted)
    try:
        found = rule and rule(node)
    except Unknown:
        found = None
    if isinstance(found, signatures.Signature):
        return signatures.apply(node, found)
    if found is not None:
        return found
    if func_graphs.is_stateful(node.op) or kind.startswith(("EagerPyFunc", "PyFunc")):
        return state.run_with_state(node)
    return node.run_whole()


def _in_order(graph: Any, roots: Sequence[Any]) -> list[Any]:
    """The ops that `roots` need, in the order in which they were made.

    The exception is an input that a loop's gradient has added to the loop, which moves up.
    """
    needs: dict[Any, list[Any]] = {}
    unseen = list(roots)
    while unseen:
        op = unseen.pop()
        if op not in needs:
            needs[op] = [*(x.op for x in op.inputs), *op.control_inputs]
            unseen += needs[op]
    done: dict[Any, None] = {}
    stack = [op for op in reversed(graph.get_operations()) if op in needs]
    while stack:
        waiting = [x for x in needs[stack[-1]] if x not in done]
        if waiting:
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)
