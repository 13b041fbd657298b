"""Follows variables' handles through a graph or a function, and into all that it calls."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Generator, Mapping
from typing import NamedTuple

from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite import call_ops
from shared_vars.rewrite.graph_view import GraphView, Library
from shared_vars.rewrite.kernel_state import op_with_state
from shared_vars.rewrite.variables import Variable

ALIAS_OP = "SharedVarsHandle"  # What a merged graph has in place of each VarHandleOp.

_FORWARDING = frozenset({"Identity", "IdentityN", "Enter", "Exit", "Switch", ALIAS_OP})


class Handle(NamedTuple):
    """A variable's handle. `direct` says that it passes through no control flow or other op."""

    variable: Variable
    direct: bool = True


class FunctionCall(NamedTuple):
    """Where a node names a function: in its op, an attribute, or one place in a list."""

    node: str
    attr: str | None
    position: int | None
    callee: Scope


@dataclasses.dataclass(eq=False)
class Scope:
    """A graph, or a function as it is called with certain variables.

    Attributes:
        view: Its nodes.
        handles: The tensors that are known to be variables' handles.
        why_not_rewritten: Why it must not be rewritten.
        default_device: Where its nodes without a device run, if it is known.
        placed_with_top: Whether a Session places its nodes together with the top graph's.
        calls: The functions that it calls.
    """

    view: GraphView
    handles: dict[str, Handle]
    why_not_rewritten: str | None = None
    default_device: str = ""
    placed_with_top: bool = True
    calls: list[FunctionCall] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def callers(self) -> set[str]:
        """The nodes that call functions. Use it once the analysis is complete."""
        return {call.node for call in self.calls}

    def returned(self) -> dict[int, Variable]:
        results = enumerate(self.view.results)
        return {at: self.handles[x].variable for at, x in results if x in self.handles}


_Walk = Generator["_Walk", None, None]


class HandleAnalysis:
    """What happens to each variable that enters `top`.

    Attributes:
        scopes: Every scope, each after those that it calls, so `top` is the last.
        users: The nodes that take each variable's handle, other than to pass it on.
        forwarders: The nodes that pass it on, other than calls.
        why_unmerged: Why a variable's handle and reads must all stay as they are.
        escaping: The variables whose handles go where they cannot be followed.
    """

    def __init__(self, top: Scope, library: Library) -> None:
        self.top = top
        self.scopes: list[Scope] = []
        self.users: dict[Variable, list[tuple[Scope, NodeDef]]] = collections.defaultdict(list)
        self.forwarders: dict[Variable, list[tuple[Scope, NodeDef]]] = collections.defaultdict(list)
        self.why_unmerged: dict[Variable, str] = {}
        self.escaping: set[Variable] = set()
        self._library = library
        self._op_with_state = functools.cache(lambda view: op_with_state(view, library))
        self._views: dict[str, GraphView | None] = {}
        self._known: dict[object, Scope] = {}
        self._open: set[GraphView] = set()

        walks = [self._walk(top)]  # Functions may nest deeper than Python may recurse.
        while walks:
            nested = next(walks[-1], None)
            if nested is None:
                walks.pop()
            else:
                walks.append(nested)
        self.escaping.update(top.returned().values())

    def is_function(self, op: str) -> bool:
        """Whether an op is a call of the library's function of that name."""
        return self._view(op) is not None

    def _walk(self, scope: Scope) -> _Walk:
        view, handles = scope.view, scope.handles
        self._open.add(view)
        for name in view.upstream(view.nodes, controls=False):
            node = view.nodes[name]
            taken = {at: handles[x] for at, x in enumerate(view.data[name]) if x in handles}
            if taken and call_ops.in_cluster(node):
                for handle in taken.values():
                    self.why_unmerged[handle.variable] = "used by a replicated or compiled cluster"
            if node.op in _FORWARDING:
                self._forward(scope, node, taken)
            elif node.op in call_ops.CALLS or self.is_function(node.op):
                yield self._call(scope, node, {at: h.variable for at, h in taken.items()})
            else:
                for handle in taken.values():
                    self.users[handle.variable].append((scope, node))
        self._open.discard(view)
        self.scopes.append(scope)

    def _forward(self, scope: Scope, node: NodeDef, taken: Mapping[int, Handle]) -> None:
        view = scope.view
        for at, handle in taken.items():
            self.forwarders[handle.variable].append((scope, node))
            if node.op != "Switch":
                outputs = [view.tensor(node.name, "output", at)]
            elif view.is_function:
                outputs = [f"{node.name}:output_{side}:0" for side in ("false", "true")]
            else:
                outputs = [node.name, f"{node.name}:1"]
            direct = handle.direct and node.op == ALIAS_OP
            scope.handles.update(dict.fromkeys(outputs, Handle(handle.variable, direct)))

    def _call(self, scope: Scope, node: NodeDef, taken: dict[int, Variable]) -> _Walk:
        attrs, skipped = call_ops.CALLS.get(node.op, ((), 0))
        arguments = {at - skipped: variable for at, variable in taken.items()}
        returns = []
        for attr, position, name in call_ops.functions(node, attrs):
            view = self._view(name)
            if view is None or view in self._open:
                self.escaping.update(taken.values())
                return
            context = (
                scope.why_not_rewritten
                or call_ops.reason_not_to_rewrite(node, view, self._op_with_state),
                call_ops.default_device(scope.default_device, node, view.proto),
                scope.placed_with_top and call_ops.is_lowered(node),
            )
            key = view, tuple(arguments.items()), context
            if key not in self._known:
                names = [argument.name for argument in view.proto.signature.input_arg]
                handles = {names[at]: Handle(variable) for at, variable in arguments.items()}
                self._known[key] = Scope(view, handles, *context)
                yield self._walk(self._known[key])
            scope.calls.append(FunctionCall(node.name, attr, position, self._known[key]))
            if attr != "cond":
                returns.append(self._known[key].returned())

        if "body" in attrs:
            returns.append(arguments)
        for at, variable in {item for returned in returns for item in returned.items()}:
            if all(returned.get(at) is variable for returned in returns):
                output = _output(scope.view, node, at, self._view(node.op))
                scope.handles[output] = Handle(variable, direct=False)
            elif "body" in attrs:
                self.why_unmerged[variable] = (
                    "its handle changes places between a loop's iterations"
                )
            else:
                self.escaping.add(variable)

    def _view(self, name: str) -> GraphView | None:
        if name not in self._views:
            function = self._library(name)
            self._views[name] = None if function is None else GraphView(function)
        return self._views[name]


def _output(view: GraphView, node: NodeDef, index: int, function: GraphView | None) -> str:
    if function is not None and view.is_function:
        return view.tensor(node.name, function.proto.signature.output_arg[index].name)
    return view.tensor(node.name, "output", index)
