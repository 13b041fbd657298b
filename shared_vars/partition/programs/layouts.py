"""How a tensor of the one-device graph is spread over the replicas."""

from __future__ import annotations

import dataclasses
import enum
from typing import ClassVar, Union


class Kind(enum.Enum):
    WHOLE = "every replica has all of it"
    PARTIAL = "the replicas' tensors add up to it"
    OPAQUE = "each replica has what a kernel keeps of its rows, which only a gradient can read"


@dataclasses.dataclass(frozen=True)
class Split:
    """Each replica has the part of an axis that goes with its rows.

    The axis has the same number of entries for each row of the batch, in the rows' order. For a
    tensor list or an optional, it is an axis of the items.
    """

    axis: int
    count: ClassVar[int] = 1


@dataclasses.dataclass(frozen=True)
class Blocks:
    """An axis is `count` equal blocks, one after another, and each of them is split."""

    axis: int
    count: int


def in_blocks(axis: int, count: int) -> Split | Blocks:
    return Split(axis) if count == 1 else Blocks(axis, count)


Layout = Union[Kind, Split, Blocks]
WHOLE, PARTIAL, OPAQUE = Kind.WHOLE, Kind.PARTIAL, Kind.OPAQUE


class CannotConvert(Exception):
    """A list, an optional or a kernel's reserved output is needed in another layout."""
