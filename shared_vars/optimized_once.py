"""Lets Grappler work through a large trace once, where it would work through each inlined copy.

The optimized function is wrapped twice. A partitioned call, with Grappler off, places it on the
caller's device. A `RemoteCall` to that same device gives it a cancellation scope of its own:
without one, an op that fails in it is reported as no more than "RecvAsync is cancelled".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import tensorflow as tf

from shared_vars._tf import grappler
from shared_vars._tf.function_calls import Function
from shared_vars._tf.graph_pieces import Piece
from shared_vars._tf.protos import FunctionDef, NodeDef

F = TypeVar("F", Function, Piece)

# With fewer ops on all devices together Grappler is quick, and inlining gives the fastest step.
FEWEST_OPS = 3000
# TensorFlow never frees the kernels behind a RemoteCall, so a process spends only so much on them.
_bytes_left = 256 << 20
_BYTES_PER_KERNEL = 1024


def for_each(devices: Sequence[str], function: F, ops: Sequence[Any]) -> list[F]:
    """What each device is to call: the function as it is, or optimized if that pays."""
    global _bytes_left
    # A GPU's layouts and fusions depend on the real device, so Grappler must see each copy.
    on_cpus = tf.DeviceSpec.from_string(devices[0]).device_type == "CPU"
    if not on_cpus or len(ops) * len(devices) < FEWEST_OPS or _bytes_left <= 0:
        return [function] * len(devices)
    # Grappler fails on these types. The runtime then does without it, but its Python API raises.
    if any(x.dtype.name.startswith(("float8", "float4")) for op in ops for x in op.outputs):
        return [function] * len(devices)
    traced, *callees = function.definitions()
    traced.signature.name += "_optimized"
    traced.attr["_noinline"].b = True
    optimized = grappler.optimized_for_cpu(traced, callees)
    kernels = optimized.ByteSize() + _BYTES_PER_KERNEL * len(optimized.node_def)
    _bytes_left -= len(devices) * kernels

    config = grappler.usual_config()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    partitioned = NodeDef(name="call", op="StatefulPartitionedCall")
    partitioned.attr["config_proto"].s = config.SerializeToString()
    placed = _caller(optimized, "_placed", partitioned)
    function = function.run_as(optimized).run_as(placed)
    return [
        function.run_as(_in_remote_call(placed, at, device)) for at, device in enumerate(devices)
    ]


def suit_xla(ops: Sequence[Any]) -> bool:
    """False if there are collectives, strings or tables, which XLA may refuse."""
    computed = (op for op in ops if op.type not in ("Const", "Identity", "Placeholder"))
    return not any(
        op.type.startswith(("Collective", "LookupTable"))
        or (op.type != "Assert" and any(x.dtype == tf.string for x in (*op.inputs, *op.outputs)))
        for op in computed
    )


def compiled(function: F) -> F:
    """The function as XLA compiles it, for whichever device calls it."""
    traced = function.definitions()[0]
    traced.signature.name += "_compiled"
    traced.attr["_XlaMustCompile"].b = traced.attr["_noinline"].b = True
    call = NodeDef(name="call", op="StatefulPartitionedCall")
    call.attr["_XlaMustCompile"].b = True
    return function.run_as(traced).run_as(_caller(traced, "_call", call))


def _in_remote_call(callee: FunctionDef, index: int, device: str) -> FunctionDef:
    here = NodeDef(name="target", op="Const", device=device)
    here.attr["dtype"].type = tf.string.as_datatype_enum
    here.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(device))
    remote = NodeDef(name="call", op="RemoteCall", input=["target:output:0"], device=device)
    return _caller(callee, f"_{index}", remote, here)


def _caller(callee: FunctionDef, suffix: str, call: NodeDef, *others: NodeDef) -> FunctionDef:
    """A function with the callee's signature, in which the node `call` calls it."""
    signature = callee.signature
    call.attr["f"].func.name = signature.name
    call.input.extend(argument.name for argument in signature.input_arg)
    call.attr["Tin"].list.type.extend(argument.type for argument in signature.input_arg)
    call.attr["Tout"].list.SetInParent()
    call.attr["Tout"].list.type.extend(argument.type for argument in signature.output_arg)
    caller = FunctionDef(signature=signature, node_def=[*others, call])
    caller.signature.name += suffix
    caller.signature.is_stateful = True
    caller.signature.control_output[:] = [call.name]
    caller.control_ret[call.name] = call.name
    for at, output in enumerate(signature.output_arg):
        caller.ret[output.name] = f"{call.name}:output:{at}"
    return caller
