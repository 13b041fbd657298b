"""Lays out what merging does to a SavedModel, as text or for JSON."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Sequence
from typing import Any

from shared_vars.rewrite import Report
from shared_vars.saved_models.rewriting import TagSet


def as_dict(tag_set: TagSet) -> dict[str, Any]:
    """For each signature and device, the variables' names and the counts of a `Report`."""
    signatures = {}
    for name in tag_set.signatures:
        report = tag_set.report.only(name)
        variables = _variables(report)
        signatures[name] = {
            device: {"variables": variables[device], **counts}
            for device, counts in report.as_dict()["devices"].items()
        }
    return {
        "tags": list(tag_set.tags),
        "would_change": tag_set.report.changed,
        "notes": _notes(tag_set.report),
        "signatures": signatures,
    }


def by_signature(tag_set: TagSet) -> str:
    """A table for each signature."""
    parts = _notes(tag_set.report)
    for name in tag_set.signatures:
        report = Report(tag_set.report.only(name).entries)
        count = sum(map(len, _variables(report).values()))
        heading = f"Signature {name}: {count} resource variable{'s' * (count != 1)}"
        parts.append(_section(heading, [str(report)] if report.entries else []))
    return _section(_heading(tag_set), parts)


def summary(tag_set: TagSet) -> str:
    """One table for all signatures."""
    report = tag_set.report
    table = [str(Report(report.entries))] if report.entries and not _is_merged(report) else []
    return _section(_heading(tag_set), [*_notes(report), *table])


def _notes(report: Report) -> list[str]:
    if report.changed:
        return list(report.notes)
    if _is_merged(report):
        return ["Nothing to merge: the model is already merged.", *report.notes]
    if report.entries or report.notes:
        return ["Nothing to merge.", *report.notes]
    return ["Nothing to merge: the model has no variables."]


def _is_merged(report: Report) -> bool:
    return not report.changed and any(x.reason == "already merged" for x in report.entries)


def _variables(report: Report) -> dict[str, list[str]]:
    variables = collections.defaultdict(list)
    for entry in report.entries:
        if entry.kind == "handle":
            variables[entry.device].append(entry.name)
    return variables


def _heading(tag_set: TagSet) -> str:
    return f"Tag set {','.join(tag_set.tags) or '(empty)'}"


def _section(heading: str, parts: Sequence[str]) -> str:
    return "\n".join([heading, *(textwrap.indent(part, "  ") for part in parts)])
