"""When a sharded weight is gathered, and when it is freed.

- A read moves nothing. It gives a `Weight`, and so does a cheap op on one, such as a cast.
- Each op that needs all of a `Weight` gets a copy of its own, which is freed when that op has run.
  So none is kept for the backward pass, or from one turn of a loop to the next.
- TensorFlow starts every op as early as it can, so `GatherQueue` holds each gather back.
- A weight that is used after its variable has been written was gathered before the write.
- A cond or a loop whose gradient keeps a weight would keep a copy for each turn. That weight is
  gathered once, before the outermost of them starts.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import WHOLE, Layout
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.program import Joint, Program, Traffic
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules.recipes import CHEAP, Item, Recipe, Slices
from shared_vars.variables import anchors
from shared_vars.variables.sharded import SplitVariable

ByDevice = list[list[Any]]  # For each of some tensors, its value on each device.

PASS_HANDLES_ON = ("If", "Case", "While", "PartitionedCall", "Identity", "IdentityN")
_KEEP_FOR_GRADIENT = ("OptionalFromValue", "TensorListPushBack")


class ShardedResource(Value):
    """A handle that belongs to a sharded variable. Nested tf.functions use those of its shards.

    All of one variable's are equal, so that the program keeps their reads and writes in one order.
    """

    def __init__(self, given: Value, variable: SplitVariable) -> None:
        super().__init__(given.program, tf.resource, Facts(), WHOLE, given.forms[WHOLE])
        self.variable = variable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedResource) and other.variable is self.variable

    def __hash__(self) -> int:
        return id(self.variable)


class Anchor(ShardedResource):
    """The handle that stands for a whole sharded variable.

    Attributes:
        is_written_in_region: Whether a cond, a loop or a call may change the variable.
        is_looked_up: Whether the step looks rows up in it.
    """

    def __init__(self, given: Value, variable: SplitVariable, graph: Any) -> None:
        """`given` is the program's input, and `graph` is the one-device graph."""
        super().__init__(given, variable)
        self.is_written_in_region = any(
            op.type.endswith(PASS_HANDLES_ON) and func_graphs.writes(op, inner)
            for outer, inner in graph.captures
            if anchors.variable_of(outer) is variable
            for op in inner.consumers()
        )
        self.is_looked_up = False

    def read_shards(self) -> list[Any]:
        """After a lookup in a variable, TensorFlow would copy it for each read, such as a tied
        table's for each token."""
        allowed = []
        for shard in self.variable.shards if self.is_looked_up else ():
            with tf.device(shard.device):
                allowed.append(tf.raw_ops.DisableCopyOnRead(resource=shard.handle))
        with tf.control_dependencies(allowed):
            return self.variable.read_shards()


class Weight(Value):
    """A sharded variable's value, or a cheap function of it, that is made again for each use.

    Attributes:
        stored: How many elements the variable has. Of several variables, the largest counts.
        slices: The slices that the devices can compute from their own shards, if there are any.
    """

    def __init__(self, node: Node, kept: Any, stored: int, slices: Slices | None) -> None:
        """`kept` is its tensor as of now. That is computed only for a use after a later write."""
        super().__init__(node.program, kept.dtype, Facts(), WHOLE, kept)
        self.origin, self.stored, self.slices = node, stored, slices
        self._by_use: dict[Any, Any] = {}

    def used_in(self, program: Program) -> Weight:
        """The same weight for a branch or a loop's body, which then gathers it for itself."""
        if program is self.program:
            return self
        other = copy.copy(self)
        other.program, other.forms = program, {WHOLE: self.forms[WHOLE]}
        return other

    def get(self, layout: Layout, need: Need) -> Any:
        if layout is not WHOLE:
            return super().get(layout, need)
        use = self.program, need.cause
        if use not in self._by_use:
            recipe, queue = recipe_for([(self, None)], self.stored), queue_of(self.program)
            joint, (tensor,) = gather(self.program, recipe, queue.use_before_last(), need.cause)
            if joint is not None:
                queue.add(joint, tensor)
            self._by_use[use] = tensor
        return self._by_use[use]


class Read(Weight):
    """A sharded variable's own value."""

    def __init__(self, node: Node, anchor: Anchor, kept: Any) -> None:
        cut = anchor.variable.cut
        super().__init__(node, kept, kept.shape.num_elements(), Slices(cut.axis, (*cut.lengths,)))
        self.anchor, self._write = anchor, node.program.last_write(anchor)

    def is_current(self, program: Program) -> bool:
        """Whether the variable still has this value for the next op of `program`."""
        read_in = self.origin.program
        is_safe = program is read_in or not self.anchor.is_written_in_region
        return is_safe and read_in.last_write(self.anchor) is self._write


def read(node: Node, anchor: Anchor) -> Value:
    """The result of a ReadVariableOp."""
    program = node.program
    if program is not anchor.program and not anchor.is_written_in_region and _is_kept(node.op):
        outside = Node(node.op, node.inputs, anchor.program, node.wanted, node.walk)
        tensor = read(outside, anchor).get(WHOLE, node.need)
        return Value(anchor.program, tensor.dtype, Facts(), WHOLE, tensor)
    return Read(node, anchor, _add_gather(program, [anchor], [], [], node.op).outputs[0])


def _is_kept(read: Any) -> bool:
    """Whether a branch or a body saves what it has read, or a cheap function of that."""
    seen, unseen = {read}, [read]
    while unseen:
        users = {op for x in unseen.pop().outputs for op in x.consumers()} - seen
        if any(op.type in _KEEP_FOR_GRADIENT for op in users):
            return True
        seen |= users
        unseen += (op for op in users if op.type in (*CHEAP, "Identity", "IdentityN"))
    return False


