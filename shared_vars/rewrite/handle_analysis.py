"""Follows variables' handles through a body and into the functions that it calls."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, Optional

from shared_vars._tf.protos import FunctionDef, NodeDef
from shared_vars.rewrite.graph_view import Body
from shared_vars.rewrite.variables import Variable

Library = Callable[[str], Optional[FunctionDef]]

ALIAS_OP = "SharedVarsHandle"  # What a merged graph has in place of each VarHandleOp.

# Op: the attributes that name its functions, and how many inputs are not passed on to them.
_CALLS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), (("f",), 0)),
    **dict.fromkeys(("If", "StatelessIf"), (("then_branch", "else_branch"), 1)),
    **dict.fromkeys(("Case", "StatelessCase"), (("branches",), 1)),
    **dict.fromkeys(("While", "StatelessWhile"), (("cond", "body"), 0)),
}
_FORWARDING = frozenset({"Identity", "IdentityN", "Enter", "Exit", "Switch", ALIAS_OP})
_CLUSTER_ATTRS = ("_tpu_replicate", "_replication_info", "_xla_compile_id")
_CLUSTER_OPS = ("TPUReplicatedInput", "TPUPartitioned", "TPUExecute", "XlaLaunch")


class Handle(NamedTuple):
    """A variable's handle. A direct one is ready, and alive, whenever its body runs."""

    variable: Variable
    direct: bool = True


class Call(NamedTuple):
    """Where a node names a function: in its op, an attribute, or one place in a list."""

    node: str
    attr: str | None
    position: int | None
    callee: Scope


@dataclasses.dataclass(eq=False)
class Scope:
    """A body, as called with certain variables. `sealed` says why it must not be rewritten."""

    body: Body
    handles: dict[str, Handle]
    sealed: str | None = None
    calls: list[Call] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def callers(self) -> set[str]:
        """The nodes that call functions. Use it once the flow is complete."""
        return {call.node for call in self.calls}

    def returned(self) -> dict[int, Variable]:
        results = enumerate(self.body.results)
        return {at: self.handles[x].variable for at, x in results if x in self.handles}


def in_cluster(node: NodeDef) -> bool:
    return node.op.startswith(_CLUSTER_OPS) or any(key in node.attr for key in _CLUSTER_ATTRS)


def is_compiled(item: NodeDef | FunctionDef) -> bool:
    return any(key in item.attr and item.attr[key].b for key in ("_XlaMustCompile", "_XlaCompile"))


_Walk = Generator["_Walk", None, None]


class Flow:
    """What happens to each variable that enters `top`.

    Attributes:
        scopes: Every scope, each after those that it calls, so `top` is the last.
        users: The nodes that take each variable's handle, other than to pass it on.
        pinned: Why a variable's handle and reads must all stay as they are.
        lost: The variables whose handles go where they cannot be followed.
    """

    def __init__(self, top: Scope, library: Library) -> None:
        self.top = top
        self.scopes: list[Scope] = []
        self.users: dict[Variable, list[tuple[Scope, NodeDef]]] = collections.defaultdict(list)
        self.pinned: dict[Variable, str] = {}
        self.lost: set[Variable] = set()
        self._library = library
        self._bodies: dict[str, Body | None] = {}
        self._known: dict[object, Scope] = {}
        self._open: set[Body] = set()

        walks = [self._walk(top)]  # Functions may nest deeper than Python may recurse.
        while walks:
            nested = next(walks[-1], None)
            if nested is None:
                walks.pop()
            else:
                walks.append(nested)
        self.lost.update(top.returned().values())

    def _walk(self, scope: Scope) -> _Walk:
        body, handles = scope.body, scope.handles
        self._open.add(body)
        for name in body.upstream(body.nodes, controls=False):
            node = body.nodes[name]
            taken = {at: handles[x] for at, x in enumerate(body.data[name]) if x in handles}
            if taken and in_cluster(node):
                for handle in taken.values():
                    self.pinned[handle.variable] = "used by a replicated or compiled cluster"
            if node.op in _FORWARDING:
                self._forward(scope, node, taken)
            elif node.op in _CALLS or self._body(node.op) is not None:
                yield self._call(scope, node, {at: h.variable for at, h in taken.items()})
            else:
                for handle in taken.values():
                    self.users[handle.variable].append((scope, node))
        self._open.discard(body)
        self.scopes.append(scope)

    def _forward(self, scope: Scope, node: NodeDef, taken: Mapping[int, Handle]) -> None:
        body = scope.body
        for at, handle in taken.items():
            if node.op != "Switch":
                outputs = [body.tensor(node.name, "output", at)]
            elif body.is_function:
                outputs = [f"{node.name}:output_{side}:0" for side in ("false", "true")]
            else:
                outputs = [node.name, f"{node.name}:1"]
            direct = handle.direct and node.op == ALIAS_OP
            scope.handles.update(dict.fromkeys(outputs, Handle(handle.variable, direct)))

    def _call(self, scope: Scope, node: NodeDef, taken: dict[int, Variable]) -> _Walk:
        attrs, skipped = _CALLS.get(node.op, ((), 0))
        arguments = {at - skipped: variable for at, variable in taken.items()}
        returns = []
        for attr, position, name in _functions(node, attrs):
            body = self._body(name)
            if body is None or body in self._open:
                self.lost.update(taken.values())
                return
            sealed = scope.sealed or _seal(node, body.proto)
            key = body, tuple(arguments.items()), sealed
            if key not in self._known:
                names = [argument.name for argument in body.proto.signature.input_arg]
                handles = {names[at]: Handle(variable) for at, variable in arguments.items()}
                self._known[key] = Scope(body, handles, sealed)
                yield self._walk(self._known[key])
            scope.calls.append(Call(node.name, attr, position, self._known[key]))
            if attr != "cond":
                returns.append(self._known[key].returned())

        if "body" in attrs:
            returns.append(arguments)
        for at, variable in {item for returned in returns for item in returned.items()}:
            if all(returned.get(at) is variable for returned in returns):
                output = _output(scope.body, node, at, self._body(node.op))
                scope.handles[output] = Handle(variable, direct=False)
            elif "body" in attrs:
                self.pinned[variable] = "its handle changes places between a loop's iterations"
            else:
                self.lost.add(variable)

    def _body(self, name: str) -> Body | None:
        if name not in self._bodies:
            function = self._library(name)
            self._bodies[name] = None if function is None else Body(function)
        return self._bodies[name]


def _functions(node: NodeDef, attrs: tuple[str, ...]) -> list[tuple[str | None, int | None, str]]:
    if not attrs:
        return [(None, None, node.op)]
    if attrs == ("branches",):
        return [("branches", at, f.name) for at, f in enumerate(node.attr["branches"].list.func)]
    return [(attr, None, node.attr[attr].func.name) for attr in attrs]


def _output(body: Body, node: NodeDef, index: int, function: Body | None) -> str:
    if function is not None and body.is_function:
        return body.tensor(node.name, function.proto.signature.output_arg[index].name)
    return body.tensor(node.name, "output", index)


def _seal(call: NodeDef, function: FunctionDef) -> str | None:
    if is_compiled(call) or is_compiled(function) or in_cluster(call):
        return "compiled by XLA"
    if "api_implements" in function.attr or "_implements" in function.attr:
        return "in a function that TensorFlow may swap for another implementation"
    return None
