"""Follows the rows of a batch through a traced graph, to see where they are combined."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

REDUCTIONS = frozenset({"Sum", "Mean", "Max", "Min", "L2Loss"})
DIVISIONS = frozenset({"RealDiv", "DivNoNan", "Div"})
_COUNTING = DIVISIONS | {
    *("AddV2", "Sub", "Mul", "FloorDiv", "Maximum", "Minimum", "Prod"),
    *("Cast", "Identity", "Pack", "ConcatV2"),
}
_WITH_BODIES = frozenset(
    {"If", "StatelessIf", "While", "StatelessWhile", "PartitionedCall", "StatefulPartitionedCall"}
    | {"Case", "StatelessCase", "EagerPyFunc", "PyFunc", "PyFuncStateless", "IdentityN"}
)
# Ops that work along an axis, and which of their inputs gives it.
_AXIS_INPUT = {
    **dict.fromkeys(("Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2", "ExpandDims"), 1),
    **dict.fromkeys(("ArgMax", "ArgMin", "Prod", "All", "Any", "EuclideanNorm"), 1),
    **{"Split": 0, "SplitV": 2, "Roll": 2},
}
_ON_LAST_AXIS = frozenset({"TopKV2", "Softmax", "LogSoftmax", "Unique", "UniqueWithCounts"})


class Kind(enum.Enum):
    """How a tensor depends on the batch."""

    SHARED = "not at all, or it is a whole value already"
    ROWS = "its first axis runs over the replica's rows"
    COUNT = "an integer that comes from the number of those rows"
    REDUCED = "it comes from reductions over those rows"


class RowFlow:
    """The kind of every tensor that leads to some targets.

    Args:
        targets: Tensors of the graph being traced.
        sources: The tensors that hold the replica's rows.
        wholes: The `id`s of tensors that already cover the whole batch.

    Attributes:
        ops: The ops between the sources and the targets, each after its inputs.
    """

    def __init__(
        self, targets: Iterable[Any], sources: Iterable[Any], wholes: Collection[int]
    ) -> None:
        self._kinds = dict.fromkeys(wholes, Kind.SHARED)
        self._kinds.update({id(x): Kind.ROWS if x.shape.rank else Kind.SHARED for x in sources})
        self.ops = ancestors(targets, lambda _, tensor: id(tensor) not in self._kinds)
        for op in self.ops:
            for output in op.outputs:
                self._kinds.setdefault(id(output), self._infer(op, output))

    def kind(self, tensor: Any) -> Kind:
        """How `tensor` depends on the batch."""
        return self._kinds[id(tensor)]

    def reduces_rows(self, op: Any) -> bool:
        """Whether `op` is a sum, mean, maximum or minimum over the rows."""
        if op.type not in REDUCTIONS or self.kind(op.inputs[0]) is not Kind.ROWS:
            return False
        rank = op.inputs[0].shape.rank
        return rank != 0 and (op.outputs[0].shape.rank == 0 or _names_first_axis(op, 1))

    def mixes_rows(self, op: Any) -> bool:
        """Whether `op` may combine different rows, other than by one of those reductions."""
        rows = [self.kind(x) is Kind.ROWS for x in op.inputs]
        if self.reduces_rows(op) or not any(self.kind(x) is Kind.ROWS for x in op.outputs):
            return False
        if len(op.outputs) == 1 and op.outputs[0].shape.rank == 0:
            return True
        if op.type in _AXIS_INPUT:
            data = int(op.type == "Split")
            return rows[data] and _names_first_axis(op, _AXIS_INPUT[op.type], data)
        if op.type in _ON_LAST_AXIS:
            return op.inputs[0].shape.rank == 1
        if op.type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3"):
            flipped = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
            left, right = (x.shape.rank == 2 for x in op.inputs)
            return (rows[1] and right) or (rows[0] and left and flipped)
        if op.type == "Einsum":
            terms, result = op.get_attr("equation").decode().split("->")
            return any(
                is_rows and x[:1] != result[:1] for x, is_rows in zip(terms.split(","), rows)
            )
        if op.type == "Transpose":
            order = tf.get_static_value(op.inputs[1])
            return order is None or order[0] != 0
        if op.type == "StridedSlice":
            takes_all = op.get_attr("begin_mask") & op.get_attr("end_mask")
            return not (takes_all | op.get_attr("ellipsis_mask")) & 1
        if op.type == "GatherV2":  # A boolean mask picks among the replica's own rows.
            masks = any(x.op.type == "Where" for x in op.inputs[1].op.inputs)
            return rows[0] and not masks and _names_first_axis(op, 2)
        if op.type == "Reshape":
            return op.outputs[0].shape[:1] == [1] and op.inputs[0].shape[:1] != [1]
        return rows[0] and "Segment" in op.type

    def _infer(self, op: Any, output: Any) -> Kind:
        kinds = {self.kind(x) for x in op.inputs} - {Kind.SHARED}
        if not kinds or op.type == "Rank":
            return Kind.SHARED
        if op.type in ("Shape", "Size"):
            return Kind.COUNT if Kind.ROWS in kinds else Kind.SHARED
        if self.reduces_rows(op):
            return Kind.REDUCED
        if Kind.ROWS in kinds or op.type in _WITH_BODIES:
            return Kind.ROWS
        if Kind.COUNT not in kinds:
            return Kind.REDUCED
        if op.type in ("StridedSlice", "GatherV2", "Unpack"):  # One entry of a shape, or several.
            first = output.value_index == 0 if op.type == "Unpack" else _starts_at_zero(op)
            return Kind.COUNT if first else Kind.SHARED
        if op.type in _COUNTING:
            return Kind.COUNT if output.dtype.is_integer else Kind.REDUCED
        return Kind.REDUCED if output.shape.rank == 0 else Kind.ROWS


def ancestors(targets: Iterable[Any], follow: Callable[[Any, Any], bool]) -> list[Any]:
    """The ops that lead to `targets`, each after its inputs.

    `follow(consumer, tensor)` says whether to go on to the op that makes `tensor`. The consumer of
    a target is None.
    """
    order, seen = [], set()
    stack = [(x.op, False) for x in reversed(list(targets)) if follow(None, x)]
    while stack:
        op, inputs_done = stack.pop()
        if inputs_done:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack.extend((x.op, False) for x in op.inputs if follow(op, x))
    return order


def is_inside(op: Any, layer_names: Collection[str]) -> bool:
    """Whether one of the named layers made `op`. TensorFlow numbers a scope that opens again."""
    return any(
        scope in layer_names or re.sub(r"_\d+$", "", scope) in layer_names
        for scope in op.name.split("/")[:-1]
    )


def _names_first_axis(op: Any, axis_input: int, data_input: int = 0) -> bool:
    axes, rank = tf.get_static_value(op.inputs[axis_input]), op.inputs[data_input].shape.rank
    if axes is None or rank is None:
        return False
    rank += op.type == "ExpandDims"
    return any(axis in (0, -rank) for axis in axes.reshape(-1))


def _starts_at_zero(op: Any) -> bool:
    start, length = tf.get_static_value(op.inputs[1]), op.inputs[0].shape[0]
    return start is None or any(index in (0, -(length or 0)) for index in start.reshape(-1))
