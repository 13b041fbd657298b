"""An optimizer's step on many devices: a plan, a reduction and an update."""

from __future__ import annotations

from typing import Any

import keras

from shared_vars._tf import distribute
from shared_vars.optimizers import wrappers
from shared_vars.settings import settings_of


def adopt(builder: Any, strategy: Any) -> None:
    """Takes over the steps of `builder`, if it is a Keras 3 optimizer that is being made."""
    settings = settings_of(strategy)
    if settings is None or not isinstance(builder, keras.optimizers.Optimizer):
        return
    off = None if settings.pack else "the strategy has pack=False"
    if distribute.in_replica_of(strategy):
        off = "it was made inside a replica, so each replica has its own"
    if settings.pack or settings.like_one_device:
        wrappers.install(builder, off)
