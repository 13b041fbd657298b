"""Variables, tables, and every other op that has state or an effect."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Split
from shared_vars.partition.programs.nodes import CannotPartition, Node
from shared_vars.partition.programs.program import Joint
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules import indexing, signatures
from shared_vars.partition.rules.signatures import Signature, letters, rule

# With equal inputs, these leave equal copies equal.
_ON_EACH_COPY = (
    *("Assign", "DisableCopyOnRead", "ResourceApply", "ResourceGather", "ResourceScatter"),
    *("ResourceSparseApply", "ResourceStridedSliceAssign", "RngReadAndSkip", "VariableShape"),
    "VarIsInitializedOp",
)
_ATOMIC_SCATTERS = ("ResourceScatterAdd", "ResourceScatterSub")
_TABLE_READS = ("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2")


class Copies(enum.Enum):
    """What a variable's value is, given its copies. A resource that has no copies has None."""

    EQUAL = "any of them"
    SUMMED = "their sum"
    AVERAGED = "their mean"
    FIRST = "the first"
    LOST = "not known, since a cond or a loop chose the resource"


@dataclasses.dataclass(frozen=True)
class HandedOver:
    """Work on all devices' variables that the graph leaves to its caller, as an optimizer's step.

    Attributes:
        devices: For each tensor, the position of the device that needs it.
        run: Is given the whole tensors, and builds the work in the caller's graph.
    """

    devices: Sequence[int]
    run: Callable[[list[Any]], None]


def hand_over(update: HandedOver, tensors: Sequence[Any], handles: Sequence[Any]) -> None:
    """Leaves an op in the graph that stands for `update`. It fails if it is ever run.

    `handles` are those of the variables that the update reads or writes.
    """
    op = tf.raw_ops.Assert(condition=False, data=[*tensors, *handles])
    op.shared_vars_update = update


@rule("Assert")
def _assert(node: Node) -> list[Value]:
    update = getattr(node.op, "shared_vars_update", None)
    if update is None:
        # What it would print is not worth a gather, so it shows this replica's part.
        shown = [
            x.get(x.layout if isinstance(x.layout, Split) else WHOLE, node.need)
            for x in node.inputs[1:]
        ]
        node.program.order(node.copy([node.whole(0), *shown]), (), [None])
        return []
    count = len(update.devices)
    tensors, handles = node.inputs[1 : 1 + count], node.inputs[1 + count :]

    def run(mesh: Any, parts: list[list[Any]]) -> list[list[Any]]:
        update.run([x[device] for x, device in zip(parts, update.devices)])
        return []

    joint = Joint([x.get(WHOLE, Need(node.op, at)) for x, at in zip(tensors, update.devices)], run)
    node.program.add(joint, [])
    node.program.order(joint, (), set(handles))
    return []


@rule("CheckNumerics CheckNumericsV2")
def _check_numerics(node: Node) -> list[Value]:
    value = node.inputs[0]
    layout = value.layout if isinstance(value.layout, Split) else WHOLE
    op = node.copy([value.get(layout, node.need)])
    node.program.order(op, (), [None])
    return [node.result(0, layout, op.outputs[0], Facts(value.dims))]


@rule("ReadVariableOp")
def _read(node: Node) -> list[Value]:
    value = _value_of(node, node.inputs[0])
    return [node.result(0, value.layout, value.forms[value.layout], value.facts)]


def _value_of(node: Node, variable: Value) -> Value:
    program, copies = node.program, _copies(variable)
    dtype = node.attr("dtype") if node.op.type == "ReadVariableOp" else _dtype_in(variable)
    tensor = tf.raw_ops.ReadVariableOp(resource=variable.forms[WHOLE], dtype=dtype)
    program.order(tensor.op, [variable], ())
    if copies is Copies.AVERAGED and dtype.is_floating:
        return Value(program, dtype, Facts(), PARTIAL, tensor / program.share.replicas)
    value = Value(program, dtype, Facts(), PARTIAL if copies is Copies.SUMMED else WHOLE, tensor)
    if copies in (Copies.EQUAL, Copies.SUMMED):
        return value
    program.run_once(tensor.op)
    return node.from_chief(value)


def _dtype_in(variable: Value) -> tf.DType:
    spec: Any = graph_pieces.variable_spec(variable.forms[WHOLE])
    return spec.dtype


def _copies(resource: Value) -> Copies | None:
    if resource.copies is Copies.LOST:
        raise CannotPartition("it uses a variable or a table that a cond or a loop has chosen")
    return resource.copies


def _assign(node: Node, variable: Value, tensor: Any) -> None:
    op = tf.raw_ops.AssignVariableOp(resource=variable.forms[WHOLE], value=tensor)
    node.program.order(op, (), [variable])


