# ruff: noqa: SLF001
"""Sees to it that a `tf.train.Checkpoint` restores an optimizer's slots with its step count.

TensorFlow stamps each object that a restore matches with that restore's number, and does all the
stamping before it assigns any value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_optimizers


def watch_restores(optimizer: Any) -> None:
    """Makes every later restore of `optimizer` end in an error if it leaves slots out."""
    counter = optimizer._iterations

    def restore(tensors: dict[str, tf.Tensor]) -> Any:
        if tf.executing_eagerly():
            _check(optimizer, max(int(counter.numpy()), *map(int, tensors.values())))
        return type(counter)._restore_from_tensors(counter, tensors)

    counter._restore_from_tensors = restore


@contextlib.contextmanager
def restoring_afterwards(optimizer: Any) -> Iterator[None]:
    """Makes a restore that waits for the optimizer's slots wait until this scope has ended.

    TensorFlow would restore each slot as it is made, and `build` may then assign its first value.
    """
    containers = [
        value
        for value in vars(optimizer).values()
        if isinstance(value, tf.__internal__.tracking.Trackable)
        and not isinstance(value, keras.optimizers.Optimizer)
    ]
    held = []
    for parent in (optimizer, *containers):
        parent._maybe_initialize_trackable()
        held.append((parent, dict(parent._deferred_dependencies)))
        parent._deferred_dependencies.clear()
    try:
        yield
    finally:
        for parent, waiting in held:
            parent._deferred_dependencies.update(waiting)
    for parent, waiting in held:
        for name in waiting:
            if (child := parent._lookup_dependency(name)) is not None:
                parent._handle_deferred_dependencies(name, child)


def check_deferred_restore(optimizer: Any) -> None:
    """Raises if a restore that came before `build` had nothing for some of the new slots."""
    if "_restore_from_tensors" not in vars(optimizer._iterations):
        return  # `watch_restores` was not called for this optimizer.
    with tf.init_scope():
        if _stamp(optimizer._iterations) >= 0 and tf.executing_eagerly():
            _check(optimizer, int(optimizer._iterations.numpy()))


def _check(optimizer: Any, steps: int) -> None:
    latest = _stamp(optimizer._iterations)
    # Before any step, fresh slots are the right ones. A restore of the counter alone is no fault.
    if not steps or _stamp(optimizer) < latest:
        return
    missing = [
        variable.path
        for variable in optimizer._variables
        if variable is not optimizer._learning_rate and _stamp(variable) < latest
    ]
    # Slots also match by position alone, so those of another rule can pass for the right ones.
    missing = missing or [
        name
        for name in keras_optimizers.slots(optimizer)
        if (tracked := optimizer._lookup_dependency(name)) is not None and _stamp(tracked) < latest
    ]
    if missing:
        rest = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(
            f"The checkpoint restores optimizer '{optimizer.name}' but has no value for "
            f"'{missing[0]}'{rest}. It was written by another kind of optimizer, with other "
            "settings, for other variables, or before the optimizer was built. To start with fresh "
            "slots, restore the weights alone."
        )


def _stamp(trackable: Any) -> int:
    return getattr(trackable, "_self_update_uid", -1)
