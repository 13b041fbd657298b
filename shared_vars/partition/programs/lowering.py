"""Cuts a program into stages, and calls them on the devices.

Each stage becomes one function, whatever the number of replicas. What involves all replicas is
built between the calls, from ordinary ops.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces
from shared_vars.partition.programs import xla
from shared_vars.partition.programs.program import Exchange, Joint, Phase, Program


class Schedule:
    """A finished program's ops and steps, by the time at which they run.

    Attributes:
        captured: The tensors of enclosing programs that it needs.
        compiled: Whether `run` has had XLA compile a stage.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        live = program.live()
        self._times = _times(program, live)
        self._slots: dict[int, list[Any]] = collections.defaultdict(list)
        self._leaving: set[Any] = {x.ref() for x in program.outputs}
        for node in live:
            if not _is_op(node, "Placeholder"):
                self._slots[self._times[node]].append(node)
            for tensor in node.inputs:
                is_elsewhere = self._times[program.maker(tensor)] != self._times[node]
                if is_elsewhere and not (_is_op(tensor.op, "Const") and _is_op(node)):
                    self._leaving.add(tensor.ref())
        for time, nodes in self._slots.items():
            if time % len(Phase) == Phase.EXCHANGE:  # What is computed first can leave first.
                nodes.sort(key=lambda x: graph_pieces.position(x.inputs[0].op))
        used = set(live)
        pairs = [(outer, inner) for outer, inner in program.graph.captures if inner.op in used]
        self.captured = [outer for outer, _ in pairs]
        self._given = [*program.inputs, *(inner for _, inner in pairs)]
        self.compiled = False

    @property
    def is_local(self) -> bool:
        """Whether a replica can run the program without the others."""
        return all(time == 0 for time in self._slots)

    def exchanges(self) -> Iterator[list[Exchange]]:
        """Each group of tensors that is sent together, those of branches and loops included."""
        for time in sorted(self._slots):
            if time % len(Phase) == Phase.EXCHANGE:
                yield self._slots[time]
            elif time % len(Phase) == Phase.JOINT:
                for schedule in (x for joint in self._slots[time] for x in joint.schedules):
                    yield from schedule.exchanges()

    def run(self, mesh: Any, given: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Builds the program in the current graph.

        Args:
            mesh: The devices. It is None for a local program inside a replica's own ops.
            given: For each of the program's inputs, and then each of `captured`, its tensors by
                device.

        Returns:
            The outputs, likewise.
        """
        known = {x.ref(): list(parts) for x, parts in zip(self._given, given)}
        done: dict[Any, list[Any]] = {}
        outside = self.program.unordered_by_resources
        awaited = {*outside, *(x for node in outside for x in self.program.after[node])}
        for time in sorted(self._slots):
            nodes, phase = self._slots[time], time % len(Phase)
            if phase == Phase.EXCHANGE:
                results = mesh.exchange(nodes, [known[x.inputs[0].ref()] for x in nodes])
                known.update({x.outputs[0].ref(): parts for x, parts in zip(nodes, results)})
                continue
            for group in [[x] for x in nodes] if phase == Phase.JOINT else [nodes]:
                with tf.control_dependencies(self._waits(group, done)):
                    if phase == Phase.JOINT:
                        made = _run_joint(group[0], mesh, known, group[0] in awaited)
                    else:
                        made = self._call_stage(time, mesh, known)
                done.update(dict.fromkeys(group, made))
        return [known[x.ref()] for x in self.program.outputs]

    def _waits(self, group: list[Any], done: dict[Any, list[Any]]) -> list[Any]:
        """The ops to wait for. TensorFlow itself orders those that use the same resource."""
        program = self.program
        outside = program.unordered_by_resources
        pairs = ((x, node) for node in group for x in program.after.get(node, ()) if x in done)
        waits = (done[x] for x, node in pairs if x in outside or node in outside)
        return list(dict.fromkeys(op for ops in waits for op in ops))

    def _call_stage(self, time: int, mesh: Any, known: dict[Any, list[Any]]) -> list[Any]:
        body, inputs, outputs, piece = _stage(self.program, self._slots[time], self._leaving)
        if piece is None:
            return []
        devices: Any = [None] if mesh is None else mesh.devices
        callers = devices if time % len(Phase) == Phase.EVERY else devices[:1]
        pieces = [piece] * len(callers)
        if self.program.options.compiled and _suits_xla(body, inputs, outputs, self.program):
            pieces, self.compiled = [xla.compiled(piece)] * len(callers), True
        calls = []
        for at, device in enumerate(callers):
            with contextlib.nullcontext() if device is None else tf.device(device):
                calls.append(pieces[at].call([known[x.ref()][at] for x in inputs]))
        for at, tensor in enumerate(outputs):
            known[tensor.ref()] = [x.outputs[at] for x in calls] * (len(devices) // len(calls))
        return calls


def _stage(program: Program, ops: list[Any], leaving: set[Any]) -> Any:
    """A stage's ops, inputs, outputs and function. It has no function if it has nothing to do."""
    body = dict.fromkeys(ops)
    outputs = [x for op in body for x in op.outputs if x.ref() in leaving]
    effects = [op for op in body if op in program.after]
    inputs: dict[Any, None] = {}
    for op in ops:
        graph_pieces.run_after(op, (x for x in program.after.get(op, ()) if x in body))
        for tensor in op.inputs:
            if tensor.op.type == "Const":
                body[tensor.op] = None
            elif tensor.op not in body:
                inputs[tensor.ref()] = None
    if not outputs and not effects:
        return [], [], [], None
    changed = {x.ref() for op in effects for x in op.inputs if _may_write(op, x)}
    tensors = [x.deref() for x in inputs]
    read_only = [
        at for at, x in enumerate(tensors) if x.dtype == tf.resource and x.ref() not in changed
    ]
    piece = graph_pieces.Piece(list(body), tensors, outputs, effects, read_only)
    return list(body), tensors, outputs, piece


def _may_write(op: Any, tensor: Any) -> bool:
    return tensor.dtype == tf.resource and func_graphs.writes(op, tensor)


def _run_joint(joint: Joint, mesh: Any, known: dict[Any, list[Any]], is_awaited: bool) -> list[Any]:
    """Builds the step. If it `is_awaited`, the result is its ops that have state."""
    graph = tf.compat.v1.get_default_graph()
    before = graph.num_operations()
    results = joint.run(mesh, [known[x.ref()] for x in joint.inputs])
    known.update({x.ref(): list(parts) for x, parts in zip(joint.outputs, results)})
    made = graph.get_operations()[before:] if is_awaited else []
    return [op for op in made if func_graphs.is_stateful(op)]


def _is_op(node: Any, kind: str | None = None) -> bool:
    return isinstance(node, tf.Operation) and kind in (None, node.type)


def _times(program: Program, live: list[Any]) -> dict[Any, int]:
    """Each node as early as it can run, except that what needs no rows waits until it is needed.

    Weights are then read, and masks drawn, by the stage that uses them.
    """
    times = {node: program.time(node) for node in live}
    needed_at: dict[Any, int] = {}
    for node in reversed(live):
        waits = _is_op(node) and node.type != "Placeholder" and node not in program.on_rows
        if waits and node in needed_at and program.phase(node) is Phase.EVERY:
            times[node] = max(times[node], needed_at[node] - needed_at[node] % len(Phase))
        for earlier in program.needs(node):
            needed_at[earlier] = min(needed_at.get(earlier, times[node]), times[node])
    return times


def _suits_xla(body: list[Any], inputs: list[Any], outputs: list[Any], program: Program) -> bool:
    """XLA takes no strings, no lists from outside, and only the variables of its own device."""
    if any(x.dtype == tf.variant for x in (*inputs, *outputs)):
        return False
    return program.uses_unmirrored.isdisjoint(body) and xla.suit_xla(body)
