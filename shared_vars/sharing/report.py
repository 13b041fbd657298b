"""The report of which devices share which variables."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from shared_vars.reports import tables
from shared_vars.sharing.index import Record

_HEADER = ("variable", "shape", "dtype", "shared with", "matched by", "created at")


class SharingReport(str, tables.Printable):
    """A table as a string, which also gives its contents as a dict."""

    _variables: list[dict[str, Any]]

    @classmethod
    def of(cls, records: Iterable[Record], if_empty: str = "No variables stored.") -> SharingReport:
        """Describes the records as they are now, and keeps none of their variables alive."""
        variables = [_entry(record) for record in records]
        report = cls(_text(variables) if variables else if_empty)
        report._variables = variables
        return report

    def as_dict(self) -> dict[str, Any]:
        """The variables, and how many are shared and unclaimed, ready for `json.dumps`."""
        return {"variables": copy.deepcopy(self._variables), **_totals(self._variables)}


def _entry(record: Record) -> dict[str, Any]:
    shape = record.traits.get("shape")
    return {
        "path": record.request.full_path,
        "shape": list(shape) if isinstance(shape, tuple) else None,
        "dtype": record.traits.get("dtype"),
        "shared_with": sorted(record.shared_with),
        "matched_by": sorted(set(record.shared_with.values())),
        "created_at": record.request.source,
    }


def _totals(variables: list[dict[str, Any]]) -> dict[str, int]:
    shared = sum(bool(variable["shared_with"]) for variable in variables)
    return {"shared": shared, "unclaimed": len(variables) - shared}


def _text(variables: list[dict[str, Any]]) -> str:
    rows = [
        (
            variable["path"],
            "<unknown>" if variable["shape"] is None else tuple(variable["shape"]),
            variable["dtype"],
            ", ".join(map(str, variable["shared_with"])) or "unclaimed",
            ", ".join(variable["matched_by"]),
            variable["created_at"],
        )
        for variable in variables
    ]
    summary = "{shared} shared, {unclaimed} unclaimed.".format_map(_totals(variables))
    return f"{tables.table(_HEADER, rows)}\n{summary}"
