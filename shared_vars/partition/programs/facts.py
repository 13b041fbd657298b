"""What is known, before the step runs, of a tensor of the one-device graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.sizes import Dim


@dataclasses.dataclass(frozen=True, eq=False)
class Facts:
    """Each field is None if it is not known.

    Attributes:
        dims: The length of each axis, for the whole batch.
        entries: For a small tensor of integers, such as a shape, an object array of `Dim`s.
        item: For a tensor list or an optional, what holds for all that is in it.
    """

    dims: tuple[Dim, ...] | None = None
    entries: Any = None
    item: Facts | None = None

    def mapped(self, change: Callable[[Dim], Dim], items: bool = True) -> Facts:
        """The same facts with `change` applied to every length."""
        if self is NO_ITEM or self is ZERO_ITEM:
            return self
        return Facts(
            None if self.dims is None else tuple(map(change, self.dims)),
            None if self.entries is None else each(change, self.entries),
            self.item.mapped(change) if self.item and items else self.item,
        )

    def same_as(self, other: Facts | None) -> bool:
        if other is None or NO_ITEM in (self, other) or ZERO_ITEM in (self, other):
            return self is other
        items = self.item.same_as(other.item) if self.item else other.item is None
        return items and self.dims == other.dims and np.array_equal(self.entries, other.entries)


NO_ITEM = Facts()  # The item of an empty list.
ZERO_ITEM = Facts()  # The item of a list whose places are not set yet, and so read as zeros.


def each(fn: Callable[..., Any], *arrays: Any) -> Any:
    """`fn` of each entry of object arrays, which broadcast."""
    return np.array(np.frompyfunc(fn, len(arrays), 1)(*arrays), object)


def either(a: Facts | None, b: Facts | None) -> Facts | None:
    """What holds for a tensor that may be one or the other."""
    if a is NO_ITEM or b is NO_ITEM:
        return b if a is NO_ITEM else a
    if a is None or b is None or a is b:
        return a and b
    if a is ZERO_ITEM or b is ZERO_ITEM:
        return dataclasses.replace(b if a is ZERO_ITEM else a, entries=None)
    dims = entries = None
    if a.dims is not None and b.dims is not None and len(a.dims) == len(b.dims):
        dims = tuple(map(sizes.either, a.dims, b.dims))
    if a.entries is not None and b.entries is not None and a.entries.shape == b.entries.shape:
        entries = each(sizes.either, a.entries, b.entries)
    return Facts(dims, entries, either(a.item, b.item))
