"""Meets a Keras model when a strategy runs one of its steps."""

from __future__ import annotations

from typing import Any


def run(strategy: Any, replicate: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """`strategy.run`. `replicate(fn, args, kwargs, keras_step=None)` runs `fn` on each replica."""
    name = getattr(fn, "__name__", None)
    if name in ("train_step", "test_step") and hasattr(fn, "__self__"):
        return replicate(fn, args, kwargs, keras_step=(fn.__self__, name))
    return replicate(fn, args, kwargs)
