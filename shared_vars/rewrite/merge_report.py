"""What a rewrite merged, and why it left the rest."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any, Literal

from shared_vars.reports import tables


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the rewrite did with one handle, read or constant.

    Attributes:
        kind: What it is.
        name: The variable's name for a handle, the node's for the others.
        device: Where it is.
        merged_into: The node that does its work along with others', if any.
        shared: Whether it is a repeat that another read's or constant's value now serves.
        reason: Why it is not merged.
        fetches: The names of the fetches that need it, in a graph.
    """

    kind: Literal["handle", "read", "constant"]
    name: str
    device: str
    merged_into: str | None = None
    shared: bool = False
    reason: str | None = None
    fetches: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class DeviceReport:
    """One device's counts. `skipped` maps "kind: reason" to names."""

    handles: int
    handles_merged: int
    reads: int
    reads_merged: int
    merged_read_ops: int
    reads_shared: int
    constants_shared: int
    skipped: dict[str, list[str]]


@dataclasses.dataclass(frozen=True, repr=False)
class Report(tables.Printable):
    """The result of `explain` or `merge_graph`. Print it, or look in `devices`."""

    entries: tuple[Entry, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def changed(self) -> bool:
        """Whether anything was merged or shared."""
        return any(entry.merged_into or entry.shared for entry in self.entries)

    @functools.cached_property
    def devices(self) -> dict[str, DeviceReport]:
        """The counts for each device."""
        groups = collections.defaultdict(list)
        for entry in self.entries:
            groups[entry.device].append(entry)
        return {device: _summarize(groups[device]) for device in sorted(groups)}

    def only(self, fetch: str) -> Report:
        """The part of a graph's report that concerns one fetch."""
        return Report(tuple(entry for entry in self.entries if fetch in entry.fetches), self.notes)

    def as_dict(self) -> dict[str, Any]:
        """The counts and notes, ready for JSON."""
        devices = {name: dataclasses.asdict(device) for name, device in self.devices.items()}
        return {"devices": devices, "notes": list(self.notes)}

    def __str__(self) -> str:
        if not self.entries:
            return "\n".join(self.notes or ["Nothing to merge: no resource variable is used."])
        header = ("device", "handles merged", "reads merged", "reads shared", "constants shared")
        rows = [
            (
                name,
                f"{d.handles_merged} of {d.handles}",
                f"{d.reads_merged} of {d.reads}",
                d.reads_shared,
                d.constants_shared,
            )
            for name, d in self.devices.items()
        ]
        skips = [
            f"  {name}, {len(names)} x {reason} ({names[0]}{', ...' * (len(names) > 1)})"
            for name, device in self.devices.items()
            for reason, names in device.skipped.items()
        ]
        lines = [*self.notes, tables.table(header, rows)]
        return "\n".join([*lines, "Not merged:", *skips] if skips else lines)


def _summarize(entries: list[Entry]) -> DeviceReport:
    handles, reads, constants = (
        [entry for entry in entries if entry.kind == kind]
        for kind in ("handle", "read", "constant")
    )
    skipped = collections.defaultdict(list)
    for entry in entries:
        if entry.reason:
            skipped[f"{entry.kind}: {entry.reason}"].append(entry.name)
    return DeviceReport(
        handles=len(handles),
        handles_merged=sum(entry.merged_into is not None for entry in handles),
        reads=len(reads),
        reads_merged=sum(entry.merged_into is not None for entry in reads),
        merged_read_ops=len({entry.merged_into for entry in reads} - {None}),
        reads_shared=sum(entry.shared for entry in reads),
        constants_shared=len(constants),
        skipped=dict(skipped),
    )
