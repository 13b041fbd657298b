"""Computes a value again from what it was made of: all of it, or one slice on each device.

A layer seldom multiplies by a variable as it is stored. It casts, transposes or unpacks it first,
or adds LoRA's update. The same ops can be applied to a gathered copy, to one shard, or to a few
rows. The labels of their rules say which slice of each input goes into a slice of the output.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Optional

import tensorflow as tf

from shared_vars.partition.programs.layouts import WHOLE
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.signatures import RULES, Signature, letters

_ELEMENTWISE = (
    *("Abs", "Add", "AddN", "AddV2", "BitwiseAnd", "BitwiseXor", "Cast", "ClipByValue", "Maximum"),
    *("Minimum", "Mul", "RealDiv", "RightShift", "Sign", "Square", "Sub"),
)
# These are cheaper to run again than their results are to keep.
CHEAP = (*_ELEMENTWISE, "ExpandDims", "Pack", "Reshape", "Squeeze", "StridedSlice", "Transpose")
PRODUCTS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul")
_DEEPEST = 8  # The most ops in a row that are run again, apart from those on a weight.


class Slices(NamedTuple):
    """One axis in contiguous slices, of which each device has one."""

    axis: int
    lengths: tuple[int, ...]


Item = tuple[Value, Optional[Slices]]  # A device's slice of a value, or all of it.


class Recipe:
    """The ops that give some items, and the items that those ops start from.

    Args:
        wanted: The items.
        is_weight: Whether a value is a sharded variable's, or a cheap function of one.
        is_repeated: Whether any other value is to be computed again, if that can be done.

    Attributes:
        steps: For each item that is computed, the items that go into it. Inputs come first.
        leaves: The items that `build` must be given.
    """

    def __init__(
        self,
        wanted: Sequence[Item],
        is_weight: Callable[[Value], bool],
        is_repeated: Callable[[Value], bool],
    ) -> None:
        self._wanted, self._is_weight, self._is_repeated = wanted, is_weight, is_repeated
        self.steps: dict[Item, list[Item]] = {}
        self.leaves: list[Item] = []
        for item in wanted:
            self._visit(item, 0)

    def _visit(self, item: Item, depth: int) -> None:
        if item in self.steps or item in self.leaves:
            return
        value, inputs = item[0], None
        kind = value.origin and value.origin.op.type
        if self._is_weight(value):
            inputs, depth = _inputs_of(*item) if kind in CHEAP else None, 0
        elif depth < _DEEPEST and kind and self._is_repeated(value):
            inputs, depth = _inputs_of(*item), _DEEPEST if kind in PRODUCTS else depth + 1
        if inputs is None:
            self.leaves.append(item)
            return
        for each in inputs:
            self._visit(each, depth)
        self.steps[item] = inputs

    def build(self, leaves: dict[Item, Any]) -> list[Any]:
        """The wanted tensors, computed in the current graph from those of the leaves."""
        known = dict(leaves)
        for (value, slices), inputs in self.steps.items():
            tensors = [known[x] for x in inputs]
            if slices and value.origin.op.type in ("Reshape", "Squeeze"):
                lengths = shape_of((value, slices)).as_list()
                lengths[slices.axis] = -1
                known[value, slices] = tf.reshape(tensors[0], lengths)
            else:
                known[value, slices] = value.origin.copy(tensors).outputs[0]
        return [known[x] for x in self._wanted]


def shape_of(item: Item) -> tf.TensorShape:
    """The shape of an item on any device."""
    value, slices = item
    if slices is None or value.dims is None:
        return value.shape_in(WHOLE)
    shape = value.shape_in(WHOLE).as_list()
    shape[slices.axis] = slices.lengths[0] if len(set(slices.lengths)) == 1 else None
    return tf.TensorShape(shape)


def labels_of(node: Node) -> Signature | None:
    """How the axes of an op that a recipe may hold relate."""
    kind = node.op.type
    with contextlib.suppress(Unknown):
        ranks = [node.rank(at) for at in range(len(node.inputs))]
        if kind in _ELEMENTWISE:
            labels = letters(max(ranks))
            return Signature([labels[len(labels) - rank :] for rank in ranks], [labels])
        has_axes = kind in ("GatherV2", "Sum") and node.inputs[-1].is_constant
        if has_axes or kind in (*CHEAP, *PRODUCTS, "Slice"):
            found = RULES[kind](node)
            return found if isinstance(found, Signature) else None
    return None


def sliced_inputs(
    node: Node, signature: Signature, label: str, lengths: tuple[int, ...]
) -> list[Item] | None:
    """What an op needs of each input to work on one slice of the axes that have `label`."""
    if not label.islower() or any(
        x.count(label) > 1 for x in (*signature.inputs, *signature.outputs)
    ):
        return None
    items: list[Item] = [(x, None) for x in node.inputs]
    for at, labels in enumerate(signature.inputs):
        length = node.dims(at)[labels.index(label)] if label in labels else 1
        if length == sum(lengths):
            items[at] = node.inputs[at], Slices(labels.index(label), lengths)
        elif length != 1:
            return None
    return items


def slices_after(node: Node, at: int, slices: Slices) -> Slices | None:
    """Where an op puts the slices of one of its inputs. None if it mixes them."""
    if node.op.type == "Reshape":
        return _reshaped(slices, node.dims(0), node.op.outputs[0].shape.as_list())
    signature = labels_of(node)
    label = signature.inputs[at][slices.axis] if signature else "."
    if signature is None or not label.islower() or label not in signature.outputs[0]:
        return None
    return Slices(signature.outputs[0].index(label), slices.lengths)


def _inputs_of(value: Value, slices: Slices | None) -> list[Item] | None:
    """What goes into an item. None if the op behind it cannot compute it by itself."""
    node = value.origin
    if node.op.type not in (*CHEAP, *PRODUCTS, "GatherV2", "Sum"):
        return None
    if slices is None:
        return [(x, None) for x in node.inputs]
    if node.op.type in ("Reshape", "Squeeze"):
        before = _reshaped(slices, value.dims, node.inputs[0].dims)
        return before and [(node.inputs[0], before)]
    signature = labels_of(node)
    if signature is None:
        return None
    return sliced_inputs(node, signature, signature.outputs[0][slices.axis], slices.lengths)


def _reshaped(slices: Slices, old: Any, new: Any) -> Slices | None:
    """The same elements in another shape, if they are slices of one axis there too."""
    if old is None or new is None or not all(isinstance(x, int) and x for x in (*old, *new)):
        return None
    sizes = [length * math.prod(old[slices.axis + 1 :]) for length in slices.lengths]
    for axis, length in enumerate(new):
        inner = math.prod(new[axis + 1 :])
        is_aligned = length > 1 and math.prod(new[:axis]) == math.prod(old[: slices.axis])
        if is_aligned and not any(size % inner for size in sizes):
            return Slices(axis, tuple(size // inner for size in sizes))
    return None
