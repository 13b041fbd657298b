"""What is packed or sharded, who owns what, and why the rest is left out."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_optimizers
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers.packer import Packer, nbytes
from shared_vars.optimizers.plan import Unit
from shared_vars.optimizers.slot_views import SlotView
from shared_vars.reports import tables
from shared_vars.variables import sharding, variable_copies
from shared_vars.variables.sharded import SplitVariable


@dataclasses.dataclass(frozen=True)
class BucketReport:
    """Variables that share one reduction and one update. `devices` hold their copies."""

    variables: tuple[str, ...]
    dtype: str
    devices: tuple[str, ...]
    nbytes: int
    owner: str | None = None


@dataclasses.dataclass(frozen=True)
class Skip:
    """A variable that is updated on its own."""

    variable: str
    reason: str
    owner: str | None = None


@dataclasses.dataclass(frozen=True)
class ShardedWeight:
    """A variable that is cut along `axis`, with the bytes of each device's shard."""

    variable: str
    axis: int
    part_bytes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class DeviceLoad:
    """What one device holds and does. `slot_bytes` is None until the optimizer is built."""

    weight_bytes: int
    updated_variables: int
    updated_bytes: int
    slot_bytes: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class PackingReport(tables.Printable):
    """Each variable is in a bucket or skipped. One that only some steps can pack is both."""

    total: int
    buckets: tuple[BucketReport, ...]
    skipped: tuple[Skip, ...]
    devices: dict[str, DeviceLoad] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    sharded: tuple[ShardedWeight, ...] = ()
    unsharded: tuple[Skip, ...] = ()
    unmirrored: tuple[str, ...] = ()

    @property
    def owners(self) -> dict[str, str]:
        """For each variable that has one, the device that keeps its slots and updates it."""
        owned = [(name, bucket.owner) for bucket in self.buckets for name in bucket.variables]
        owned += [(skip.variable, skip.owner) for skip in self.skipped]
        return {name: owner for name, owner in owned if owner is not None}

    def as_dict(self) -> dict[str, Any]:
        return {**tables.as_json(self), "owners": self.owners}

    def __str__(self) -> str:
        if not (self.total or self.devices):
            return "nothing is packed yet: the optimizer is not built"
        packed = sum(len(bucket.variables) for bucket in self.buckets)
        lines = [f"packed {packed} of {self.total} variables"]
        for number, bucket in enumerate(self.buckets):
            owner = f", owned by {_short(bucket.owner)}" if bucket.owner else ""
            lines.append(
                f"  bucket {number}: {len(bucket.variables)} {bucket.dtype} variables, "
                f"{bucket.nbytes:,} bytes{owner}"
            )
        groups: dict[tuple[str, str | None], list[str]] = {}
        for skip in self.skipped:
            groups.setdefault((skip.reason, skip.owner), []).append(skip.variable)
        for (reason, device), names in groups.items():
            owner = f", owned by {_short(device)}" if device else ""
            lines.append(f"  skipped {tables.some(names)}: {reason}{owner}")
        if self.sharded:
            size = sum(sum(each.part_bytes) for each in self.sharded)
            lines.append(
                f"sharded {tables.some([x.variable for x in self.sharded])}: {size:,} bytes"
            )
        lines += [f"not sharded: {skip.variable}: {skip.reason}" for skip in self.unsharded]
        if self.unmirrored:
            lines.append(f"not mirrored: {tables.some(self.unmirrored)}: made outside the scope")
        if len(self.devices) > 1:
            header = ("device", "weight bytes", "updates variables", "of bytes", "slot bytes")
            rows = [
                (_short(name), *("-" if x is None else f"{x:,}" for x in dataclasses.astuple(load)))
                for name, load in self.devices.items()
            ]
            lines += [tables.table(header, rows), *self.notes]
        return "\n".join(lines)


def report_of(
    optimizer: Any, variables: Sequence[Any] = (), weights: Sequence[Any] = (), strategy: Any = None
) -> PackingReport:
    """An optimizer's report. One that is not built yet reports its plan for `variables`.

    It also says where the model's `weights` are, whether the optimizer trains them or not.
    """
    report = _report(optimizer, variables)
    everything = (*(keras_optimizers.trained(optimizer) or variables), *weights)
    strategy = strategy or keras_optimizers.strategy_of(optimizer)
    sharded, unsharded, unmirrored = [], [], []
    held = collections.Counter(dict.fromkeys(report.devices, 0))
    for variable in {id(backing(x)): x for x in everything}.values():
        value, name = backing(variable), _name(variable)
        held.update({x.device: nbytes(x) for x in _on_devices(value)})
        if isinstance(value, SplitVariable):
            sharded.append(ShardedWeight(name, value.cut.axis, value.cut.shard_bytes(value.dtype)))
        elif reason := sharding.reason_against(value):
            unsharded.append(Skip(name, reason))
        elif variable_copies.is_from_outside(strategy, value):
            unmirrored.append(name)
    idle = DeviceLoad(0, 0, 0, 0 if optimizer.built else None)
    devices = {
        device: dataclasses.replace(report.devices.get(device, idle), weight_bytes=size)
        for device, size in held.items()
    }
    return dataclasses.replace(
        report,
        devices=devices,
        sharded=tuple(sharded),
        unsharded=tuple(unsharded),
        unmirrored=tuple(unmirrored),
    )


