"""Traces a function for one device, and builds its partitioned graph in the current one."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs
from shared_vars.partition import propagation, recovery, updates
from shared_vars.partition.batches import Batch
from shared_vars.partition.dealing import Dealer
from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.layouts import WHOLE, CannotConvert
from shared_vars.partition.programs.lowering import Schedule
from shared_vars.partition.programs.nodes import CannotPartition
from shared_vars.partition.programs.program import Exchange, Program, ProgramOptions
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules import RULES, sharded
from shared_vars.partition.rules.state import Copies
from shared_vars.reports import source_lines
from shared_vars.reports.tracing_report import TracedExchange
from shared_vars.variables import anchors, one_device

_LARGE_GATHER = 1 << 20  # Elements.
_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def one_devices_graph(
    strategy: Any,
    name: str,
    fn: Callable[..., Any],
    specs: Sequence[Any],
    on_question: Callable[[str], None] | None = None,
) -> Any:
    """The graph of `fn`. As in a tf.function, a trace that makes variables is made again."""
    for _ in range(2):
        mode = one_device.OneDevice(strategy, on_question)
        try:
            graph = mode.trace(name, fn, specs)
        except one_device.UnliftableError as error:
            raise CannotPartition(
                "it makes a variable whose first value depends on the batch"
            ) from error
        if not mode.variables_made:
            return graph
    raise ValueError(
        f"{name} makes new variables each time that it runs. Make them once, outside it or in its "
        "first call."
    )


@dataclasses.dataclass(frozen=True)
class Built:
    """A partitioned graph in the current one.

    Attributes:
        outputs: The whole tensors that stand for its outputs, on the first device.
        schedule: Its stages and exchanges.
        notes: A line for each worker with its note, if `build` was given one.
    """

    outputs: list[Any]
    schedule: Schedule
    notes: Any

    def summary(self) -> list[list[Any]]:
        """What must be the same on all workers."""
        groups = self.schedule.exchanges()
        return [[(x.outputs[0].dtype.name, str(x.outputs[0].shape)) for x in xs] for xs in groups]


def build(
    strategy: Any,
    mesh: Any,
    graph: Any,
    batch: Batch,
    arguments: Sequence[Any],
    compiled: bool,
    note: Any = None,
) -> Built:
    """Partitions `graph`, whose arguments are these, and calls it on the mesh.

    `note` is a vector of integers for the other workers, which goes with the first exchange.
    """
    options, captured = (
        ProgramOptions(mesh.device_type, mesh.workers, compiled),
        one_device.captures(graph),
    )
    attempt = functools.partial(_schedule, strategy, mesh, graph, batch, arguments, captured, note)
    try:
        schedule, given = attempt(options)
    except CannotConvert:
        schedule, given = attempt(dataclasses.replace(options, split_containers=False))
    outputs = [parts[0] for parts in schedule.run(mesh, given)]
    notes = None if note is None else outputs.pop()
    return Built(outputs, schedule, notes)


def _schedule(
    strategy: Any,
    mesh: Any,
    graph: Any,
    batch: Batch,
    arguments: Sequence[Any],
    captured: Sequence[Any],
    note: Any,
    options: ProgramOptions,
) -> tuple[Schedule, list[list[Any]]]:
    program = Program(options)
    dealer = Dealer(program, mesh, batch)
    inputs = dealer.arguments(arguments)
    for outer, inner in zip(captured, graph.inputs[len(inputs) :]):
        if anchors.variable_of(outer) is not None:
            inputs.append(sharded.captured(dealer.value([outer] * len(mesh.devices)), outer, inner))
            continue
        is_changed = inner.dtype == tf.resource and any(
            func_graphs.writes(op, inner) for op in inner.consumers()
        )
        inputs.append(captured_value(strategy, mesh, dealer, outer, is_changed))
    results = propagation.walk(program, graph, inputs, range(len(graph.outputs)))
    with program.building():
        program.outputs = [x.get(WHOLE, Need(y.op)) for x, y in zip(results, graph.outputs)]
    if note is not None:
        line = dealer.value([mesh.own_line(note)] * len(mesh.devices)).forms[WHOLE]
        exchange = Exchange("message", [line], None)
        program.outputs += program.add(exchange, [(line.dtype, line.shape)])
    written = (
        x
        for x, value in zip(captured, inputs[len(inputs) - len(captured) :])
        if value.copies is Copies.EQUAL and value in program.writes
    )
    recovery.guard(map(func_graphs.variable_of, written))
    return Schedule(program), dealer.given


def captured_value(
    strategy: Any, mesh: Any, dealer: Dealer, tensor: Any, is_changed: bool
) -> Value:
    variable = func_graphs.variable_of(tensor) if tensor.dtype == tf.resource else None
    if variable is None or (variable.distribute_strategy is not strategy and not is_changed):
        value = dealer.value([tensor] * len(mesh.devices))
    elif variable.distribute_strategy is not strategy:
        raise CannotPartition(f"it changes {variable.name}, which belongs to another strategy")
    elif variable.values[0].handle is not tensor:
        raise CannotPartition(f"it uses one replica's copy of {variable.name}")
    else:
        value = dealer.value([variable.values[at].handle for at in mesh.copies])
        value.copies = _copies(variable)
    func_graphs.copy_handle_data(tensor, value.forms[WHOLE])
    return value


def _copies(variable: Any) -> Copies:
    if variable.synchronization != tf.VariableSynchronization.ON_READ:
        return Copies.EQUAL
    kinds = {
        tf.VariableAggregation.SUM: Copies.SUMMED,
        tf.VariableAggregation.MEAN: Copies.AVERAGED,
    }
    return kinds.get(variable.aggregation, Copies.FIRST)


def described(strategy: Any, schedule: Schedule) -> tuple[TracedExchange, ...]:
    """The exchanges for a report. Warns of a large gather that a rule would have spared."""
    lines = []
    for number, group in enumerate(schedule.exchanges(), 1):
        for exchange in group:
            lines.append(_described(number, exchange))
            _warn_of_gather(strategy, exchange, lines[-1])
    return tuple(lines)


def _described(number: int, exchange: Exchange) -> TracedExchange:
    (result,), op = exchange.outputs, exchange.cause
    shape = None if result.shape.rank is None else tuple(result.shape.as_list())
    count = result.shape.num_elements()
    size = None if count is None or result.dtype == tf.string else count * result.dtype.size
    if op is None:
        return TracedExchange(number, exchange.kind, shape, result.dtype.name, size, "", "")
    is_result = op.type == "Identity"  # No other Identity needs its input in another layout.
    cause = "update" if updates.update_of(op) else "result" if is_result else op.type
    line = source_lines.users_line(op.inputs[0].op if is_result else op)
    return TracedExchange(number, exchange.kind, shape, result.dtype.name, size, cause, line)


def _warn_of_gather(strategy: Any, exchange: Exchange, line: TracedExchange) -> None:
    if exchange.kind != "gather" or not exchange.lacks_rule or exchange.cause.type in RULES:
        return
    size = sizes.guess(sizes.product(sizes.unknown() if x is None else x for x in line.shape or ()))
    if size >= _LARGE_GATHER and line.op not in _warned.setdefault(strategy, set()):
        _warned[strategy].add(line.op)
        warnings.warn(
            f"There is no rule for running {line.op} ({line.line}) on a replica's own rows, so a "
            f"tensor of shape {line.shape} is gathered on one device in each step. The result is "
            "right, but the step is slower. `strategy.tracing_report()` lists all exchanges.",
            stacklevel=2,
        )
