"""Cuts a program into stages, and calls them on the devices.

Each stage becomes one function, whatever the number of replicas, or a few if XLA takes only some of
its ops. What involves all replicas is built between the calls, from ordinary ops.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces
from shared_vars.partition.programs import bundles, xla
from shared_vars.partition.programs.program import Exchange, Joint, Phase, Program


class Schedule:
    """A finished program's ops and steps, by the time at which they run.

    Attributes:
        captured: The tensors of enclosing programs that it needs.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._times = _times(program)
        steps = collections.defaultdict(list)
        for node, time in self._times.items():
            if not _is_op(node):
                steps[time].append(node)
        # The report and the workers' digest list each tensor, as before it is bundled.
        self._steps = [steps[time] for time in sorted(steps)]
        if bundles.bundle(program, self._times):
            program.forget_times()
            self._times = _times(program)
        pairs = [pair for pair in program.graph.captures if pair[1].op in self._times]
        self.captured = [outer for outer, _ in pairs]
        self._given = [*program.inputs, *(inner for _, inner in pairs)]
        self._left_out: dict[Any, str] = {}

    @property
    def is_local(self) -> bool:
        """Whether a replica can run the program without the others."""
        return not any(self._times.values())

    def exchanges(self) -> Iterator[Sequence[Exchange]]:
        """Each group of tensors that is sent together, those of branches and loops included."""
        return (group for group in self.transfers() if isinstance(group[0], Exchange))

    def transfers(self) -> Iterator[Sequence[Any]]:
        """Likewise, with what joint steps move between the devices of one worker."""
        for group in self._steps:
            if isinstance(group[0], Exchange):
                yield group
                continue
            if traffic := [x for joint in group for x in joint.traffic]:
                yield traffic
            for schedule in (x for joint in group for x in joint.schedules):
                yield from schedule.transfers()

    def left_out(self) -> Iterator[tuple[str, str, Any]]:
        """After `run`, each op that XLA was not given: its type, the reason, and its cause."""
        causes = self.program.causes() if self._left_out else {}
        yield from (
            (x.type, why, causes[x]) for x, why in self._left_out.items() if x.type != "Identity"
        )
        for joint in (x for group in self._steps for x in group if isinstance(x, Joint)):
            for schedule in joint.schedules:
                yield from schedule.left_out()

    def run(self, mesh: Any, given: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Builds the program in the current graph.

        Args:
            mesh: The devices. It is None for a local program inside a replica's own ops.
            given: For each of the program's inputs, and then each of `captured`, its tensors by
                device.

        Returns:
            The outputs, likewise.
        """
        known = {x.ref(): list(tensors) for x, tensors in zip(self._given, given)}
        done: dict[Any, list[Any]] = {}
        outside = self.program.unordered_by_resources
        awaited = {*outside, *(x for node in outside for x in self.program.after[node])}
        compiled: dict[Any, Any] = {}
        slots, leaving = self._slots(is_nested=mesh is None)
        for (time, segment), nodes in sorted(slots.items()):
            phase = Phase(time % len(Phase))
            if phase is Phase.EXCHANGE:  # What is computed first can leave first.
                nodes.sort(key=lambda x: graph_pieces.position(x.inputs[0].op))
                results = mesh.exchange(nodes, [known[x.inputs[0].ref()] for x in nodes])
                known.update({x.outputs[0].ref(): result for x, result in zip(nodes, results)})
                continue
            for group in [[x] for x in nodes] if phase is Phase.JOINT else [nodes]:
                with tf.control_dependencies(self._waits(group, done)):
                    if phase is Phase.JOINT:
                        made = _run_joint(group[0], mesh, known, group[0] in awaited)
                    else:
                        stage = _Stage(self.program, nodes, leaving)
                        piece = stage.piece(compiled if xla.is_compiled(segment) else None)
                        made = stage.call(piece, mesh, known, phase) if piece else []
                done.update(dict.fromkeys(group, made))
        return [known[x.ref()] for x in self.program.outputs]

    def _slots(self, is_nested: bool) -> tuple[dict[tuple[int, int], list[Any]], set[Any]]:
        """The ops and steps by time and segment, and the tensors that leave their slot."""
        program = self.program
        segments: dict[Any, int] = {}
        if program.options.compiled:
            draws_only = is_nested and bool(program.parent and program.parent.options.compiled)
            segments, self._left_out = xla.segments(program, self._times, draws_only)
        places = {node: (time, segments.get(node, 0)) for node, time in self._times.items()}
        slots, leaving = collections.defaultdict(list), {x.ref() for x in program.outputs}
        for node, place in places.items():
            if not _is_op(node, "Placeholder"):
                slots[place].append(node)
            for tensor in node.inputs:
                is_elsewhere = places[program.maker(tensor)] != place
                if is_elsewhere and not (_is_op(tensor.op, "Const") and _is_op(node)):
                    leaving.add(tensor.ref())
        return slots, leaving

    def _waits(self, group: list[Any], done: dict[Any, list[Any]]) -> list[Any]:
        """The ops to wait for. TensorFlow itself orders those that use the same resource."""
        program, outside = self.program, self.program.unordered_by_resources
        pairs = ((x, node) for node in group for x in program.after.get(node, ()) if x in done)
        waits = (done[x] for x, node in pairs if x in outside or node in outside)
        return list(dict.fromkeys(op for ops in waits for op in ops))


class _Stage:
    """Ops that run together, with the constants that they use."""

    def __init__(self, program: Program, ops: list[Any], leaving: set[Any]) -> None:
        body = dict.fromkeys(ops)
        self._outputs = [x for op in body for x in op.outputs if x.ref() in leaving]
        self._effects = [op for op in body if op in program.after]
        inputs: dict[Any, None] = {}
        held_back = _held_back(program, ops, leaving)
        for op in ops:
            earlier = (*program.after.get(op, ()), *held_back.get(op, ()))
            graph_pieces.run_after(op, (x for x in earlier if x in body))
            for tensor in op.inputs:
                if tensor.op.type == "Const":
                    body[tensor.op] = None
                elif tensor.op not in body:
                    inputs[tensor.ref()] = None
        self._body, self._inputs = list(body), [x.deref() for x in inputs]

    def piece(self, compiled: dict[Any, Any] | None) -> Any:
        """The stage as a function, or None if it has nothing to do.

        If XLA is to compile it, `compiled` has the earlier stages' functions. A model's repeated
        blocks give equal stages, which share a function so that it is compiled once.
        """
        if not self._outputs and not self._effects:
            return None
        changed = {x.ref() for op in self._effects for x in op.inputs if _may_write(op, x)}
        read_only = [
            at
            for at, x in enumerate(self._inputs)
            if x.dtype == tf.resource and x.ref() not in changed
        ]
        described = self._body, self._inputs, self._outputs, self._effects, read_only
        if compiled is None:
            return graph_pieces.Piece(*described, compiled=False)
        key = self._structure()
        if key not in compiled:
            compiled[key] = graph_pieces.Piece(*described, compiled=True)
        return compiled[key]

    def _structure(self) -> Any:
        """All that the stage computes, without the names of its ops."""
        ops = {op: at for at, op in enumerate(self._body)}
        tensors = [*self._inputs, *(x for op in ops for x in op.outputs)]
        numbers = {x.ref(): at for at, x in enumerate(tensors)}
        return (
            *((x.dtype, str(x.shape), graph_pieces.variable_spec(x)) for x in self._inputs),
            *(
                (
                    graph_pieces.without_names(op),
                    *(numbers[x.ref()] for x in op.inputs),
                    frozenset(ops.get(x) for x in op.control_inputs),
                )
                for op in ops
            ),
            tuple(numbers[x.ref()] for x in self._outputs),
            tuple(ops[x] for x in self._effects),
        )

    def call(self, piece: Any, mesh: Any, known: dict[Any, list[Any]], phase: Phase) -> list[Any]:
        """Adds the results to `known`, and returns the calls."""
        devices: Any = [None] if mesh is None else mesh.devices
        calls = []
        for at, device in enumerate(devices if phase is Phase.EVERY else devices[:1]):
            with contextlib.nullcontext() if device is None else tf.device(device):
                calls.append(piece.call([known[x.ref()][at] for x in self._inputs]))
        for at, tensor in enumerate(self._outputs):
            known[tensor.ref()] = [x.outputs[at] for x in calls] * (len(devices) // len(calls))
        return calls


def _held_back(program: Program, ops: list[Any], leaving: set[Any]) -> dict[Any, list[Any]]:
    """The ops that each of a stage's ops is to wait for. One that feeds it alone waits with it.

    No cycle can come of it: an op waits only for older ones, and nothing waits for such a feeder.
    """
    found: dict[Any, list[Any]] = {}
    for op in ops if program.held_back else ():
        forms = (x.op for value in program.held_back.get(op, ()) for x in value.forms.values())
        made_at = graph_pieces.position(op)
        found[op] = [x for x in forms if x.type != "Const" and graph_pieces.position(x) < made_at]
    body, awaited = set(ops), {x for earlier in found.values() for x in earlier}
    for op in reversed(found):
        if not (found[op] or op in awaited) and op in program.on_rows and _can_wait(program, op):
            users = {x for x in op.outputs[0].consumers() if x in body}
            if len(users) == 1 and op.outputs[0].ref() not in leaving:
                found[op] = found[users.pop()]
    return found


def _may_write(op: Any, tensor: Any) -> bool:
    return tensor.dtype == tf.resource and func_graphs.writes(op, tensor)


def _run_joint(joint: Joint, mesh: Any, known: dict[Any, list[Any]], is_awaited: bool) -> list[Any]:
    """Builds the step. If it `is_awaited`, the result is its ops that have state."""
    graph = tf.compat.v1.get_default_graph()
    before = graph.num_operations()
    results = joint.run(mesh, [known[x.ref()] for x in joint.inputs])
    known.update({x.ref(): list(tensors) for x, tensors in zip(joint.outputs, results)})
    made = graph.get_operations()[before:] if is_awaited else []
    return [op for op in made if func_graphs.is_stateful(op)]


def _is_op(node: Any, kind: str | None = None) -> bool:
    return isinstance(node, tf.Operation) and kind in (None, node.type)


def _times(program: Program) -> dict[Any, int]:
    """When each live op and step runs. Each comes after those that it needs.

    That is as early as it can, except for ops whose results would only take up memory. Those wait
    until they are needed, so weights are read, and masks drawn, by the stage that uses them.
    """
    times = {node: program.time(node) for node in program.live()}
    needed_at: dict[Any, int] = {}
    for node in reversed(times):
        latest = needed_at.get(node, 0) // len(Phase) * len(Phase)
        if latest > times[node] and program.phase(node) is Phase.EVERY and _can_wait(program, node):
            times[node] = latest
        for earlier in program.needs(node):
            needed_at[earlier] = min(needed_at.get(earlier, times[node]), times[node])
    return times


def _can_wait(program: Program, op: Any) -> bool:
    """Whether it needs no rows, or its input is no larger to keep than its result."""
    if op not in program.on_rows:
        return op.type != "Placeholder"
    if len(op.outputs) != 1 or op in program.after or op.outputs[0].shape.rank is None:
        return False
    result = op.outputs[0]
    large = {x.ref() for x in op.inputs if not _is_smaller(x.shape, result.shape)}
    kept = [x.deref() for x in large]
    return [(str(x.shape), x.dtype) for x in kept] == [(str(result.shape), result.dtype)]


def _is_smaller(shape: tf.TensorShape, other: tf.TensorShape) -> bool:
    """Whether `shape` is known, and `other` has more elements or an unknown number."""
    return shape.is_fully_defined() and shape.num_elements() < (other.num_elements() or math.inf)
