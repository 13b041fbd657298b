"""Tells which Keras 3 objects are making a variable, without importing Keras."""

from __future__ import annotations

import sys
from typing import Any


def building() -> list[Any]:
    """The layers, seed generators, metrics and optimizers being built, outermost first."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    scopes = state.get_global_attribute("name_scope_stack") if state else None
    return [scope.caller for scope in scopes or () if scope.caller is not None]
