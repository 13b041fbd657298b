"""A variable as the rewrite knows it, and the node that makes many handles at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from shared_vars._tf.protos import NodeDef

HANDLES_OP = "_VarHandlesOp"
READS_OP = "_ReadVariablesOp"


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A variable's name in reports, its address in a resource manager, and what it holds."""

    name: str
    device: str
    container: str
    shared_name: str
    dtype: int
    shape: tuple[int | None, ...] | None

    @property
    def snapshot(self) -> str:
        """In a graph, the read through which a collection and a new Saver find the variable."""
        return f"{self.name}/Read/ReadVariableOp"

    @property
    def size(self) -> int | None:
        """Its bytes, if they are known."""
        if self.shape is None or None in self.shape:
            return None
        return math.prod(dim or 0 for dim in self.shape) * tf.as_dtype(self.dtype).size


def made_by(node: NodeDef) -> list[Variable]:
    """The variable behind each output of a handle op."""
    attr = node.attr
    if node.op == HANDLES_OP:
        lists = attr["containers"].list.s, attr["shared_names"].list.s
        fields = list(zip(*lists, attr["dtypes"].list.type, attr["shapes"].list.shape))
    else:
        # Indexing a missing attribute would add it to the caller's proto.
        strings = (attr[key].s if key in attr else b"" for key in ("container", "shared_name"))
        fields = [(*strings, attr["dtype"].type, attr["shape"].shape)]
    return [
        Variable(
            shared_name.decode() if node.op == HANDLES_OP else node.name,
            node.device,
            container.decode(),
            shared_name.decode(),
            dtype,
            None
            if shape.unknown_rank
            else tuple(d.size if d.size >= 0 else None for d in shape.dim),
        )
        for container, shared_name, dtype, shape in fields
    ]


def handle_node(variable: Variable) -> NodeDef:
    """As much of a variable's own handle op as it takes to look up its kernel."""
    node = NodeDef(op="VarHandleOp")
    node.attr["dtype"].type = variable.dtype
    return node


def handles_node(name: str, variables: Sequence[Variable]) -> NodeDef:
    """One node whose nth output is the handle of the nth variable. They share a device."""
    node = NodeDef(name=name, op=HANDLES_OP, device=variables[0].device)
    node.attr["N"].i = len(variables)
    node.attr["containers"].list.s.extend(v.container.encode() for v in variables)
    node.attr["shared_names"].list.s.extend(v.shared_name.encode() for v in variables)
    node.attr["dtypes"].list.type.extend(v.dtype for v in variables)
    node.attr["shapes"].list.shape.extend(tf.TensorShape(v.shape).as_proto() for v in variables)
    return node


def reads_node(name: str, handles: Sequence[str], variables: Sequence[Variable]) -> NodeDef:
    """One node whose nth output is the value behind the nth handle."""
    node = NodeDef(name=name, op=READS_OP, input=handles, device=variables[0].device)
    node.attr["N"].i = len(variables)
    node.attr["dtypes"].list.type.extend(v.dtype for v in variables)
    return node