@rule("AssignAddVariableOp AssignSubVariableOp AssignVariableOp")
def _write(node: Node) -> list[Value] | None:
    variable, value = node.inputs
    if _copies(variable) is None:
        return None
    layout = PARTIAL if variable.copies is Copies.SUMMED else WHOLE
    op = node.copy([variable.forms[WHOLE], value.get(layout, node.need)])
    node.program.order(op, (), [variable])
    return []


@rule("ResourceGather")
def _gather(node: Node) -> list[Value] | None:
    spec = graph_pieces.variable_spec(node.inputs[0].forms[WHOLE])
    if spec is None or not spec.shape.rank or node.attr("batch_dims"):
        return None
    signature = indexing.lookup(node, spec.shape.rank, 0, 0)
    signature.inputs, signature.dims = ["", signature.inputs[1]], [*node.dims(1), *spec.shape[1:]]
    return _look_up(node, signature)


@rule("LookupTableFindV2")
def _find(node: Node) -> list[Value] | None:
    """A table's keys or values can be vectors. Then the result has another shape than the keys."""
    labels, shape = letters(node.rank(1)), node.op.outputs[0].shape
    is_plain = node.rank(2) == 0 and shape.rank == len(labels)
    return _look_up(node, Signature(["", labels], [labels])) if is_plain else None


def _look_up(node: Node, signature: Signature) -> list[Value] | None:
    """Each replica looks up its own keys, which are input 1."""
    resource, keys = node.inputs[:2]
    if not isinstance(keys.layout, Split) or _copies(resource) not in (None, Copies.EQUAL):
        return None
    (value,) = signatures.apply(node, signature)
    node.program.order(value.forms[value.layout].op, [resource], ())
    return [value]


def _copy_rows_from_first(node: Node, variable: Value) -> None:
    """After a scatter that GPUs round in no fixed way, all copies take the first one's rows."""
    program, handle, indices = node.program, variable.forms[WHOLE], node.whole(1)
    rows = tf.raw_ops.ResourceGather(resource=handle, indices=indices, dtype=_dtype_in(variable))
    program.run_once(rows.op)
    program.order(rows.op, [variable], ())
    value = node.from_chief(Value(program, rows.dtype, Facts(), WHOLE, rows))
    op = tf.raw_ops.ResourceScatterUpdate(
        resource=handle, indices=indices, updates=value.forms[WHOLE]
    )
    program.order(op, (), [variable])


def run_with_state(node: Node) -> list[Value]:
    """Runs any op that has state as one device would: once, or else alike on every copy."""
    program, kind = node.program, node.op.type
    pairs = [(x, t) for x, t in zip(node.inputs, node.op.inputs) if x.dtype == tf.resource]
    writes = {x for x, t in pairs if kind not in _TABLE_READS and func_graphs.writes(node.op, t)}
    resources = list(dict.fromkeys(x for x, _ in pairs))
    uneven = [x for x in resources if _copies(x) not in (None, Copies.EQUAL)]
    for variable in uneven:
        _assign(node, variable, _value_of(node, variable).get(WHOLE, node.need))
    everywhere = (
        bool(resources) and all(x.copies for x in resources) and kind.startswith(_ON_EACH_COPY)
    )
    if everywhere:
        op = node.copy([x.get(WHOLE, Need(node.op, lacks_rule=True)) for x in node.inputs])
        results = [node.result(at, WHOLE, x) for at, x in enumerate(op.outputs)]
    else:
        results = [node.from_chief(x) for x in node.run_whole(once=True)]
        op = node.copied
    # A resource that the graph makes may be one that it has another handle to.
    is_unknown = not resources or any(x.origin is not None for x in resources)
    if kind in func_graphs.UNORDERED_RANDOM_OPS:
        return results
    program.order(op, set(resources) - writes, writes | ({None} if is_unknown else set()))
    if everywhere and program.options.device_type == "GPU" and kind in _ATOMIC_SCATTERS:
        _copy_rows_from_first(node, resources[0])
    for variable in resources:
        is_stale = not everywhere and variable.copies and variable in writes
        if is_stale or variable.copies is Copies.SUMMED:
            tensor = tf.raw_ops.ReadVariableOp(
                resource=variable.forms[WHOLE], dtype=_dtype_in(variable)
            )
            program.order(tensor.op, [variable], ())
            value = Value(program, tensor.dtype, Facts(), WHOLE, tensor)
            if is_stale:
                program.run_once(tensor.op)
                value = node.from_chief(value)
            layout = PARTIAL if variable.copies is Copies.SUMMED else WHOLE
            _assign(node, variable, value.get(layout, node.need))
    return results