def _report(optimizer: Any, variables: Sequence[Any]) -> PackingReport:
    inner = keras_optimizers.inner_optimizers(optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _report(inner[0], variables)
    if inner and optimizer.built and all(each.built for each in inner):
        return _combined([_report(each, ()) for each in inner])

    packer = keras_optimizers.extension(optimizer) or Packer(
        "the optimizer was neither made under a strategy of shared_vars that packs, nor given to "
        "packed()"
    )
    variables = keras_optimizers.trained(optimizer) if optimizer.built else variables
    values, refusal = [backing(variable) for variable in variables], packer.reason(optimizer)
    if refusal:
        plan = tuple(Unit((at,), nbytes(value), refusal) for at, value in enumerate(values))
    else:
        plan = tuple(store.unit for store in packer.stores) or packer.plan(optimizer, variables)

    names = list(map(_name, variables))
    rows = keras_optimizers.slots(optimizer).values()
    buckets, skipped = [], {}
    loads: dict[str, list[Any]] = {}
    for unit in plan:
        first = values[unit.members[0]]
        devices = tuple(x.device for x in _on_devices(first))
        owner = None if unit.owner is None else devices[unit.owner]
        if unit.is_bucket:
            members = tuple(names[at] for at in unit.members)
            buckets.append(BucketReport(members, first.dtype.name, devices, unit.nbytes, owner))
        for at in unit.members:
            if reason := unit.reason or packer.apart.get(at):
                in_shards = f"{reason}, and each device updates a shard"
                skipped[at] = (
                    Skip(names[at], in_shards) if unit.is_shard else Skip(names[at], reason, owner)
                )
        slots = [backing(row[at]) for row in rows for at in unit.members if row[at] is not None]
        for position, device in enumerate(devices):
            if unit.is_shard and owner != device:
                continue
            updates = owner in (None, device)
            work = (len(unit.members), unit.nbytes) if updates else (0, 0)
            kept = sum(_bytes_on(position, slot, updates) for slot in slots)
            loads.setdefault(device, []).append((0, *work, kept))

    no_owners = None if refusal else packer.owner_reason(optimizer, variables)
    return PackingReport(
        len(names),
        tuple(buckets),
        tuple(skipped[at] for at in sorted(skipped)),
        {device: _total(rows, optimizer.built) for device, rows in loads.items()},
        (f"Every device keeps all the slots: {no_owners}.",) if no_owners else (),
    )


def _on_devices(value: Any) -> Sequence[Any]:
    """The real variables behind one: its shards, its copies, or itself."""
    if isinstance(value, SplitVariable):
        return value.shards
    return value.values if isinstance(value, tf.distribute.DistributedValues) else [value]


def _bytes_on(position: int, value: Any, has_whole: bool) -> int:
    """What one device holds of a variable. `has_whole` decides for one that is not in shards."""
    storage = value.storage if isinstance(value, SlotView) else value
    if isinstance(storage, SplitVariable):
        return nbytes(storage.shards[position])
    return nbytes(value) if has_whole else 0


def _name(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def _total(rows: Sequence[Sequence[int]], built: bool) -> DeviceLoad:
    weights, count, updated, slots = map(sum, zip(*rows))
    return DeviceLoad(weights, count, updated, slots if built else None)


def _combined(reports: Sequence[PackingReport]) -> PackingReport:
    """The report of an optimizer that passes each of its variables to another optimizer."""
    loads: dict[str, list[Any]] = {}
    for each in reports:
        for device, load in each.devices.items():
            loads.setdefault(device, []).append(dataclasses.astuple(load))
    return PackingReport(
        sum(each.total for each in reports),
        tuple(bucket for each in reports for bucket in each.buckets),
        tuple(skip for each in reports for skip in each.skipped),
        {device: _total(rows, built=True) for device, rows in loads.items()},
        tuple(dict.fromkeys(note for each in reports for note in each.notes)),
    )


def _short(device: str) -> str:
    return device.rpartition("device:")[2]
