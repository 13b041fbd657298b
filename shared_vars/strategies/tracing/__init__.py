"""Runs a step on every replica."""

from __future__ import annotations

from typing import Any


def run(
    strategy: Any, each_replica: Any, fn: Any, args: Any, kwargs: Any, keras_step: Any = None
) -> Any:
    """Returns what `strategy.run(fn, args, kwargs)` does.

    Args:
        strategy: One of ours.
        each_replica: Takes `fn`, `args` and `kwargs`, and calls `fn` once for each replica.
        fn: The step.
        args: Its arguments, which may be distributed.
        kwargs: Likewise.
        keras_step: If `fn` stands for a step of a Keras model, the model and the method's name.
    """
    return each_replica(fn, args, kwargs)
