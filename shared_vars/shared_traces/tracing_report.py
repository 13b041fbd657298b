"""Says for a strategy's recent runs whether the replicas shared a trace."""

from __future__ import annotations

import dataclasses
from typing import Any

from shared_vars.reports import Printable, table


@dataclasses.dataclass(frozen=True)
class TracedRun:
    """One `run` that was traced.

    Attributes:
        step: The function's name.
        replicas: The number of replicas in this process.
        traces: How many traces of the step they use.
        reason: Why each has a trace of its own, or None if they share.
        compiled: Whether XLA compiles the shared trace.
    """

    step: str
    replicas: int
    traces: int
    reason: str | None = None
    compiled: bool = False

    @property
    def shared(self) -> bool:
        return self.reason is None


@dataclasses.dataclass(frozen=True, repr=False)
class TracingReport(Printable):
    """The latest traced runs, oldest first."""

    runs: tuple[TracedRun, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"runs": [{**dataclasses.asdict(x), "shared": x.shared} for x in self.runs]}

    def __str__(self) -> str:
        if not self.runs:
            return "No step has been traced."
        rows = [
            (
                x.step,
                x.replicas,
                x.traces,
                f"no: {x.reason}" if x.reason else "yes" + x.compiled * ", with XLA",
            )
            for x in self.runs
        ]
        return table(("step", "replicas", "traces", "shared"), rows)
