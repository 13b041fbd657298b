"""Calls, conds and loops.

A branch or a body is partitioned into a program of its own. If a replica can run that alone, the
cond or loop is one of the replica's ops. If not, there is one cond or loop around all replicas.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_pieces
from shared_vars.partition.programs import facts as known
from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import (
    OPAQUE,
    PARTIAL,
    WHOLE,
    CannotConvert,
    Layout,
    Split,
)
from shared_vars.partition.programs.lowering import Schedule
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.program import Joint, Program
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules import implementations
from shared_vars.partition.rules.containers import can_split
from shared_vars.partition.rules.gathering import Anchor, ByDevice, on_each
from shared_vars.partition.rules.signatures import rule
from shared_vars.partition.rules.state import Copies

_CONTROL_OPS = ("If", "Case", "While", "PartitionedCall")


@rule("Identity IdentityN PreventGradient StopGradient")
def _identity(node: Node) -> list[Value]:
    return node.inputs


@rule("NoOp")
def _nothing(node: Node) -> list[Value]:
    return []


@rule("FakeParam")
def _unused(node: Node) -> list[Value]:
    """Stands, in one branch, for what only the other computes. Its shape does not matter."""
    (value,) = node.run_whole()
    value.remake = lambda layout, need: tf.zeros(
        [1 if x is None else x for x in value.shape_in(layout)], value.dtype
    )
    return [value]


@rule("PartitionedCall StatefulPartitionedCall")
def _call(node: Node) -> list[Any]:
    if (outputs := implementations.partition_call(node)) is not None:
        return outputs
    body = node.body(node.attr("f"))
    if node.program.options.compiled or not graph_pieces.is_compiled_call(node.op):
        return node.walk(node.program, body, node.inputs, node.wanted)
    program = Program(dataclasses.replace(node.program.options, compiled=True), node.program)
    results = node.walk(program, body, node.inputs, node.wanted)

    def build(
        mesh: Any, schedules: list[Schedule], given: ByDevice, captured: list[ByDevice]
    ) -> ByDevice:
        return schedules[0].run(mesh, captured[0])

    return _choice(node, [program], [results], [], build)


@rule("Case If StatelessCase StatelessIf")
def _cond(node: Node) -> list[Any]:
    is_case = "Case" in node.op.type
    names = node.attr("branches") if is_case else map(node.attr, ("then_branch", "else_branch"))
    if node.inputs[0].is_constant and not is_case:
        # The other branch may not fit the shapes that we know and TensorFlow does not.
        taken = node.attr("then_branch" if node.ints(0)[0] else "else_branch")
        return node.walk(node.program, node.body(taken), node.inputs[1:], node.wanted)
    programs, results = [], []
    for number, name in enumerate(names):
        programs.append(Program(node.program.options, node.program))
        body = node.body(name)
        arguments = [_in_branch(x, node.inputs[0], number) for x in node.inputs[1:]]
        results.append(node.walk(programs[-1], body, arguments, node.wanted))

    def build(
        mesh: Any, schedules: list[Schedule], given: ByDevice, captured: list[ByDevice]
    ) -> ByDevice:
        def branch(at: int) -> Callable[[], Any]:
            return lambda: [tf.constant(0), schedules[at].run(mesh, captured[at])]

        choice, branches = _agreed(mesh, schedules, given[0]), [*map(branch, range(len(schedules)))]
        chosen = tf.switch_case(choice, branches) if is_case else tf.cond(choice, *branches)
        return chosen[1]

    return _choice(node, programs, results, [node.whole(0)], build)


def _in_branch(value: Value, chooser: Value, number: int) -> Value:
    """A cond's gradient takes the same branch as the cond, and so finds what that branch kept."""
    if value.by_branch is None or value.by_branch[0] is not chooser:
        return value
    layout, facts = value.by_branch[1][number]
    return Value(value.program, value.dtype, facts, layout, value.forms[value.layout])


