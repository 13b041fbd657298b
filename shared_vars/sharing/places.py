"""Where the user's code keeps a layer, such as `stack[0]` or `self.head`.

A layer that builds on its first call may be called from another line on each replica. It is still
kept in the same place, which tells an early call from an extra layer when the layers have no names.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from shared_vars._tf import variable_makers
from shared_vars.sharing import sites
from shared_vars.sharing.owners import MOST_ITEMS, Owner

_MOST_MODULES = 4  # How many of a function's modules have their attributes searched.


class Place(NamedTuple):
    """A local variable or an attribute, and the item of it if it is a list, tuple or dict."""

    holder: str  # The function or the class.
    name: str
    key: int | str | None = None
    length: int | None = None  # Of a list or tuple: an index means little in one of another length.


def of_owners(owners: Sequence[Owner], frames: Sequence[FrameType]) -> tuple[Place, ...]:
    """The place of each owner, innermost first, as far as they can be found.

    A slot's place begins with the variable that it belongs to.
    """
    subjects = (
        variable_makers.slotted_variable_id(frame) for frame in frames if sites.library(frame)
    )
    subject = next(filter(None, subjects), None)
    found = [Place("a slot", subject)] if subject else []
    for position, owner in enumerate(owners):
        if owner.value is None or frames[owner.depth].f_code.co_name == "__init__":
            break  # An object that is still being constructed is not assigned to anything yet.
        holders = _holders(owners[position + 1 :], frames[owner.depth + 1 :])
        place = next(filter(None, (_find(owner.value, *holder) for holder in holders)), None)
        if place is None:
            break
        found.append(place)
    return tuple(found)


def _holders(
    outer: Sequence[Owner], frames: Sequence[FrameType]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The namespaces to search. Those that depend least on the route of the call come first."""
    for owner in outer:
        if owner.value is not None:
            yield type(owner.value).__name__, vars(owner.value)
    for frame in reversed(frames):
        if sites.library(frame) is None:
            variables = _variables(frame)
            modules = filter(_is_module, variables.values())
            for module in itertools.islice(modules, _MOST_MODULES):
                yield type(module).__name__, vars(module)
            yield frame.f_code.co_name, variables


def _variables(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, in an order that puts a layer's own name before a loop's name for it."""
    code, values = frame.f_code, frame.f_locals
    ordered = (*code.co_freevars, *code.co_cellvars, *code.co_varnames)
    if not code.co_flags & inspect.CO_OPTIMIZED:  # The top of a file: take its newest names.
        return dict(reversed(list(itertools.islice(reversed(values.items()), MOST_ITEMS))))
    variables = {name: values[name] for name in ordered if name in values}
    # Before Python 3.13 the frame keeps `values`, a copy that would outlast the user's `del`.
    # More than three references mean that the user holds it too, from `locals()`.
    if isinstance(values, dict) and sys.getrefcount(values) <= 3:
        values.clear()
    return variables


def _is_module(value: Any) -> bool:
    return issubclass(type(value), tf.Module) or hasattr(type(value), "add_weight")


def _find(target: Any, holder: str, namespace: Mapping[str, Any]) -> Place | None:
    for name, value in list(itertools.islice(namespace.items(), MOST_ITEMS)):
        if value is target:
            return Place(holder, name)
        if isinstance(value, (list, tuple)):
            for index, item in enumerate(itertools.islice(value, MOST_ITEMS)):
                if item is target:
                    return Place(holder, name, index, len(value))
        elif isinstance(value, dict):
            for key, item in list(itertools.islice(value.items(), MOST_ITEMS)):
                if item is target and isinstance(key, (int, str)):
                    return Place(holder, name, key)
    return None
