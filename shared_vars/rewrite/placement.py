"""Where each variable will be placed, as far as a graph tells."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import tensorflow as tf

from shared_vars.rewrite.graph_view import colocated_with
from shared_vars.rewrite.handle_analysis import Flow
from shared_vars.rewrite.variables import Variable


class Place(NamedTuple):
    """Variables of one place end up on one device, so one op may serve them all."""

    device: str
    ties: tuple[str, ...]  # The devices of the nodes that must go with a variable without its own.
    device_type: str

    @property
    def label(self) -> str:
        return label(" and ".join(self.ties) or self.device)


def label(device: str) -> str:
    """A device's name in reports."""
    return device.replace("/job:localhost/replica:0/task:0", "") or "unplaced"


@functools.lru_cache(maxsize=1024)
def parsed(device: str) -> tf.DeviceSpec:
    return tf.DeviceSpec.from_string(device)


def places(flow: Flow, sources: Mapping[Variable, str], default_type: str) -> dict[Variable, Place]:
    """The place of each variable, given the name of the node or argument that it comes from."""
    loose = {v for v in sources if parsed(v.device).device_index is None}
    ties = _ties(flow, sources) if loose else {}
    result = {}
    for variable in sources:
        tied = ties[variable] if variable in loose else ()
        types = (parsed(device).device_type for device in (variable.device, *tied))
        result[variable] = Place(variable.device, tied, next(filter(None, types), default_type))
    return result


def _ties(flow: Flow, sources: Mapping[Variable, str]) -> dict[Variable, tuple[str, ...]]:
    """The placer keeps a handle with its users, and a node with those that its `_class` names."""
    top = flow.top
    links: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
    devices: dict[Hashable, str] = {(top, n.name): n.device for n in top.body.nodes.values()}

    def link(a: Hashable, b: Hashable) -> None:
        links[a].append(b)
        links[b].append(a)

    for node in top.body.nodes.values():
        for other in colocated_with(node):
            link((top, node.name), (top, other))
    for variable, source in sources.items():
        link(variable, (top, source))
        for scope, user in flow.users[variable]:
            link(variable, (scope, user.name))
            devices[scope, user.name] = user.device

    found: dict[Hashable, tuple[str, ...]] = {}
    for variable in sources:
        if variable not in found:
            group: list[Hashable] = [variable]
            seen = set(group)
            for member in group:
                fresh = set(links[member]) - seen
                seen |= fresh
                group += fresh
            tied = tuple(sorted({devices.get(member, "") for member in group} - {""}))
            found.update(dict.fromkeys(group, tied))
    return {variable: found[variable] for variable in sources}
