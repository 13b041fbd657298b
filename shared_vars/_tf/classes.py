"""Specializes single TensorFlow objects, so that their classes stay as they are."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    # TensorFlow and Keras show, and sometimes test, the names of these classes.
    return type(base)(base.__name__, (mixin, base), {"__module__": mixin.__module__})


def mix_in(instance: Any, mixin: type) -> None:
    """Makes `mixin`'s methods override those of this one object."""
    if not isinstance(instance, mixin):
        base: type = type(instance)
        instance.__class__ = _subclass(mixin, base)
