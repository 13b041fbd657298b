"""Describes a partitioned step for `strategy.tracing_report()`."""

from __future__ import annotations

import collections
import warnings
import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_pieces
from shared_vars.partition import updates
from shared_vars.partition.programs import sizes, xla
from shared_vars.partition.programs.lowering import Schedule
from shared_vars.partition.programs.program import Exchange, Traffic
from shared_vars.partition.rules import RULES
from shared_vars.reports import source_lines, tracing_report
from shared_vars.reports.tracing_report import TracedExchange, TracedRun, UncompiledOps

_LARGE_GATHER = 1 << 20  # Elements.
_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def record(strategy: Any, name: str, mesh: Any, schedule: Schedule, wants_xla: bool) -> None:
    """Adds a step to the report, and warns of a large gather that a rule would have spared."""
    groups = enumerate(schedule.transfers(), 1)
    exchanges = tuple(_described(number, x) for number, group in groups for x in group)
    uncompiled = _uncompiled(schedule)
    if wants_xla and not schedule.program.options.compiled:
        uncompiled = (UncompiledOps("all", None, xla.NO_COMPILER, "", ""),)
    run = TracedRun(
        name,
        len(mesh.devices),
        traces=1,
        compiled=wants_xla and not uncompiled,
        partitioned=True,
        exchanges=exchanges,
        uncompiled=uncompiled,
        unmirrored=schedule.program.unmirrored_weights,
    )
    tracing_report.record(strategy, run)
    for exchange in exchanges:
        _warn_of_gather(strategy, exchange)


def _described(number: int, transfer: Exchange | Traffic) -> TracedExchange:
    tensor, op = transfer.outputs[0] if isinstance(transfer, Exchange) else transfer, transfer.cause
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    count = tensor.shape.num_elements()
    size = None if count is None or tensor.dtype == tf.string else count * tensor.dtype.size
    cause = "" if op is None else op.type
    if cause == "Identity":  # No other Identity needs its input in another layout.
        cause, op = "result", op.inputs[0].op
    elif cause == "IdentityN" or (cause and updates.update_of(op)):
        cause = "update"
    lacks_rule = isinstance(transfer, Exchange) and transfer.lacks_rule and cause not in RULES
    return TracedExchange(
        number,
        transfer.kind,
        shape,
        tensor.dtype.name,
        size,
        cause,
        *_place(op),
        lacks_rule=lacks_rule and transfer.kind == "gather",
    )


def _place(op: Any) -> tuple[str, str]:
    """The user's line, and the layer."""
    return ("", "") if op is None else (source_lines.users_line(op), graph_pieces.scope_of(op))


def _uncompiled(schedule: Schedule) -> tuple[UncompiledOps, ...]:
    alike = collections.defaultdict(list)
    for kind, reason, cause in schedule.left_out():
        alike[kind, reason].append(cause)
    return tuple(
        UncompiledOps(kind, len(causes), reason, *_place(causes[0]))
        for (kind, reason), causes in alike.items()
    )


def _warn_of_gather(strategy: Any, exchange: TracedExchange) -> None:
    if not exchange.lacks_rule or exchange.op in _warned.setdefault(strategy, set()):
        return
    dims = (sizes.unknown() if x is None else x for x in exchange.shape or ())
    if sizes.guess(sizes.product(dims)) >= _LARGE_GATHER:
        _warned[strategy].add(exchange.op)
        where = ", ".join(filter(None, (exchange.layer, exchange.line)))
        warnings.warn(
            f"There is no rule for running {exchange.op} ({where}) on a replica's own rows, so a "
            f"tensor of shape {exchange.shape} is gathered on one device in each step. The result "
            "is right, but the step is slower. `strategy.tracing_report()` lists all exchanges.",
            stacklevel=2,
        )
