"""An optimizer's step on many devices: a plan, a reduction and an update."""

from __future__ import annotations

from typing import Any


def adopt(builder: Any, strategy: Any) -> None:
    """Takes over the steps of `builder`, if it is a Keras 3 optimizer."""
