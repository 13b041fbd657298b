"""What every report has in common: it prints as a table, and converts to JSON's types."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any


class Printable:
    """The base of every report. A subclass defines `__str__` and `as_dict`."""

    def as_dict(self) -> dict[str, Any]:
        """The report's contents, ready for `json.dumps`."""
        raise NotImplementedError

    def __str__(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self)


def as_json(report: Any) -> dict[str, Any]:
    """The fields of a dataclass, in JSON's types at every depth."""
    return json.loads(json.dumps(dataclasses.asdict(report)))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned columns under a header."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def some(names: Sequence[str]) -> str:
    """The first three names, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
