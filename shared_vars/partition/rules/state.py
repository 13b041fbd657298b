"""Variables, tables, and every other op that has state or an effect."""

from __future__ import annotations

import enum
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Split
from shared_vars.partition.programs.nodes import CannotPartition, Node
from shared_vars.partition.programs.program import ANY, Program
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules import indexing, signatures
from shared_vars.partition.rules.signatures import Signature, letters, rule

# With equal inputs, these leave equal copies equal.
_ON_EACH_COPY = (
    *("Assign", "DisableCopyOnRead", "ResourceApply", "ResourceGather"),
    *("ResourceStridedSliceAssign", "RngReadAndSkip", "VariableShape", "VarIsInitializedOp"),
)
# These change only the places that their input "indices" names. If it names one twice, the writes
# race, on CPUs too. So they run on the first copy, and the others take its values of those places.
_BY_INDEX = ("ResourceScatter", "ResourceSparseApply")
_TABLE_READS = ("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2")


class Copies(enum.Enum):
    """What a variable's value is, given its copies. A resource that has no copies has None."""

    EQUAL = "any of them"
    SUMMED = "their sum"
    AVERAGED = "their mean"
    FIRST = "the first"
    LOST = "not known, since a cond or a loop chose the resource"


@rule("Assert")
def _assert(node: Node) -> list[Value]:
    # What it would print is not worth a gather, so it shows this replica's share.
    shown = [
        x.get(x.layout if isinstance(x.layout, Split) else WHOLE, node.need)
        for x in node.inputs[1:]
    ]
    node.program.order(node.copy([node.whole(0), *shown]), (), [None])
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
    tensor = _read_copy(program, variable, dtype)
    if copies is Copies.AVERAGED and dtype.is_floating:
        return Value(program, dtype, Facts(), PARTIAL, tensor / program.share.replicas)
    value = Value(program, dtype, Facts(), PARTIAL if copies is Copies.SUMMED else WHOLE, tensor)
    if copies in (Copies.EQUAL, Copies.SUMMED):
        return value
    program.run_once(tensor.op)
    return node.from_chief(value)


def _read_copy(program: Program, variable: Value, dtype: tf.DType) -> Any:
    tensor = tf.raw_ops.ReadVariableOp(resource=variable.forms[WHOLE], dtype=dtype)
    program.order(tensor.op, [variable], ())
    return tensor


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
    op = node.copy([variable.forms[WHOLE], _for_each_copy(node, variable, value)])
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


def _copy_from_first(node: Node, variable: Value) -> None:
    """After an op has changed the first copy alone, the others take what it may have changed."""
    program, kind, dtype = node.program, node.op.type, _dtype_in(variable)

    def firsts(tensor: Any) -> Value:
        program.run_once(tensor.op)
        program.order(tensor.op, [variable], ())
        return node.from_chief(Value(program, dtype, Facts(), WHOLE, tensor))

    handle, raw = variable.forms[WHOLE], tf.raw_ops
    if not kind.startswith(_BY_INDEX) or variable.copies is not Copies.EQUAL:
        _assign_whole(node, variable, firsts(raw.ReadVariableOp(resource=handle, dtype=dtype)))
        return
    indices = node.whole([x.name for x in node.op.op_def.input_arg].index("indices"))
    if "ScatterNd" in kind:
        value = firsts(raw.ResourceGatherNd(resource=handle, indices=indices, dtype=dtype))
        op = raw.ResourceScatterNdUpdate(ref=handle, indices=indices, updates=value.forms[WHOLE])
    else:
        value = firsts(raw.ResourceGather(resource=handle, indices=indices, dtype=dtype))
        op = raw.ResourceScatterUpdate(resource=handle, indices=indices, updates=value.forms[WHOLE])
    program.order(op, (), [variable])


def _assign_whole(node: Node, variable: Value, value: Value) -> None:
    _assign(node, variable, _for_each_copy(node, variable, value))


def _for_each_copy(node: Node, variable: Value, value: Value) -> Any:
    """What a replica writes to its copy, so that the variable gets `value`."""
    if variable.copies is not Copies.SUMMED:
        return value.get(WHOLE, node.need)
    if value.dtype.is_floating and value.dtype.size < 4:  # It is to overflow as on one device.
        return node.program.share.on_first(value.get(WHOLE, node.need))
    return value.get(PARTIAL, node.need)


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
    if kind in func_graphs.UNORDERED_RANDOM_OPS:
        return results
    # Python code and a dataset's functions can use any variable without taking its handle. And a
    # resource that the graph makes may be one that it has another handle to.
    is_unknown = not resources or any(x.origin is not None for x in resources)
    is_unknown = is_unknown or "PyFunc" in kind or "Iterator" in kind
    program.order(op, set(resources) - writes, writes | ({None, ANY} if is_unknown else set()))
    for variable in resources:
        if variable.copies and variable in writes and not everywhere:
            _copy_from_first(node, variable)
        elif variable.copies is Copies.SUMMED:  # Each copy holds the whole value now.
            tensor = _read_copy(program, variable, _dtype_in(variable))
            _assign_whole(node, variable, Value(program, tensor.dtype, Facts(), WHOLE, tensor))
    return results
