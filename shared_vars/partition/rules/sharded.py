"""Reads, lookups, writes and gradients of variables that lie in parts on the devices.

A weight is gathered anew for each op that uses it, so that none is kept for the backward pass.
TensorFlow starts every op as early as it can, so `_Queue` holds each gather back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Layout, Split
from shared_vars.partition.programs.nodes import CannotPartition, Node
from shared_vars.partition.programs.program import Joint, Program
from shared_vars.partition.programs.values import Need, Value
from shared_vars.variables import anchors
from shared_vars.variables.cuts import Cut
from shared_vars.variables.sharded import SplitVariable

Parts = list[list[Any]]  # For each of some tensors, its value on each device.

_REGIONS = ("If", "Case", "While", "PartitionedCall")
_PASS_HANDLES_ON = (*_REGIONS, "Identity", "IdentityN", "Assert")
# What these make of a weight is as large as the weight, and cheaper to make again than to keep.
_REPEATED = (
    "Abs",
    "AddN",
    "Cast",
    "ExpandDims",
    "Mul",
    "Reshape",
    "Sign",
    "Square",
    "Squeeze",
    "Transpose",
)


class _Own(Value):
    """A handle that belongs to a sharded variable. Nested tf.functions use those of its parts.

    All of one variable's are equal, so that the program keeps their reads and writes in one order.
    """

    def __init__(self, given: Value, variable: SplitVariable) -> None:
        super().__init__(given.program, tf.resource, Facts(), WHOLE, given.forms[WHOLE])
        self.variable = variable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Own) and other.variable is self.variable

    def __hash__(self) -> int:
        return id(self.variable)


class Handle(_Own):
    """A sharded variable's anchor.

    Attributes:
        is_written_in_region: Whether a cond, a loop or a call may change it.
    """

    def __init__(self, given: Value, variable: SplitVariable, tensor: Any) -> None:
        """`given` is the program's input, and `tensor` the handle in the one-device graph."""
        super().__init__(given, variable)
        self.is_written_in_region = any(
            op.type.endswith((*_REGIONS, "Identity", "IdentityN"))
            and func_graphs.writes(op, tensor)
            for op in tensor.consumers()
        )


def captured(given: Value, outer: Any, inner: Any) -> Value:
    """The value of a captured handle of a sharded variable's anchor or part."""
    variable = anchors.variable_of(outer)
    func_graphs.copy_handle_data(outer, given.forms[WHOLE])
    return Handle(given, variable, inner) if variable.is_anchor(outer) else _Own(given, variable)


