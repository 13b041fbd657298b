"""Meets a Keras model when a strategy runs one of its steps."""

from __future__ import annotations

from typing import Any

from shared_vars._tf import keras_owners


def run(strategy: Any, replicate: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """`strategy.run`. `replicate(fn, args, kwargs, keras_step=None)` runs `fn` on each replica."""
    return replicate(fn, args, kwargs, keras_step=keras_owners.step_of(fn))
