"""Tells when a new variable is first read, assigned or captured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf.classes import added, mix_in, require


def call_before_use(variable: Any, action: Callable[[], None]) -> None:
    """Every use of this plain `tf.Variable` first calls `action`, until `release`."""
    require(variable, "_handle")
    vars(variable)["_held"] = type(variable), action
    mix_in(variable, _Held)


def release(variable: Any) -> None:
    """Leaves the variable just as it was."""
    variable.__class__, _ = vars(variable).pop("_held")


class _Held(tf.Variable):
    """Whatever uses a variable's value asks for its handle."""

    @property
    def device(self) -> str:
        return vars(self)["_handle"].device

    @property
    @added
    def _handle(self) -> Any:
        _, action = vars(self)["_held"]
        action()
        return vars(self)["_handle"]
