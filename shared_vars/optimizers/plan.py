"""Which variables are updated together, and on which device. Plain values in and out."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

SMALLEST_SPLIT_BYTES = 1 << 20
_BUSIEST = 1.25  # Times an even share. Its link then carries under 1.2 times a ring's bytes.


@dataclasses.dataclass(frozen=True)
class PackingOptions:
    """The keyword arguments of `packed`. Our strategies pack with the defaults."""

    bucket_bytes: int = 128 * 1024
    max_variable_bytes: int = 32 * 1024
    elementwise: bool = False

    def __post_init__(self) -> None:
        for name in ("bucket_bytes", "max_variable_bytes"):
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(f"`{name}` must be an integer, not {size!r}.")
            if int(size) < 1:
                raise ValueError(f"`{name}` must be positive, not {size}.")
        if not isinstance(self.elementwise, bool):
            raise TypeError(f"`elementwise` must be True or False, not {self.elementwise!r}.")


@dataclasses.dataclass(frozen=True)
class Candidate:
    """What the plan needs to know of one variable.

    Attributes:
        nbytes: The size of one copy.
        kind: Only variables of one kind share a bucket.
        reason: Why it must stay out of every bucket, if it must.
        shape_key: Variables that are equal in this take the fewest ops to join and to split.
        shard_bytes: If its rule can update it in shards, the size of each owner's shard.
        is_sharded: Whether it lies in those shards already.
    """

    nbytes: int
    kind: Hashable = None
    reason: str | None = None
    shape_key: Any = ()
    shard_bytes: tuple[int, ...] = ()
    is_sharded: bool = False


@dataclasses.dataclass(frozen=True)
class Unit:
    """One reduction and one update: of a bucket of small variables, of a variable, or of a shard.

    Attributes:
        members: The variables, by their position in the optimizer.
        nbytes: Their size together.
        reason: Why a single variable is in no bucket. A bucket has none.
        owner: The position of the device that keeps the slots and updates. None means all do.
        is_shard: Whether it is only the owner's shard of its variable. Each owner then has one.
    """

    members: tuple[int, ...]
    nbytes: int
    reason: str | None = None
    owner: int | None = None
    is_shard: bool = False

    @property
    def is_bucket(self) -> bool:
        return len(self.members) > 1


Plan = tuple[Unit, ...]


def make_plan(candidates: Sequence[Candidate], options: PackingOptions, owners: int = 0) -> Plan:
    """Fills buckets in order, and gives each unit to one of `owners` devices, if there are any.

    Sharded variables are updated in shards. So are the largest others, until the owners are even.
    Nothing but the arguments goes into it, so all workers arrive at the same plan.

    >>> candidates = [Candidate(size) for size in (10, 900, 10, 500)]
    >>> plan = make_plan(candidates, PackingOptions(100), owners=2)
    >>> [(unit.members, unit.owner) for unit in plan]
    [((0, 2), 1), ((1,), 0), ((3,), 1)]
    """
    split = {at for at, candidate in enumerate(candidates) if candidate.is_sharded}
    plan = _plan(candidates, options, owners, split if owners else set())
    for at in sorted(range(len(candidates)), key=lambda at: -candidates[at].nbytes):
        if not owners or candidates[at].nbytes < SMALLEST_SPLIT_BYTES or _is_even(plan, owners):
            break
        if candidates[at].shard_bytes and at not in split:
            split.add(at)
            plan = _plan(candidates, options, owners, split)
    return plan


def _is_even(plan: Plan, owners: int) -> bool:
    loads = [sum(unit.nbytes for unit in plan if unit.owner == at) for at in range(owners)]
    return max(loads) <= _BUSIEST * sum(loads) / owners


def _plan(
    candidates: Sequence[Candidate], options: PackingOptions, owners: int, split: set[int]
) -> Plan:
    limit = min(options.max_variable_bytes, options.bucket_bytes)
    units: list[Unit] = []
    kinds: dict[Hashable, list[int]] = {}
    for index, candidate in enumerate(candidates):
        large = f"it is large (over {limit:,} bytes)" if candidate.nbytes > limit else None
        reason = candidate.reason or large
        if reason and index in split and candidate.shard_bytes:
            sizes = enumerate(candidate.shard_bytes)
            units += [Unit((index,), size, reason, owner, is_shard=True) for owner, size in sizes]
        elif reason:
            units.append(Unit((index,), candidate.nbytes, reason))
        else:
            kinds.setdefault(candidate.kind, []).append(index)
    for indices in kinds.values():
        if owners:  # Every device splits each bucket that it receives.
            indices.sort(key=lambda index: candidates[index].shape_key)
        units += _fill({index: candidates[index].nbytes for index in indices}, options.bucket_bytes)
    units.sort(key=lambda unit: unit.members)
    return _assign_owners(units, owners) if owners else tuple(units)


def _fill(sizes: dict[int, int], capacity: int) -> list[Unit]:
    """Cuts the variables, in order, into buckets of at most `capacity` bytes."""
    groups: list[list[int]] = [[]]
    room = capacity
    for index, size in sizes.items():
        if size > room:
            groups.append([])
            room = capacity
        groups[-1].append(index)
        room -= size
    return [
        Unit(
            tuple(sorted(group)),
            sum(map(sizes.__getitem__, group)),
            None if len(group) > 1 else "it would be alone in its bucket",
        )
        for group in groups
    ]


def _assign_owners(units: list[Unit], owners: int) -> Plan:
    """Gives each unit, the largest first, to the device that has the fewest bytes so far."""
    loads = [0] * owners
    # Shards add the same load to every device.
    whole = [at for at, unit in enumerate(units) if not unit.is_shard]
    for at in sorted(whole, key=lambda at: -units[at].nbytes):
        owner = loads.index(min(loads))
        loads[owner] += units[at].nbytes
        units[at] = dataclasses.replace(units[at], owner=owner)
    return tuple(units)
