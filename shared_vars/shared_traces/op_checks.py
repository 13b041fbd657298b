"""What in a finished trace would go wrong if every replica called it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, func_graphs
from shared_vars.shared_traces.hooks import Deferred
from shared_vars.shared_traces.refusal import CannotShare

# Stateful ops that take no resource, and that may run in any order among the replicas.
_HARMLESS = (
    *("Assert", "Case", "CheckNumerics", "CudnnRNN", "If", "StatefulPartitionedCall", "While"),
    *func_graphs.UNORDERED_RANDOM_OPS,
)
_TABLE_READS = ("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2")


def check_ops(graph: Any, strategy: Any) -> list[Any]:
    """Raises CannotShare for an op that cannot be copied. Returns the ops at every depth."""
    several_workers = distribute.has_several_workers(strategy)
    if graph.deferred_external_captures or graph.function_captures.control:
        raise CannotShare("it depends on a value or an op that is chosen for each call")
    ops = list(func_graphs.operations(graph))
    for op in ops:
        if "PyFunc" in op.type:
            raise CannotShare("it calls Python as it runs")
        if op.device and not op.device.endswith("/device:CPU:0"):
            raise CannotShare(f"it places {op.type} on {op.device}")
        if not func_graphs.is_stateful(op):
            continue
        # Another worker may be unable to share, and its `merge_call` packs reductions otherwise.
        if several_workers and op.type.startswith("Collective"):
            raise CannotShare("its collectives must match those of the other workers")
        if op.type.startswith("Collective") and distribute.chooses_its_reductions(
            strategy.extended
        ):
            raise CannotShare("its reductions must go through the strategy's cross_device_ops")
        if _is_seeded(op):
            raise CannotShare(f"its {op.type} is seeded, and each replica needs its own seed")
        if not op.type.startswith(_HARMLESS) and all(x.dtype != tf.resource for x in op.inputs):
            raise CannotShare(
                f"its {op.type} has a side effect, which must keep the replicas' order"
            )
    return ops


def _is_seeded(op: Any) -> bool:
    if not any(attr.name == "seed2" for attr in op.op_def.attr):
        return False
    if op.type.startswith("CudnnRNN") and not op.get_attr("dropout"):
        return False
    return bool(op.get_attr("seed") or op.get_attr("seed2"))


def is_only_read(tensor: Any) -> bool:
    """Whether a tensor is a resource that its graph leaves as it is."""
    return tensor.dtype == tf.resource and all(
        op.type in _TABLE_READS or not func_graphs.writes(op, tensor) for op in tensor.consumers()
    )


def check_shared_resources(inputs: Iterable[Any]) -> None:
    """The replicas' calls run side by side, so none may change what they all use."""
    for tensor in inputs:
        if tensor.dtype == tf.resource and not is_only_read(tensor):
            users = ", ".join(sorted({op.type for op in tensor.consumers()}))
            raise CannotShare(f"it changes a resource that is not mirrored (in {users})")


def check_deferred(
    deferred: Sequence[Deferred], captures: Sequence[tuple[Any, Any]], ops: Sequence[Any]
) -> None:
    """An update can wait for the end of the step only if the rest of the step does not see it."""
    inner = {id(outer): tensor for outer, tensor in captures}
    for update, _, position in deferred:
        later = set(ops[position:])
        for variable in update.variables:
            mirrored = isinstance(variable, tf.distribute.DistributedValues)
            handles = (id(copy.handle) for copy in (variable.values if mirrored else [variable]))
            for tensor in [inner[handle] for handle in handles if handle in inner]:
                if any(op in later and not _is_unused_read(op) for op in tensor.consumers()):
                    raise CannotShare(f"it uses {variable.name} after an optimizer's update of it")


def _is_unused_read(op: Any) -> bool:
    return op.type == "ReadVariableOp" and not op.outputs[0].consumers()
