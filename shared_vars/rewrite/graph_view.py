"""One view of a GraphDef's or a FunctionDef's nodes, and edits that leave the original alone."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Optional

from shared_vars._tf.protos import FunctionDef, NodeDef

Library = Callable[[str], Optional[FunctionDef]]  # Looks a function up by its name.


def producer(tensor: str) -> str:
    """The node or argument that a data or control input names."""
    return tensor.lstrip("^").partition(":")[0]


def colocated_with(node: NodeDef) -> list[str]:
    if "_class" not in node.attr:
        return []
    return [entry.decode().removeprefix("loc:@") for entry in node.attr["_class"].list.s]


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


class GraphView:
    """The nodes of a graph or a function.

    Attributes:
        proto: The GraphDef or FunctionDef. It is never changed.
        nodes: The nodes by name.
        data: Each node's data inputs. In a graph, `x:0` is spelt `x`.
        controls: Each node's control inputs, without the `^`.
    """

    def __init__(self, proto: Any) -> None:
        self.proto = proto
        self.is_function = isinstance(proto, FunctionDef)
        self.nodes = {n.name: n for n in (proto.node_def if self.is_function else proto.node)}
        self.data: dict[str, list[str]] = {}
        self.controls: dict[str, list[str]] = {}
        for name, node in self.nodes.items():
            inputs, controls = node.input[:], []
            while inputs and inputs[-1].startswith("^"):
                controls.append(inputs.pop()[1:])
            self.data[name] = inputs if self.is_function else [x.removesuffix(":0") for x in inputs]
            self.controls[name] = controls

    def tensor(self, node: str, output: str, index: int = 0) -> str:
        """How an input here spells element `index` of the one output that a node's op declares."""
        if self.is_function:
            return f"{node}:{output}:{index}"
        return f"{node}:{index}" if index else node

    def upstream(self, roots: Iterable[str], *, controls: bool = True) -> dict[str, None]:
        """The nodes that `roots` need, each after its inputs (but for the back edges of loops)."""
        done: dict[str, None] = {}
        seen: set[str] = set()
        stack = [(name, False) for name in reversed(list(roots))]
        while stack:
            name, finished = stack.pop()
            if finished:
                done[name] = None
            elif name not in seen and name in self.nodes:
                seen.add(name)
                stack.append((name, True))
                stack += [(x.partition(":")[0], False) for x in self.data[name]]
                if controls:
                    stack += [(x, False) for x in self.controls[name]]
        return done

    @functools.cached_property
    def results(self) -> list[str]:
        """A function's returned tensors, in order."""
        if not self.is_function:
            return []
        return [self.proto.ret[output.name] for output in self.proto.signature.output_arg]

    @functools.cached_property
    def returned(self) -> dict[str, None]:
        """The nodes and arguments that they come from."""
        return dict.fromkeys(map(producer, self.results))

    @functools.cached_property
    def live(self) -> dict[str, None]:
        """The nodes that every call of a function runs."""
        return self.upstream([*self.returned, *self.proto.control_ret.values()])

    @functools.cached_property
    def consumers(self) -> dict[str, list[str]]:
        """For each node, the nodes that take its outputs."""
        consumers = collections.defaultdict(list)
        for name, inputs in self.data.items():
            for tensor in inputs:
                consumers[producer(tensor)].append(name)
        return consumers

    @functools.cached_property
    def colocation_targets(self) -> set[str]:
        """The names that colocation constraints use."""
        return {name for node in self.nodes.values() for name in colocated_with(node)}


def reached(
    start: GraphView, roots: Iterable[str], library: Library
) -> Iterator[tuple[GraphView, NodeDef]]:
    """The nodes that running `roots` may run, in `start` and in the functions that it calls."""
    stack = [(start, start.upstream(map(producer, roots)))]
    seen = set()
    while stack:
        view, needed = stack.pop()
        for node in map(view.nodes.__getitem__, needed):
            yield view, node
            named = (f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))
            for name in (node.op, *filter(None, named)):
                if name not in seen and (function := library(name)) is not None:
                    callee = GraphView(function)
                    stack.append((callee, callee.live))
                seen.add(name)


