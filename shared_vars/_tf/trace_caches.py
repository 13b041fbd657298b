"""Decides which callers may use a nested tf.function's trace again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import context


@contextlib.contextmanager
def kept_apart(device: tf.DeviceSpec) -> Iterator[None]:
    """In a replica, no trace of a nested function is shared between this scope and any other.

    TensorFlow looks such traces up by the name of the thread's eager device. Here that is `device`,
    under a name that equals no other.
    """
    eager = context.context()
    former = eager.device_name, eager.device_spec
    local = tf.DeviceSpec(device_type=device.device_type, device_index=device.device_index)
    eager._set_device(_UniqueName(local.to_string()), local)
    try:
        yield
    finally:
        eager._set_device(*former)


class _UniqueName(str):
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other
