"""Says how a strategy's recent steps were traced, and what their replicas exchange."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from typing import Any

from shared_vars.reports.tables import Printable, some, table

_RUNS_KEPT = 32
_history: weakref.WeakKeyDictionary[Any, collections.deque[TracedRun]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class TracedExchange:
    """One tensor that crosses between the replicas.

    Attributes:
        number: Counts the step's exchanges from 1. Tensors with one number are sent together.
        kind: "sum", "gather", "sparse gradient", "broadcast", or the workers' "message". With
            `shard=True` there are more, such as "weight gather".
        shape: The whole tensor's, with None for a length that is not known before the step runs.
        dtype: The name of its dtype.
        bytes: Its size, if the shape is known.
        op: The type of the op that needs it, or "update" or "result".
        line: The line of the user's code that made that op.
        layer: The name scopes around that op, which for Keras and Sonnet are a layer's path.
        lacks_rule: Whether it is gathered only because there is no rule for that op.
    """

    number: int
    kind: str
    shape: tuple[int | None, ...] | None
    dtype: str
    bytes: int | None
    op: str
    line: str
    layer: str
    lacks_rule: bool


@dataclasses.dataclass(frozen=True)
class UncompiledOps:
    """Ops of one type that run without XLA, in a step that is to be compiled.

    Attributes:
        op: Their type, or "all".
        count: How many there are in one replica, or None for all.
        reason: Why XLA is not given them.
        line, layer: Where the first of them comes from, as for an exchange.
    """

    op: str
    count: int | None
    reason: str
    line: str
    layer: str


@dataclasses.dataclass(frozen=True)
class TracedRun:
    """One step that was traced.

    Attributes:
        step: The function's name.
        replicas: The number of replicas in this process.
        traces: How many traces of the step they use.
        reason: Why each has a trace of its own, or None if they share.
        compiled: Whether XLA compiles all of a replica's ops.
        partitioned: Whether it was traced for one device, and its graph partitioned.
        exchanges: If so, what the replicas exchange.
        uncompiled: If XLA was asked for, the ops that run without it.
        unmirrored: The trainable variables that were made outside the scope, and have one copy.
    """

    step: str
    replicas: int
    traces: int
    reason: str | None = None
    compiled: bool = False
    partitioned: bool = False
    exchanges: tuple[TracedExchange, ...] = ()
    uncompiled: tuple[UncompiledOps, ...] = ()
    unmirrored: tuple[str, ...] = ()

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
        rows = [(x.step, x.replicas, x.traces, _how(x)) for x in self.runs]
        tables = [table(("step", "replicas", "traces", "shared"), rows)]
        for run in {x.step: x for x in self.runs if x.partitioned}.values():
            if run.exchanges:
                header = ("exchange", "kind", "tensor", "bytes", "for", "layer", "at")
                lines = table(header, map(_exchange_row, run.exchanges))
                tables.append(f"{run.step}, latest trace:\n{lines}")
            if run.uncompiled:
                left = [(x.op, x.count or "", x.reason, x.layer, x.line) for x in run.uncompiled]
                lines = table(("op", "count", "because", "layer", "at"), left)
                tables.append(f"{run.step}, not compiled:\n{lines}")
            if names := run.unmirrored:
                title = f"{run.step}, not mirrored, since they were made outside the scope"
                tables.append(f"{title}: {some(names)}")
        return "\n\n".join(tables)


def _how(run: TracedRun) -> str:
    if run.reason:
        return f"no: {run.reason}"
    xla = ", not all with XLA" if run.uncompiled else run.compiled * ", with XLA"
    return "yes" + run.partitioned * ", partitioned" + xla


def _exchange_row(x: TracedExchange) -> tuple[object, ...]:
    cause = x.op + x.lacks_rule * " (no rule)"
    return x.number, x.kind, f"{x.dtype}{_shape(x)}", x.bytes or "?", cause, x.layer, x.line


def _shape(exchange: TracedExchange) -> str:
    lengths = (
        ["..."] if exchange.shape is None else ["?" if x is None else x for x in exchange.shape]
    )
    return f"[{', '.join(map(str, lengths))}]"


def record(strategy: Any, run: TracedRun) -> None:
    _history.setdefault(strategy, collections.deque(maxlen=_RUNS_KEPT)).append(run)


def report_of(strategy: Any) -> TracingReport:
    return TracingReport(tuple(_history.get(strategy, ())))