def _choice(
    node: Node, programs: list[Program], results: list[Any], given: list[Any], build: Any
) -> list[Any]:
    """The outputs of an op that runs one of `programs`, whose values are `results`."""
    outputs: list[Any] = [None] * len(node.op.outputs)
    made = []
    for at in sorted(node.wanted):
        values = [x[at] for x in results]
        if all(x is values[0] for x in values) and values[0].program not in programs:
            outputs[at] = values[0]
            continue
        layout, facts = _common_layout(values), values[0].facts
        layouts, is_container = [layout] * len(values), values[0].dtype == tf.variant
        if is_container and not all(_converts(x, layout, node.need) for x in values):
            layout, layouts = OPAQUE, [x.layout for x in values]
        for program, value, own in zip(programs, values, layouts):
            with program.building():
                program.outputs.append(program.own(value.get(own, node.need)))
            facts = known.either(facts, value.facts)
        made.append((at, node.result(at, layout, None, facts)))
        if is_container and given:
            made[-1][1].by_branch = node.inputs[0], [*zip(layouts, (x.facts for x in values))]
    _region(node, programs, given, [value for _, value in made], build)
    for at, value in made:
        outputs[at] = value
    return outputs


def _converts(container: Value, layout: Layout, need: Need) -> bool:
    """The branches keep unrelated tensors for the gradient in the same outputs of a cond."""
    try:
        container.get(layout, need)
    except CannotConvert:
        return False
    return True


def _common_layout(values: list[Value]) -> Layout:
    for layout in (x.layout for x in values):
        if isinstance(layout, Split) and all(can_split(x, layout.axis) for x in values):
            return layout
        if layout is PARTIAL and all(x.layout in (PARTIAL, WHOLE) for x in values):
            return layout
    return OPAQUE if all(x.layout is OPAQUE for x in values) else WHOLE


@dataclasses.dataclass
class _Carried:
    """What is assumed of a loop's variable. The body is partitioned until the assumptions hold."""

    layout: Layout
    facts: Facts
    stays_whole: bool = False
    asked: Layout | None = None

    def ask_for(self, layout: Layout, need: Need) -> Any:
        """Notes that rows go into a container that was taken for whole, and lets the pass go on."""
        if self.layout is not WHOLE or self.stays_whole:
            return None
        self.asked = layout
        return tf.compat.v1.placeholder(tf.variant, [])

    def widen(self, first: Value, result: Value, moment: int) -> bool:
        """Makes room for what the body returned. True if something had to change."""
        returned = result.facts.mapped(lambda dim: sizes.forget_since(moment, dim))
        facts: Any = known.either(self.facts, returned)
        before, self.facts = (self.layout, self.facts), facts
        if self.asked is not None:
            self.layout, self.asked = self.asked, None
        elif self.layout is WHOLE and not self.stays_whole and result.layout is not OPAQUE:
            self.layout = _common_layout([result, first])
        elif isinstance(self.layout, Split) and can_split(result, self.layout.axis):
            pass
        elif self.layout != result.layout:
            self.layout, self.stays_whole = WHOLE, True
        return self.layout != before[0] or not facts.same_as(before[1])


