"""Has XLA compile a stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf.graph_pieces import Piece
from shared_vars._tf.protos import FunctionDef, NodeDef


def suit_xla(ops: Sequence[Any]) -> bool:
    """False if there are collectives, strings or tables, which XLA may refuse."""
    computed = (op for op in ops if op.type not in ("Const", "Identity", "Placeholder"))
    return not any(
        op.type.startswith(("Collective", "LookupTable"))
        or (op.type != "Assert" and any(x.dtype == tf.string for x in (*op.inputs, *op.outputs)))
        for op in computed
    )


def compiled(function: Piece) -> Piece:
    """The function as XLA compiles it, for whichever device calls it."""
    traced = function.definitions()[0]
    traced.signature.name += "_compiled"
    traced.attr["_XlaMustCompile"].b = traced.attr["_noinline"].b = True
    call = NodeDef(name="call", op="StatefulPartitionedCall")
    call.attr["_XlaMustCompile"].b = True
    return function.run_as(traced).run_as(_caller(traced, "_call", call))


def _caller(callee: FunctionDef, suffix: str, call: NodeDef) -> FunctionDef:
    """A function with the callee's signature, in which the node `call` calls it."""
    signature = callee.signature
    call.attr["f"].func.name = signature.name
    call.input.extend(argument.name for argument in signature.input_arg)
    call.attr["Tin"].list.type.extend(argument.type for argument in signature.input_arg)
    call.attr["Tout"].list.SetInParent()
    call.attr["Tout"].list.type.extend(argument.type for argument in signature.output_arg)
    caller = FunctionDef(signature=signature, node_def=[call])
    caller.signature.name += suffix
    caller.signature.is_stateful = True
    caller.signature.control_output[:] = [call.name]
    caller.control_ret[call.name] = call.name
    for at, output in enumerate(signature.output_arg):
        caller.ret[output.name] = f"{call.name}:output:{at}"
    return caller
