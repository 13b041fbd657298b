"""The nodes that call functions, and what TensorFlow does with each such function."""

from __future__ import annotations

from collections.abc import Callable

from shared_vars._tf.protos import FunctionDef, NodeDef
from shared_vars.rewrite.graph_view import GraphView

COMPILED = "compiled by XLA"

# Op: the attributes that name its functions, and how many inputs are not passed on to them.
CALLS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), (("f",), 0)),
    **dict.fromkeys(("If", "StatelessIf"), (("then_branch", "else_branch"), 1)),
    **dict.fromkeys(("Case", "StatelessCase"), (("branches",), 1)),
    **dict.fromkeys(("While", "StatelessWhile"), (("cond", "body"), 0)),
    "RemoteCall": (("f",), 1),
}
_CLUSTER_ATTRS = ("_tpu_replicate", "_replication_info", "_xla_compile_id")
_CLUSTER_OPS = ("TPUReplicatedInput", "TPUPartitioned", "TPUExecute", "XlaLaunch")


def functions(node: NodeDef, attrs: tuple[str, ...]) -> list[tuple[str | None, int | None, str]]:
    """For each function that a node calls: its attribute, its place in a list, and its name."""
    if not attrs:
        return [(None, None, node.op)]
    if attrs == ("branches",):
        return [("branches", at, f.name) for at, f in enumerate(node.attr["branches"].list.func)]
    return [(attr, None, node.attr[attr].func.name) for attr in attrs]


def in_cluster(node: NodeDef) -> bool:
    return node.op.startswith(_CLUSTER_OPS) or any(key in node.attr for key in _CLUSTER_ATTRS)


def is_compiled(item: NodeDef | FunctionDef) -> bool:
    return _flag(item, "_XlaMustCompile") or _flag(item, "_XlaCompile")


def reason_not_to_rewrite(
    call: NodeDef, callee: GraphView, op_with_state: Callable[[GraphView], str | None]
) -> str | None:
    """Why a called function must stay as it is, if it must."""
    function = callee.proto
    if is_compiled(call) or is_compiled(function) or in_cluster(call):
        return COMPILED
    if "api_implements" in function.attr or "_implements" in function.attr:
        return "in a function that TensorFlow may swap for another implementation"
    if not _is_inlined(call, function) and (op := op_with_state(callee)):
        return f"in a function whose callers share the state of its {op}"
    return None


def default_device(callers_default: str, call: NodeDef, function: FunctionDef) -> str:
    """A function that stays a call runs on that call's device, and so do those inlined into it."""
    if call.op.endswith("Call") and not _is_inlined(call, function):
        return call.device or callers_default
    return "" if call.device else callers_default


def _is_inlined(call: NodeDef, function: FunctionDef) -> bool:
    if call.op in CALLS and not call.op.endswith("PartitionedCall"):
        return is_lowered(call)  # A RemoteCall never is.
    return not _flag(function, "_noinline")


def is_lowered(call: NodeDef) -> bool:
    """Whether it is a cond or a loop whose functions are inlined before anything is placed."""
    return _flag(call, "_lower_using_switch_merge")


def _flag(item: NodeDef | FunctionDef, key: str) -> bool:
    return key in item.attr and item.attr[key].b
