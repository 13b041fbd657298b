"""The layers, modules, metrics and optimizers that are making a variable, read from the stack."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from shared_vars._tf import variable_makers
from shared_vars.sharing import names, sites

MOST_ITEMS = 128  # How far any list is searched, so that no cost grows with the model.


@dataclasses.dataclass
class Owner:
    """A named object that has a method on the stack."""

    name: str
    value: Any = None  # None if only its name is known.
    depth: int = 0  # The position of its outermost method among the frames.

    @property
    def has_default_name(self) -> bool:
        """Whether it is named after its class, so that a number in its name only counts objects."""
        plain = names.without_counters(self.name).replace("_", "")
        return plain.lower() == type(self.value).__name__.replace("_", "").lower()

    @property
    def keeps_its_scope(self) -> bool:
        """Whether its name scope is fixed when it is made, so that a counter there identifies it.

        A Keras layer opens a new scope for each call, and a graph numbers those as they come.
        """
        return isinstance(self.value, tf.Module) and not hasattr(type(self.value), "add_weight")


def on_stack(frames: Sequence[FrameType]) -> list[Owner]:
    """The owners in `frames`, both innermost first."""
    owners: dict[int, Owner] = {}
    for depth, frame in enumerate(frames):
        if (value := _self(frame)) is not None and (name := variable_makers.name_of(value)):
            owners.setdefault(id(value), Owner(name.replace("/", ">"), value)).depth = depth
    running = list(owners.values())
    variable = deferred_variable(frames)
    return running if variable is None else _finished_layers(variable.path, running) + running


def deferred_variable(frames: Iterable[FrameType]) -> Any:
    """The Keras 3 variable that is being made after its layer's symbolic call, or None."""
    for frame in itertools.takewhile(sites.library, frames):
        if (variable := variable_makers.deferred_variable(frame)) is not None:
            return variable
    return None


def _finished_layers(path: str, running: list[Owner]) -> list[Owner]:
    """The layers in a deferred variable's path that are no longer on the stack."""
    running_names = {owner.name for owner in running}
    inner = itertools.takewhile(lambda name: name not in running_names, path.split("/")[-2::-1])
    parent, owners = running[0].value if running else None, []
    for name in reversed(list(inner)):
        layers = variable_makers.sublayers(parent)[:MOST_ITEMS]
        namesakes = [layer for layer in layers if layer.name == name]
        parent = namesakes[0] if len(namesakes) == 1 else None
        owners.append(Owner(name, parent))
    return owners[::-1]


def keras_shape(frames: Sequence[FrameType]) -> Any:
    """The shape of the Keras 3 variable being made, which older Keras does not pass on, or None."""
    for frame in itertools.takewhile(sites.library, frames):
        if (variable := variable_makers.keras_variable(frame)) is not None:
            return variable.shape
    return None


def _self(frame: FrameType) -> Any:
    """The object whose method `frame` runs, if it is of a kind that can own variables."""
    library = sites.library(frame)
    if frame.f_code.co_varnames[:1] != ("self",) or library in sites.OWNERLESS_LIBRARIES:
        return None
    value = frame.f_locals.get("self")
    if library == "tensorflow":
        return value if isinstance(value, (tf.Module, tf.train.ExponentialMovingAverage)) else None
    is_variable = library is not None and hasattr(type(value), "assign")
    return None if is_variable else value
