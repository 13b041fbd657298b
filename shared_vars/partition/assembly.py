"""Partitions a one-device graph, and builds the result in the current graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces, xla_kernels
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
from shared_vars.variables import anchors, one_device, variable_copies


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
    captured = one_device.captures(graph)
    pairs = list(zip(captured, graph.inputs[len(graph.inputs) - len(captured) :]))
    handles = [outer for outer, inner in pairs if graph_pieces.variable_spec(inner)]

    def partitioned(options: ProgramOptions) -> tuple[Schedule, list[list[Any]]]:
        program = Program(options)
        program.unmirrored_weights = variable_copies.weights_from_outside(strategy, handles)
        dealer = Dealer(program, mesh, batch)
        inputs = dealer.arguments(arguments)
        values = [_captured_value(strategy, mesh, dealer, *pair) for pair in pairs]
        results = propagation.walk(program, graph, inputs + values, range(len(graph.outputs)))
        with program.building():
            program.outputs = [x.get(WHOLE, Need(y.op)) for x, y in zip(results, graph.outputs)]
        if message is not None:
            line = dealer.value([mesh.own_line(message)] * len(mesh.devices)).forms[WHOLE]
            exchange = Exchange("message", [line], None)
            program.outputs += program.add(exchange, [(line.dtype, line.shape)])
        recovery.guard(
            func_graphs.variable_of(handle)
            for handle, value in zip(captured, values)
            if value.copies is Copies.EQUAL and value in program.writes
        )
        return Schedule(program), dealer.given

    uses_xla = compiled and xla_kernels.has_compiler(mesh.device_type)
    options = ProgramOptions(mesh.device_type, mesh.workers, uses_xla)
    try:
        schedule, given = partitioned(options)
    except CannotConvert:
        schedule, given = partitioned(dataclasses.replace(options, split_containers=False))
    outputs = [by_device[0] for by_device in schedule.run(mesh, given)]
    messages = None if message is None else outputs.pop()
    return Built(outputs, schedule, messages)


def _captured_value(strategy: Any, mesh: Any, dealer: Dealer, outer: Any, inner: Any) -> Value:
    """The value of `outer`, which the one-device graph captures as `inner`."""
    if anchors.variable_of(outer) is not None:
        return weights.captured(dealer.value([outer] * len(mesh.devices)), outer, inner)
    variable = func_graphs.variable_of(outer) if outer.dtype == tf.resource else None
    if variable is not None and any(func_graphs.writes(op, inner) for op in inner.consumers()):
        variable_copies.require_trainable(strategy, variable)
    if variable is None or variable.distribute_strategy is not strategy:
        value = dealer.value([outer] * len(mesh.devices))
    elif variable.values[0].handle is not outer:
        raise CannotPartition(f"it uses one replica's copy of {variable.name}")
    else:
        value = dealer.value([copy.handle for copy in variable.values])
        value.copies = _copies(variable)
    func_graphs.copy_handle_data(outer, value.forms[WHOLE])
    return value


def _copies(variable: Any) -> Copies:
    if variable.synchronization != tf.VariableSynchronization.ON_READ:
        return Copies.EQUAL
    kinds = {
        tf.VariableAggregation.SUM: Copies.SUMMED,
        tf.VariableAggregation.MEAN: Copies.AVERAGED,
    }
    return kinds.get(variable.aggregation, Copies.FIRST)