class Edit:
    """Changes to a graph or a function, made in a copy by `apply`."""

    def __init__(self, view: GraphView, keep: Collection[str] = ()) -> None:
        self.view = view
        self._keep = keep
        self._nodes: dict[str, NodeDef | None] = {}  # Replaced, added or (None) removed.
        self._rewired: dict[str, str] = {}
        self._control_replacements: dict[str, str] = {}
        self._exempt: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def is_named(self, name: str) -> bool:
        """Whether something other than an edge refers to a node."""
        return name in self._keep or name in self.view.colocation_targets

    def new_name(self, stem: str, members: Iterable[str]) -> str:
        """An unused name that depends on the members, as a Session caches kernels by node name."""
        name = f"{stem}_{digest(member.encode() for member in members)}"
        while name in self.view.nodes or name in self._nodes:
            name += "_"
        return name

    def put(self, node: NodeDef) -> None:
        """Adds a node, or replaces the one of its name."""
        self._nodes[node.name] = node

    def rewire(self, old: str, new: str) -> None:
        """Consumers of the tensor `old` get `new`."""
        self._rewired[old] = new

    def keep_inputs(self, name: str) -> None:
        """Exempts a node from rewiring. The nodes that it reads must not be removed."""
        self._exempt.add(name)

    def supersede(
        self, node: NodeDef, output: str, tensor: str, control: str, pin_on: str | None = None
    ) -> None:
        """Removes a node of one output. Data edges go to `tensor`, control edges to `control`.

        A node whose name is in use becomes an Identity, so it can still be fetched and fed. With
        `pin_on`, it becomes an Identity on that device that Grappler may not remove.
        """
        view, old = self.view, self.view.tensor(node.name, output)
        if pin_on is not None or self.is_named(node.name):
            alias = NodeDef(name=node.name, op="Identity", input=[tensor], device=pin_on)
            alias.attr["T"].type = node.attr["dtype"].type
            copy_attrs(node, alias, ("_class", "_output_shapes"))
            if pin_on is not None:
                alias.attr["_grappler_do_not_remove"].b = True
            self.put(alias)
            self.rewire(old, view.tensor(node.name, "output"))
        else:
            self._nodes[node.name] = None
            self.rewire(old, tensor)
        if view.is_function or not self.is_named(node.name):
            self._control_replacements[node.name] = control

    def apply(self) -> Any:
        """The edited GraphDef or FunctionDef."""
        view, field = self.view, "node_def" if self.view.is_function else "node"
        rest = {f.name: value for f, value in view.proto.ListFields() if f.name != field}
        result = type(view.proto)(**rest)
        nodes = getattr(result, field)
        changed = self._rewired.keys() | self._control_replacements.keys()
        for name, node in {**view.nodes, **self._nodes}.items():
            if node is None:
                continue
            nodes.append(node)
            if name in self._exempt:
                continue
            if name in self._nodes or not (
                changed.isdisjoint(view.data[name]) and changed.isdisjoint(view.controls[name])
            ):
                nodes[-1].input[:] = self._inputs(node.input)
        if view.is_function:
            self._remap_results(result)
        return result

    def _inputs(self, inputs: Sequence[str]) -> list[str]:
        data = []
        controls: dict[str, None] = {}
        for tensor in inputs:
            if tensor.startswith("^"):
                controls["^" + self._control_replacements.get(tensor[1:], tensor[1:])] = None
            else:
                key = tensor if self.view.is_function else tensor.removesuffix(":0")
                data.append(self._rewired.get(key, tensor))
        return [*data, *controls]

    def _remap_results(self, function: FunctionDef) -> None:
        for output, tensor in list(function.ret.items()):
            function.ret[output] = self._rewired.get(tensor, tensor)
        if self._control_replacements:
            targets = sorted(
                {self._control_replacements.get(x, x) for x in function.control_ret.values()}
            )
            function.control_ret.clear()
            function.control_ret.update(zip(targets, targets))
            function.signature.control_output[:] = targets


def copy_attrs(source: NodeDef, target: NodeDef, names: Iterable[str]) -> None:
    for name in names:
        if name in source.attr:
            target.attr[name].CopyFrom(source.attr[name])
