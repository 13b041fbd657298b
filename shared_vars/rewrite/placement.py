"""Where TensorFlow's placer will put each variable, as far as a graph tells."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from shared_vars._tf import kernels
from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite import variables
from shared_vars.rewrite.call_ops import COMPILED
from shared_vars.rewrite.graph_view import Edit, colocated_with
from shared_vars.rewrite.handle_analysis import HandleAnalysis, Scope
from shared_vars.rewrite.variables import Variable


class Placement(NamedTuple):
    """Variables of one place end up on one device on any machine, so one op may serve them all.

    Attributes:
        device: The variable's own device, which may be empty or partial.
        ties: If `device` names no one device, the devices of the nodes colocated with the variable.
        device_type: The type of device to rewrite for.
        accelerator: The type, other than CPU, that the variable may end up on. A graph that is
            rewritten for a CPU may be served on a GPU, unless its devices say otherwise.
        unsupported: The ops, with their dtypes, that are colocated with it and have no kernel
            on the accelerator. Any of them sends it to the CPU, along with all that it is tied to.
    """

    device: str
    ties: tuple[str, ...]
    device_type: str
    accelerator: str | None
    unsupported: frozenset[tuple[str, tuple[int, ...]]]

    @property
    def label(self) -> str:
        return device_label(" and ".join(self.ties) or self.device)


def device_label(device: str) -> str:
    """A device's name in reports."""
    return device.replace("/job:localhost/replica:0/task:0", "") or "unplaced"


def device_in(scope: Scope, device: str) -> str:
    """What a new node of `scope` must ask for to run on `device`.

    It asks for nothing where that is the default, so that a function which several devices call
    stays one function.
    """
    default, wanted = _parsed(scope.default_device), _parsed(device)
    is_default = default.device_index is not None and wanted.make_merged_spec(default) == wanted
    return "" if is_default else device


def put_on_fixed_device(edit: Edit, handles: NodeDef) -> None:
    """Adds a node that makes several handles, such that the placer cannot move it.

    The placer never moves a resource argument, or an op whose only output is a resource. An op
    with several outputs has no such protection, and follows whatever its users are colocated with.
    Two devices that call one function are enough: the colocation names in it can survive inlining,
    and then join the two calls. So the node is colocated with a resource placeholder, which cannot
    move. Nothing needs the placeholder, so it is pruned after placement and never runs.
    """
    if handles.device:
        name = edit.new_name("fixed_device", [handles.name])
        placeholder = NodeDef(name=name, op="Placeholder", device=handles.device)
        placeholder.attr["dtype"].type = tf.resource.as_datatype_enum
        placeholder.attr["_class"].list.s.append(f"loc:@{handles.name}".encode())
        edit.put(placeholder)  # It goes first: of two constraints that conflict, the earlier holds.
    edit.put(handles)


def places(
    analysis: HandleAnalysis, sources: Mapping[Variable, str], default_type: str
) -> dict[Variable, Placement]:
    """The place of each variable, given the name of the node or argument that it comes from."""
    result = {}
    for members, nodes in _colocation_groups(analysis, sources):
        devices = tuple(sorted({node.device for node in nodes} - {""}))
        unsupported = functools.cache(functools.partial(_unsupported, analysis, members, nodes))
        for variable in members:
            ties = devices if _parsed(variable.device).device_index is None else ()
            types = (_parsed(device).device_type for device in (variable.device, *ties))
            named_type = next(filter(None, types), None)
            device_type = named_type or default_type
            accelerator = device_type if device_type != "CPU" else None if named_type else "GPU"
            lacking = unsupported(accelerator) if accelerator else frozenset()
            result[variable] = Placement(variable.device, ties, device_type, accelerator, lacking)
    return {variable: result[variable] for variable in sources}


@functools.lru_cache(maxsize=1024)
def _parsed(device: str) -> tf.DeviceSpec:
    return tf.DeviceSpec.from_string(device)


def _colocation_groups(
    analysis: HandleAnalysis, sources: Mapping[Variable, str]
) -> Iterator[tuple[list[Variable], list[NodeDef]]]:
    """The variables and the nodes of each set that the placer keeps on one device.

    It keeps a handle with the nodes that take it, and a node with those that its `_class` names.
    A Session places variables before it looks into called functions, so their nodes do not count:
    the restore function of a TF2 export asks for the CPU, and still the variables go to the GPU.
    """
    top = analysis.top
    if top.view.is_function:  # Its variables exist already, each on a device that is known.
        yield from (([variable], []) for variable in sources)
        return
    links: dict[Hashable, set[Hashable]] = collections.defaultdict(set)
    nodes: dict[Hashable, NodeDef] = {(top, name): node for name, node in top.view.nodes.items()}

    def link(a: Hashable, b: Hashable) -> None:
        links[a].add(b)
        links[b].add(a)

    for node in top.view.nodes.values():
        for other in colocated_with(node):
            link((top, node.name), (top, other))
    for variable, source in sources.items():
        link(variable, (top, source))
        for scope, node in (*analysis.users[variable], *analysis.forwarders[variable]):
            if scope.placed_with_top:
                link(variable, (scope, node.name))
                nodes[scope, node.name] = node

    seen: set[Hashable] = set()
    for variable in sources:
        if variable not in seen:
            group: list[Hashable] = [variable]
            seen.add(variable)
            for member in group:
                fresh = links[member] - seen
                seen |= fresh
                group += fresh
            members = [member for member in group if isinstance(member, Variable)]
            yield members, [nodes[member] for member in group if member in nodes]


def _unsupported(
    analysis: HandleAnalysis,
    members: Sequence[Variable],
    nodes: Sequence[NodeDef],
    accelerator: str,
) -> frozenset[tuple[str, tuple[int, ...]]]:
    users = [
        x for v in members for scope, x in analysis.users[v] if scope.why_not_rewritten != COMPILED
    ]
    return frozenset(
        (node.op, kernels.dtypes(node))
        for node in (*map(variables.handle_node, members), *users, *nodes)
        if not (analysis.is_function(node.op) or kernels.supports(node, accelerator))
    )
