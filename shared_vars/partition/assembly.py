"""Partitions a one-device graph, and builds the result in the current graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, xla_kernels
from shared_vars.partition import propagation, recovery
from shared_vars.partition.batches import Batch
from shared_vars.partition.dealing import Dealer
from shared_vars.partition.programs.layouts import WHOLE, CannotConvert
from shared_vars.partition.programs.lowering import Schedule
from shared_vars.partition.programs.nodes import CannotPartition
from shared_vars.partition.programs.program import Exchange, Program, ProgramOptions
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules import weights
from shared_vars.partition.rules.state import Copies
from shared_vars.variables import anchors, one_device


@dataclasses.dataclass(frozen=True)
class Built:
    """A partitioned graph in the current one.

    Attributes:
        outputs: The whole tensors that stand for its outputs, on the first device.
        schedule: Its stages and exchanges.
        messages: A line for each worker with its message, if `build` was given one.
    """

    outputs: list[Any]
    schedule: Schedule
    messages: Any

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
    message: Any = None,
) -> Built:
    """Partitions `graph`, whose arguments are these, and calls it on the mesh.

    `message` is a vector of integers for the other workers, which goes with the first exchange.
    """
    compiled = compiled and xla_kernels.has_compiler(mesh.device_type)
    options = ProgramOptions(mesh.device_type, mesh.workers, compiled)
    captured = one_device.captures(graph)
    attempt = functools.partial(
        _schedule, strategy, mesh, graph, batch, arguments, captured, message
    )
    try:
        schedule, given = attempt(options)
    except CannotConvert:
        schedule, given = attempt(dataclasses.replace(options, split_containers=False))
    outputs = [by_device[0] for by_device in schedule.run(mesh, given)]
    messages = None if message is None else outputs.pop()
    return Built(outputs, schedule, messages)


def _schedule(
    strategy: Any,
    mesh: Any,
    graph: Any,
    batch: Batch,
    arguments: Sequence[Any],
    captured: Sequence[Any],
    message: Any,
    options: ProgramOptions,
) -> tuple[Schedule, list[list[Any]]]:
    program = Program(options)
    dealer = Dealer(program, mesh, batch)
    inputs = dealer.arguments(arguments)
    for outer, inner in zip(captured, graph.inputs[len(inputs) :]):
        if anchors.variable_of(outer) is not None:
            inputs.append(weights.captured(dealer.value([outer] * len(mesh.devices)), outer, inner))
            continue
        is_changed = inner.dtype == tf.resource and any(
            func_graphs.writes(op, inner) for op in inner.consumers()
        )
        inputs.append(captured_value(strategy, mesh, dealer, outer, is_changed))
    results = propagation.walk(program, graph, inputs, range(len(graph.outputs)))
    with program.building():
        program.outputs = [x.get(WHOLE, Need(y.op)) for x, y in zip(results, graph.outputs)]
    if message is not None:
        line = dealer.value([mesh.own_line(message)] * len(mesh.devices)).forms[WHOLE]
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
        value = dealer.value([copy.handle for copy in variable.values])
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