def parts_of(gradient: Any, cut: Cut) -> list[Any]:
    """In a trace for one device, each device's part of a gradient, to be given to `hand_over`."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    marked = tf.identity_n([gradient.values, gradient.indices] if is_sparse else [gradient])
    marked[0].op.shared_vars_cut = cut
    return [cut.sparse_part(at, *marked) if is_sparse else marked[0] for at in range(cut.count)]


def partition(node: Node) -> list[Value] | None:
    """The outputs of an op that has to do with parts. None for any other."""
    kind = node.op.type
    if kind == "IdentityN" and hasattr(node.op, "shared_vars_cut"):
        return _reduce_to_parts(node, node.op.shared_vars_cut)
    handle = next((x for x in node.inputs if isinstance(x, Handle)), None)
    if handle is None:
        return _from_weight(node) if any(isinstance(x, _Weight) for x in node.inputs) else None
    if kind == "ReadVariableOp":
        return [_read(node, handle)]
    if kind == "ResourceGather" and not node.attr("batch_dims"):
        return [_look_up(node, handle)]
    if kind == "AssignVariableOp":
        return _assign(node, handle)
    if kind == "VariableShape":
        shape = tf.constant(handle.variable.cut.shape, node.op.outputs[0].dtype)
        return [node.result(0, WHOLE, shape)]
    if kind.endswith(_PASS_HANDLES_ON):
        return None
    raise CannotPartition(
        f"it runs {kind} on the handle of {handle.variable.name}, which is sharded"
    )


class _Queue:
    """One program's gathers, in the order of their uses.

    A gather waits for the use before last, so it runs one layer ahead. In the backward pass it also
    waits until the gradient of that layer has been summed, so that gradients do not pile up.
    """

    def __init__(self) -> None:
        self.gathers: list[Joint] = []
        self.given_out: list[Any] = []  # The tensors that ops have asked for.
        self._latest: dict[Any, int] = {}

    def use_before_last(self) -> list[Any]:
        """A result of the op that used the gather before last, if any."""
        results = (
            next((x for op in tensor.consumers() for x in op.outputs if x.dtype.is_floating), None)
            for tensor in reversed(self.given_out)
        )
        found = (x for x in results if x is not None)
        next(found, None)
        result = next(found, None)
        return [] if result is None else [result]

    def wait_for(self, program: Program, reduction: Joint) -> None:
        """Makes the third gather after the last one that `reduction` needs wait for it."""
        self._latest.update({gather: at for at, gather in enumerate(self.gathers)})
        at = self._latest_gather_before(program, reduction) + 3
        if at < len(self.gathers):
            program.delay(self.gathers[at], reduction.outputs[0])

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


def _queue_of(program: Program) -> _Queue:
    return vars(program).setdefault("gather_queue", _Queue())


class _Weight(Value):
    """A sharded variable's value, or a cheap function of it, that is made again for each use.

    Attributes:
        handle: The variable.
        is_plain: Whether it is the variable's value itself.
    """

    def __init__(
        self, program: Program, handle: Handle, kept: Any, of: Callable[[Any], Any] | None = None
    ) -> None:
        """`of` is the function. `kept`, its result as of now, serves uses after a later write."""
        super().__init__(program, kept.dtype, Facts(), WHOLE, kept)
        self.handle, self.is_plain, self._of = handle, of is None, of
        self._write = program.last_write(handle)
        self._by_use: dict[Any, Any] = {}
        self._by_gather: dict[Any, Any] = {}

    @property
    def is_current(self) -> bool:
        return self.program.last_write(self.handle) is self._write

    def of(self, gathered: Any) -> Any:
        """This tensor, computed from one gather of the variable."""
        if gathered.op not in self._by_gather:
            self._by_gather[gathered.op] = self._of(gathered) if self._of else gathered
        return self._by_gather[gathered.op]

    def get(self, layout: Layout, need: Need) -> Any:
        if layout is not WHOLE or not self.is_current:
            return super().get(layout, need)
        if need.cause not in self._by_use:
            queue = _queue_of(self.program)
            queue.gathers.append(_add_gather(self.program, self.handle, queue.use_before_last()))
            with self.program.building():
                self._by_use[need.cause] = self.of(queue.gathers[-1].outputs[0])
            queue.given_out.append(self._by_use[need.cause])
        return self._by_use[need.cause]


def _read(node: Node, handle: Handle) -> Value:
    # A loop's body would gather in every turn, and its gradient would keep all those copies.
    program = node.program if handle.is_written_in_region else handle.program
    return _Weight(program, handle, _add_gather(program, handle, []).outputs[0])


def _add_gather(program: Program, handle: Handle, earlier: Sequence[Any]) -> Joint:
    """A step that gives every device the whole variable, once all have computed `earlier`."""
    variable = handle.variable
    joint = Joint(earlier, functools.partial(_gather, variable))
    program.add(joint, [(variable.dtype, variable.shape)])
    program.order(joint, [handle], ())
    return joint


def _gather(variable: SplitVariable, mesh: Any, earlier: Parts) -> Parts:
    waits = [op for parts in earlier for op in _on_each(mesh, tf.identity, parts)]
    with tf.control_dependencies(waits):  # Only a read that waits keeps its part from being sent.
        parts = variable.read_parts()
    if mesh.device_type == "CPU":  # These share their memory, so one copy serves all.
        with tf.device(mesh.devices[0]):
            return [[variable.cut.join(parts)] * len(mesh.devices)]
    return [_on_each(mesh, variable.cut.join, [parts] * len(mesh.devices))]


def _from_weight(node: Node) -> list[Value] | None:
    """A lookup in a value that was read, or a cheap function of one."""
    kind, weights = node.op.type, [x for x in node.inputs if isinstance(x, _Weight)]
    first, others = weights[0], [x for x in node.inputs if not isinstance(x, _Weight)]
    if not all(x.is_current and x.program is node.program for x in weights) or any(
        x.handle is not first.handle for x in weights
    ):
        return None
    if kind == "GatherV2":
        axis = node.inputs[2]
        by_rows = axis.is_constant and axis.facts.entries.item() == 0
        is_lookup = first.is_plain and by_rows and not node.attr("batch_dims")
        return [_look_up(node, first.handle)] if is_lookup else None
    if kind == "AddN" and others and all(x.layout is PARTIAL for x in others):
        return [_with_penalty(node, [x.get(PARTIAL, node.need) for x in others], weights)]
    inputs = [_unrepeated(x, first) if kind == "Mul" else x for x in node.inputs]
    if kind not in _REPEATED or not all(x in weights or _is_small(x, first) for x in inputs):
        return None
    sources = [x if x in weights else x.get(WHOLE, node.need) for x in inputs]

    def applied(tensor_of: Callable[[_Weight], Any]) -> Any:
        tensors = [tensor_of(x) if isinstance(x, _Weight) else x for x in sources]
        return node.copy(tensors).outputs[0]

    kept = applied(lambda x: x.forms[WHOLE])
    if not kept.shape.is_fully_defined():
        return None
    return [_Weight(node.program, first.handle, kept, lambda whole: applied(lambda x: x.of(whole)))]


def _is_small(value: Value, weight: _Weight) -> bool:
    is_everywhere = value.layout is WHOLE and not value.gathered
    return is_everywhere and value.likely_size() < weight.likely_size()


def _unrepeated(factor: Value, weight: _Weight) -> Value:
    """The gradient of a penalty's sum repeats one number in the weight's shape. This finds it."""
    node = factor.origin
    if node is None or node.op.type not in ("BroadcastTo", "Tile") or factor.dims != weight.dims:
        return factor
    number = node.inputs[0]
    return number if number.dims is not None and set(number.dims) <= {1} else factor


def _with_penalty(node: Node, shares: Sequence[Any], penalties: Sequence[_Weight]) -> Value:
    """A gradient and its penalties' gradients, added as soon as it exists.

    A tape adds them up after the whole backward pass, and that must not be this gather's turn.
    """
    (gathered,) = _add_gather(node.program, penalties[0].handle, shares).outputs
    # Every replica adds a fraction. Grappler would keep the zeros of those that added nothing.
    fraction = tf.add_n([x.of(gathered) for x in penalties]) / node.program.share.replicas
    return node.result(0, PARTIAL, tf.add_n([*shares, fraction]))


def _look_up(node: Node, handle: Handle) -> Value:
    """Each replica sends its ids to the parts, and gets its rows back."""
    ids, variable = node.inputs[1], handle.variable
    layout = ids.layout if isinstance(ids.layout, Split) else WHOLE
    dims = None if ids.dims is None else (*ids.dims, *variable.cut.shape[1:])
    result = node.result(0, layout, None, Facts(dims))
    joint = Joint(
        [ids.get(layout, node.need)],
        lambda mesh, parts: [_on_each(mesh, variable.look_up, parts[0])],
    )
    result.keep(layout, node.program.add(joint, [(result.dtype, result.shape_in(layout))])[0])
    node.program.order(joint, [handle], ())
    return result


def _assign(node: Node, handle: Handle) -> list[Value]:
    def run(mesh: Any, parts: Parts) -> Parts:
        handle.variable.write_parts(_own_parts(mesh, handle.variable.cut, parts[0]))
        return []

    joint = Joint([node.whole(1)], run)
    node.program.add(joint, [])
    node.program.order(joint, (), [handle])
    return []


def _reduce_to_parts(node: Node, cut: Cut) -> list[Value]:
    """The results pass for whole, but each device has only its own part, for an update to take."""
    program, is_sparse = node.program, len(node.inputs) == 2
    spread: Layout = Split(0) if is_sparse else PARTIAL
    is_direct = program.options.workers == 1 and all(x.layout == spread for x in node.inputs)
    tensors = [x.get(spread if is_direct else WHOLE, node.need) for x in node.inputs]
    share = program.share
    if is_direct and is_sparse and share.rows is not share.held:  # A borrowed row is dropped.
        tensors = [x[: tf.shape(x)[0] // share.held * share.rows] for x in tensors]

    def run(mesh: Any, parts: Parts) -> Parts:
        given = [*map(tf.IndexedSlices, *parts)] if is_sparse else parts[0]
        if not is_direct and all(
            x is each[0] for each in parts for x in each
        ):  # It was summed on one device.
            with tf.device(mesh.devices[0]):
                own = cut.split(given[0])
        elif is_direct:
            own = _on_each(mesh, _total, list(zip(*_on_each(mesh, cut.split, given))))
        else:
            own = _own_parts(mesh, cut, given)
        return [[x.values for x in own], [x.indices for x in own]] if is_sparse else [own]

    joint = Joint(tensors, run)
    results = program.add(joint, [(x.dtype, None) for x in tensors])
    _queue_of(program).wait_for(program, joint)
    return [Value(program, x.dtype, Facts(), WHOLE, x) for x in results]


def _total(shares: Sequence[Any]) -> Any:
    if not isinstance(shares[0], tf.IndexedSlices):
        return tf.add_n(shares)
    values, rows = [x.values for x in shares], [x.indices for x in shares]
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(rows, 0))


def _own_parts(mesh: Any, cut: Cut, wholes: Sequence[Any]) -> list[Any]:
    return [parts[at] for at, parts in enumerate(_on_each(mesh, cut.split, wholes))]


def _on_each(mesh: Any, fn: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    results = []
    for device, argument in zip(mesh.devices, arguments):
        with tf.device(device):
            results.append(fn(argument))
    return results