@rule("StatelessWhile While")
def _loop(node: Node) -> list[Any]:
    test, body = (node.body(node.attr(x)) for x in ("cond", "body"))
    carried = {
        at: _Carried(x.layout, _at_entry(x.facts))
        for at, x in enumerate(node.inputs)
        if not _is_invariant(body, at)
    }

    def enter(graph: Any, wanted: Sequence[int]) -> tuple[Program, list[Any]]:
        program, arguments = Program(node.program.options, node.program), list(node.inputs)
        for at, state in carried.items():
            arguments[at] = value = Value(program, node.inputs[at].dtype, state.facts, state.layout)
            value.keep(state.layout, program.input(value.dtype, value.shape_in(state.layout)))
            value.copies = Copies.LOST if value.dtype == tf.resource else None
            if value.dtype == tf.variant and graph is body:
                value.remake = state.ask_for
        return program, node.walk(program, graph, arguments, wanted)

    changed = 1
    while changed:
        moment = sizes.now()
        program, results = enter(body, list(carried))
        changed = sum(x.widen(node.inputs[at], results[at], moment) for at, x in carried.items())
    with program.building():
        program.outputs = [
            program.own(results[at].get(x.layout, node.need)) for at, x in carried.items()
        ]
    testing, (condition,) = enter(test, [0])
    with testing.building():
        testing.outputs = [testing.own(condition.get(WHOLE, node.need))]
    shapes = [x.shape for x in program.inputs]
    # Turns that overlap would each hold the weights that they have gathered.
    reads_shards = any(isinstance(x, Anchor) for x in program.reads)
    turns_at_once = 1 if reads_shards else node.attr("parallel_iterations")

    def build(
        mesh: Any, schedules: list[Schedule], given: ByDevice, captured: list[ByDevice]
    ) -> ByDevice:
        def shaped(state: ByDevice) -> ByDevice:
            pairs = zip(state, shapes)
            if mesh is None:
                return [[_as_shape(shape, x) for x in own] for own, shape in pairs]
            return [on_each(mesh, functools.partial(_as_shape, shape), own) for own, shape in pairs]

        def goes_on(state: ByDevice) -> Any:
            return _agreed(mesh, schedules, schedules[0].run(mesh, state + captured[0])[0])

        with tf.compat.v1.get_default_graph().device(_beside_its_input):
            return tf.while_loop(
                goes_on,
                lambda state: [shaped(schedules[1].run(mesh, state + captured[1]))],
                [shaped(given)],
                [[[shape] * len(own) for shape, own in zip(shapes, given)]],
                turns_at_once,
            )[0]

    first = [node.inputs[at].get(x.layout, node.need) for at, x in carried.items()]
    made = {at: node.result(at, x.layout, None, x.facts) for at, x in carried.items()}
    _region(node, [testing, program], first, list(made.values()), build)
    return [made.get(at, value) for at, value in enumerate(node.inputs)]


def _beside_its_input(op: Any) -> str:
    """Places the Identity that TensorFlow puts after each result of a loop's body.

    With no device it would run on the first GPU, and every replica's state would go there and back
    in each turn.
    """
    return op.device or (op.inputs[0].device if op.type == "Identity" else "")


def _at_entry(facts: Facts) -> Facts:
    """A variable's entries will change, and so will a length of zero."""
    dims = facts.dims and tuple(None if x == 0 else x for x in facts.dims)
    return Facts(dims, None, facts.item)


def _is_invariant(body: Any, at: int) -> bool:
    tensor = body.outputs[at]
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor is body.inputs[at]


def _as_shape(shape: tf.TensorShape, tensor: Any) -> Any:
    tensor = tf.identity(tensor)
    tensor.set_shape(shape)
    return tensor


def _agreed(mesh: Any, schedules: list[Schedule], parts: list[Any]) -> Any:
    """The value by which all replicas choose. Workers that exchange tensors take the chief's."""
    exchanges = mesh is not None and any(True for x in schedules for _ in x.exchanges())
    return mesh.from_chief(parts[:1])[0] if exchanges else parts[0]


def _region(
    node: Node, programs: list[Program], given: list[Any], results: list[Value], build: Any
) -> None:
    """Adds the op or the joint step that `build` makes, and gives `results` their tensors."""
    parent, schedules = node.program, [Schedule(x) for x in programs]
    inputs = [*given, *(tensor for x in schedules for tensor in x.captured)]

    def run(mesh: Any, parts: ByDevice) -> ByDevice:
        remaining = iter(parts[len(given) :])
        captured = [[next(remaining) for _ in x.captured] for x in schedules]
        return build(mesh, schedules, parts[: len(given)], captured)

    if all(x.is_local for x in schedules):
        before = parent.graph.num_operations()
        tensors = [parts[0] for parts in run(None, [[parent.own(x)] for x in inputs])]
        made = [x for x in parent.graph.get_operations()[before:] if x.type.endswith(_CONTROL_OPS)]
        parent.on_rows.update(made)
    else:
        made = [Joint(inputs, run, schedules)]
        tensors = parent.add(made[0], [(x.dtype, x.shape_in(x.layout)) for x in results])
    writes = {x for program in programs for x in program.writes}
    reads = {x for program in programs for x in program.reads} - writes
    for step in made if reads or writes else ():
        parent.order(step, reads, writes)
    for value, tensor in zip(results, tensors):
        value.keep(value.layout, tensor)
        value.copies = Copies.LOST if value.dtype == tf.resource else None
