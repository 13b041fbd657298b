"""Products that are computed where a weight's shards lie, if that moves fewer bytes than a gather.

Each device is sent what it needs of the activations of all its worker's replicas, and multiplies
that by its own shard. The results are added if the product sums over the axis that is cut, and
joined if not. A weight's gradient is a product too, of which each device can compute its own shard.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Layout, Split
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.program import Joint, Program, Traffic
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import gathering, recipes
from shared_vars.partition.rules.gathering import ByDevice, Read, Weight, everywhere, on_each
from shared_vars.partition.rules.recipes import Item, Recipe, Slices
from shared_vars.variables.cuts import Cut


def product(node: Node) -> list[Value] | None:
    """The result of a product with a weight. None if the weight is better gathered."""
    weight = max((x for x in node.inputs if isinstance(x, Weight)), key=lambda x: x.stored)
    signature, at = recipes.labels_of(node), node.inputs.index(weight)
    if signature is None or weight.slices is None or len(node.inputs) != 2:
        return None
    other, (output,) = node.inputs[1 - at], signature.outputs
    own_labels, other_labels = signature.inputs[at], signature.inputs[1 - at]
    label, count = own_labels[weight.slices.axis], len(weight.slices.lengths)
    wanted = recipes.sliced_inputs(node, signature, label, weight.slices.lengths)
    layout: Layout = WHOLE
    if isinstance(other.layout, Split):
        rows = other_labels[other.layout.axis]
        if rows in own_labels or rows not in output or other_labels.count(rows) > 1:
            return None
        layout = Split(output.index(rows))
    if wanted is None:
        return None
    lengths = {
        x: dim
        for labels, value in zip(signature.inputs, node.inputs)
        for x, dim in zip(labels, value.dims or ())
        if dim != 1
    }
    result = node.result(0, layout, None, Facts(tuple(lengths.get(x, 1) for x in output)))
    axis = output.index(label) if label in output else None
    recipe = gathering.recipe_for(wanted, weight.stored)
    gathered = gathering.recipe_for([(weight, None)], weight.stored)
    reads = [x for x, _ in gathered.leaves if isinstance(x, Read)]
    costs = _Costs(node.program, guesses=node.program is not reads[0].anchor.program)
    moved = costs.of_leaves(recipe)
    if isinstance(layout, Split):
        moved += costs.size(result) / (1 if axis is None else count)
    else:  # One device adds the terms, and sends the sum back.
        moved += costs.size(result) * (2 if axis is None else 1)
    if moved >= costs.of_leaves(gathered):
        return None
    term = node.copy(_at_shards(node, recipe)).outputs[0]
    result.keep(layout, _from_shards(node, term, axis, other, result))
    result.gathered = other.gathered
    return [result]


def gradient(node: Node, cut: Cut) -> Any:
    """Each device's shard of the gradient that is input 0. None if its terms are better summed."""
    value, program = node.inputs[0], node.program
    if value.layout is not PARTIAL or value.dims != cut.shape or program.options.workers > 1:
        return None

    def is_repeated(x: Value) -> bool:
        """A batched product gives one gradient for each row, and a Sum adds those up."""
        is_product = x.origin.op.type in recipes.PRODUCTS and isinstance(x.layout, Split)
        return x.layout is PARTIAL or (is_product and x.likely_size() > value.likely_size())

    wanted = [(value, Slices(cut.axis, tuple(cut.lengths)))]
    recipe = Recipe(wanted, lambda x: isinstance(x, Weight), is_repeated)
    if _Costs(program).of_leaves(recipe) >= _Costs(program).size(value):
        return None
    return _at_shards(node, recipe, sums_rows=True)[0]


@dataclasses.dataclass(frozen=True)
class _Costs:
    """Bytes that cross between one worker's devices, where a gather costs its tensor's size.

    Attributes:
        guesses: Whether a length that is not known counts as `sizes.guess` has it, and not as
            endless. It does in a cond or a loop, where the step is most likely decoding.
    """

    program: Program
    guesses: bool = False

    def size(self, value: Value) -> float:
        if not self.guesses and not value.shape_in(WHOLE).is_fully_defined():
            return math.inf
        workers = self.program.options.workers if isinstance(value.layout, Split) else 1
        return value.likely_size() * value.dtype.size / workers

    def of_leaves(self, recipe: Recipe) -> float:
        total = 0.0
        for value, slices in recipe.leaves:
            if isinstance(value.layout, Split):
                total += self.size(value) / (len(slices.lengths) if slices else 1)
            elif isinstance(value, Weight) or value.layout is not WHOLE or value.gathered:
                total += 0 if _is_shard((value, slices), self.program) else self.size(value)
        return total


def _is_shard(item: Item, program: Program) -> bool:
    """Whether each device holds this item already, as its shard of a variable."""
    value, slices = item
    return isinstance(value, Read) and value.is_current(program) and slices == value.slices