def recipe_for(wanted: Sequence[Item], stored: int) -> Recipe:
    """The recipe of a weight. It also holds what is as large, such as LoRA's update."""

    def is_large(value: Value) -> bool:
        size = value.shape_in(WHOLE).num_elements() or 0
        return value.layout is WHOLE and not value.gathered and size >= stored

    return Recipe(wanted, is_weight, is_large)


def is_weight(value: Value) -> bool:
    return isinstance(value, Weight)


def largest_weight(node: Node) -> Weight:
    return max((x for x in node.inputs if isinstance(x, Weight)), key=lambda x: x.stored)


def whole_in(program: Program, value: Value, need: Need) -> Any:
    """All of a recipe's leaf, for an op of `program`."""
    if isinstance(value, Read) and not value.is_current(program):
        return value.forms[WHOLE]
    return (value.used_in(program) if isinstance(value, Weight) else value).get(WHOLE, need)


def gather(
    program: Program, recipe: Recipe, earlier: Sequence[Any], cause: Any
) -> tuple[Joint | None, list[Any]]:
    """A recipe's tensors on every device, and the step that gathers the variables in it, if any.

    Nothing of it is computed before all devices have computed `earlier`.
    """
    reads = [x for x, _ in recipe.leaves if isinstance(x, Read) and x.is_current(program)]
    with program.building():
        known = {x: whole_in(program, x, Need(cause)) for x, _ in recipe.leaves if x not in reads}
        held = [x for x in known if x.dims and not x.is_constant]
        joint = None
        if reads:
            anchors, tensors = [x.anchor for x in reads], [known[x] for x in held]
            joint = _add_gather(program, anchors, tensors, earlier, cause)
            known.update(zip([*reads, *held], joint.outputs))
        return joint, recipe.build({(x, None): tensor for x, tensor in known.items()})


def _add_gather(
    program: Program,
    read: Sequence[Anchor],
    held: Sequence[Any],
    earlier: Sequence[Any],
    cause: Any,
) -> Joint:
    """A step that waits for `earlier`, and then gives out whole variables, and `held` as it is."""
    variables = [x.variable for x in read]

    def run(mesh: Any, inputs: ByDevice) -> ByDevice:
        with after(mesh, inputs):
            shards = [x.read_shards() for x in read]
            passed = [on_each(mesh, tf.identity, x) for x in inputs[: len(held)]]
        return [*(everywhere(mesh, x.cut.join, own) for x, own in zip(variables, shards)), *passed]

    traffic = [Traffic("weight gather", cause, x.dtype, x.shape) for x in variables]
    joint = Joint([*held, *earlier], run, traffic=traffic)
    program.add(joint, [(x.dtype, x.shape) for x in (*variables, *held)])
    program.order(joint, read, ())
    return joint


def after(mesh: Any, tensors: ByDevice) -> Any:
    """A scope whose ops wait for these tensors.

    A shard is sent as soon as it has been read, so it is the read that must wait.
    """
    return tf.control_dependencies([y for x in tensors for y in on_each(mesh, tf.identity, x)])


class GatherQueue:
    """One program's gathers, in the order of their uses.

    A gather waits for the use before last, so it runs one layer ahead. In the backward pass it also
    waits until the gradient of that layer has been summed.
    """

    def __init__(self) -> None:
        self._gathers: list[Joint] = []
        self._given_out: list[Any] = []
        self._latest: dict[Any, int] = {}  # For an op or a step, the last gather that it needs.

    def add(self, gather: Joint, tensor: Any) -> None:
        """`tensor` is what the op that asked for the gather is given."""
        self._latest[gather] = len(self._gathers)
        self._gathers.append(gather)
        self._given_out.append(tensor)

    def use_before_last(self) -> list[Any]:
        """A result of the op that used the gather before last, if any."""
        results = (
            next((x for op in tensor.consumers() for x in op.outputs if x.dtype.is_numeric), None)
            for tensor in reversed(self._given_out)
        )
        found = (x for x in results if x is not None)
        next(found, None)
        result = next(found, None)
        return [] if result is None else [result]

    def wait_for(self, program: Program, reduction: Joint) -> None:
        """Delays the third gather after a gradient until that is summed, so that none pile up."""
        at = self._latest_gather_before(program, reduction) + 3
        if at < len(self._gathers):
            program.delay(self._gathers[at], reduction.outputs[0])

    def _latest_gather_before(self, program: Program, node: Any) -> int:
        latest, stack = self._latest, [node]
        while stack:
            needs = [] if stack[-1] in latest else program.needs(stack[-1])
            waiting = [x for x in needs if x not in latest]
            if waiting:
                stack += waiting
            else:
                latest.setdefault(stack.pop(), max((latest[x] for x in needs), default=-1))
        return latest[node]


def queue_of(program: Program) -> GatherQueue:
    program.gather_queue = program.gather_queue or GatherQueue()
    return program.gather_queue


def everywhere(mesh: Any, fn: Callable[[Any], Any], argument: Any) -> list[Any]:
    """`fn(argument)` for every device. Logical CPUs share their memory, so one copy serves all."""
    if mesh.device_type != "CPU":
        return on_each(mesh, fn, [argument] * len(mesh.devices))
    return on_each(mesh, fn, [argument]) * len(mesh.devices)


def on_each(mesh: Any, fn: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    """`fn` of each argument, on the device at the same position."""
    results = []
    for device, argument in zip(mesh.devices, arguments):
        with tf.device(device):
            results.append(fn(argument))
    return results
