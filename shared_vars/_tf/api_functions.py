"""Finds the functions that Grappler would swap for one another, by their `api_implements`."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

API, DEVICE = "api_implements", "api_preferred_device"
_FORWARD, _BACKWARD = "forward_function_name", "backward_function_name"


class Implementation(NamedTuple):
    """A function's graph for one type of device.

    If its gradient is taken, `backward` is that graph, and `saved` has the positions of the
    outputs that it takes after the results' gradients.
    """

    device: str
    graph: Any
    backward: Any
    saved: list[int]


def implementations_of(op: Any) -> list[Implementation]:
    """Those that may stand for a call, the called one first. None if Grappler cannot swap it."""
    functions, name = op.graph._functions, op.get_attr("f").name
    if name not in functions or not _text(functions[name], DEVICE):
        return []
    called, found = functions[name], []
    gradient, extra = _text(called, _BACKWARD), op.outputs[result_count(called.graph) :]
    family = [x for x in functions.values() if _text(x, API) == _text(called, API)]
    plain = [x.graph for x in family if not (_text(x, _FORWARD) or _text(x, _BACKWARD))]
    users = [x.node_def.attr["f"].func.name for tensor in extra for x in tensor.consumers()]
    is_returned = {*map(id, extra)} & {*map(id, op.graph.outputs)}
    if called.graph not in plain or is_returned or any(not x or x != gradient for x in users):
        return []
    for function in (called, *(x for x in family if _text(x, DEVICE) != _text(called, DEVICE))):
        graph, backward = function.graph, functions.get(_text(function, _BACKWARD))
        if graph in plain and not graph.captures and bool(backward) == bool(gradient):
            backward = backward and backward.graph
            positions = {id(x): at for at, x in enumerate(graph.outputs)}
            saved = [positions[id(x)] for x in backward.external_captures] if backward else []
            found.append(Implementation(_text(function, DEVICE), graph, backward, saved))
    return found


def result_count(graph: Any) -> int:
    """How many outputs a function has before those that it saves for its gradient."""
    results = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    return sum(x is not None for x in results)


def _text(function: Any, name: str) -> str:
    attributes = function.cached_definition.attr
    return attributes[name].s.decode() if name in attributes else ""