def _at_shards(node: Node, recipe: Recipe, sums_rows: bool = False) -> list[Any]:
    """Each device's own tensors of a recipe. With `sums_rows`, borrowed rows are left out."""
    program, known = node.program, {}
    reads: list[Any] = []
    sent: dict[Item, int | None] = {}  # With the axis along which it is split among the replicas.
    for item in recipe.leaves:
        value, slices = item
        if _is_shard(item, program):
            reads.append(item)
        elif isinstance(value.layout, Split) and not (slices and slices.axis == value.layout.axis):
            tensor, sent[item] = value.get(value.layout, node.need), value.layout.axis
            known[item] = real_rows(program, tensor, value.layout.axis) if sums_rows else tensor
        else:
            known[item] = gathering.whole_in(program, value, node.need)
            if slices or (value.dims and not value.is_constant):
                sent[item] = None

    def run(mesh: Any, inputs: ByDevice) -> ByDevice:
        # The shards wait, or every layer's would be unpacked at the start of the step.
        with gathering.after(mesh, inputs):
            shards = [value.anchor.read_shards() for value, _ in reads]
            return shards + [_deal(mesh, x, item[1], sent[item]) for item, x in zip(sent, inputs)]

    def shape_of(item: Item) -> Any:
        lengths = list(recipes.shape_of(item))
        if (axis := sent.get(item)) is not None:
            copies = program.share.replicas // program.options.workers
            held = item[0].shape_in(Split(axis))[axis]
            lengths[axis] = held and held * copies
        return lengths

    split = [value for (value, _), axis in sent.items() if axis is not None]
    traffic = [Traffic("input to shards", node.op, x.dtype, x.shape_in(WHOLE)) for x in split]
    joint = Joint([known[x] for x in sent], run, traffic=traffic)
    items = [*reads, *sent]
    known.update(zip(items, program.add(joint, [(x[0].dtype, shape_of(x)) for x in items])))
    program.order(joint, [value.anchor for value, _ in reads], ())
    return recipe.build(known)


def _deal(mesh: Any, tensors: list[Any], slices: Slices | None, rows_axis: int | None) -> list[Any]:
    """For each device its slice, or all, of a tensor that is whole or split along `rows_axis`."""
    if slices is None and rows_axis is None:
        return on_each(mesh, tf.identity, tensors)
    join = functools.partial(tf.concat, axis=rows_axis)
    if slices is None:
        return everywhere(mesh, join, tensors)
    pieces = on_each(mesh, lambda x: tf.split(x, list(slices.lengths), slices.axis), tensors)
    if rows_axis is None:
        return [own[at] for at, own in enumerate(pieces)]
    return on_each(mesh, join, list(zip(*pieces)))


def _from_shards(node: Node, term: Any, axis: int | None, other: Value, result: Value) -> Any:
    """Joins the devices' results along `axis`, or adds them, and gives each replica its rows."""
    layout: Any = result.layout
    combine = _sum if axis is None else functools.partial(tf.concat, axis=axis)

    def run(mesh: Any, inputs: ByDevice) -> ByDevice:
        if layout is WHOLE and axis is None:
            return [on_each(mesh, combine, inputs[:1]) * len(mesh.devices)]
        if layout is WHOLE:
            return [everywhere(mesh, combine, inputs[0])]
        lengths = inputs[1] if len(inputs) > 1 else len(mesh.devices)
        pieces = on_each(mesh, lambda x: tf.split(x, lengths, layout.axis), inputs[0])
        return [on_each(mesh, combine, list(zip(*pieces)))]

    inputs = [term]
    if isinstance(other.layout, Split) and other.shape_in(other.layout)[other.layout.axis] is None:
        inputs.append(tf.shape(other.get(other.layout, node.need))[other.layout.axis])
    traffic = [Traffic("result from shards", node.op, result.dtype, result.shape_in(WHOLE))]
    joint = Joint(inputs, run, traffic=traffic)
    return node.program.add(joint, [(result.dtype, result.shape_in(layout))])[0]


def _sum(terms: Sequence[Any]) -> Any:
    """Adds in a fixed order, so that workers get equal bits, and in 32 bits, as a product does."""
    stacked = tf.stack(terms)
    if stacked.dtype not in (tf.float16, tf.bfloat16):
        return tf.reduce_sum(stacked, 0)
    return tf.cast(tf.reduce_sum(tf.cast(stacked, tf.float32), 0), stacked.dtype)


def real_rows(program: Program, tensor: Any, axis: int) -> Any:
    """A replica's share of a tensor without the row that it may have borrowed."""
    share = program.share
    if share.rows is share.held:
        return tensor
    return tensor[(*[slice(None)] * axis, slice(tf.shape(tensor)[axis] // share.held * share.rows))]
