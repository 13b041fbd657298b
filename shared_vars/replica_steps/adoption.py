"""Meets each Keras 3 object that makes a variable under one of our strategies."""

from __future__ import annotations

from typing import Any

from shared_vars._tf import keras_owners


def meet_builders(strategy: Any) -> None:
    """Specializes the objects for which `strategy` is about to make a variable."""
    builders = keras_owners.building()
    if builders:
        from shared_vars import optimizers  # Keras is imported by now.
        from shared_vars.replica_steps import hooks

        hooks.meet_builder(builders[-1])
        model = keras_owners.compiling() if getattr(builders[-1], "name", None) == "loss" else None
        if model is not None:
            hooks.meet_compiled(model)
        optimizers.adopt(builders[-1], strategy)
