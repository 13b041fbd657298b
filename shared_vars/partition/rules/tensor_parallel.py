"""Products that are computed where a weight's shards lie, if that moves fewer bytes than a gather.

Each device is sent what it needs of the activations of all its worker's replicas, and multiplies
that by its own shard. The results are added if the product sums over the axis that is cut, and
joined if not. A weight's gradient is a product too, of which each device can compute its own shard.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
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

# A gather runs a layer ahead, but a product waits for the replicas' rows and again for its result.
# Outside a cond or a loop, it must save so many bytes to be worth those waits.
LEAST_SAVING = 512 * 1024
# A gradient that is summed only for one of these can as well be summed on the shards.
_AFTER_SUM = ("AddN", "Cast", "Reshape", "Transpose")


def product(node: Node) -> list[Value] | None:
    """The result of a product with a weight. None if the weight is better gathered."""
    weight, signature = gathering.largest_weight(node), recipes.labels_of(node)
    if signature is None or weight.slices is None or len(node.inputs) != 2:
        return None
    at, (output,) = node.inputs.index(weight), signature.outputs
    other, label = node.inputs[1 - at], signature.inputs[at][weight.slices.axis]
    wanted = recipes.sliced_inputs(node, signature, label, weight.slices.lengths)
    rows = signature.inputs[1 - at][other.layout.axis] if isinstance(other.layout, Split) else ""
    if wanted is None or (
        rows and ("".join(signature.inputs).count(rows), output.count(rows)) != (1, 1)
    ):
        return None
    pairs = zip("".join(signature.inputs), (*node.dims(0), *node.dims(1)))
    lengths = {x: dim for x, dim in pairs if dim != 1}
    facts = Facts(tuple(lengths.get(x, 1) for x in output))
    result = node.result(0, Split(output.index(rows)) if rows else WHOLE, None, facts)
    axis = output.index(label) if label in output else None

    recipe = gathering.recipe_for(wanted, weight.stored)
    gathered = gathering.recipe_for([(weight, None)], weight.stored)
    anchor = next(x.anchor for x, _ in gathered.leaves if isinstance(x, Read))
    costs = _Costs(node.program, guesses=node.program is not anchor.program)
    # A replica is sent only its own rows. A whole sum goes to one device and back.
    joined, added = (1 / len(weight.slices.lengths), 1) if rows else (1, 2)
    moved = costs.of_leaves(recipe) + costs.size(result) * (added if axis is None else joined)
    if costs.of_leaves(gathered) - moved <= (LEAST_SAVING if rows and not costs.guesses else 0):
        return None
    term = node.copy(_at_shards(node, recipe)).outputs[0]
    result.keep(result.layout, _from_shards(node, term, axis, other, result))
    result.gathered = other.gathered
    return [result]


def gradient(node: Node, cut: Cut) -> Any:
    """Each device's shard of the dense gradient that is input 0.

    Either the replicas' terms are sent to the shards, or the factors of the products behind them.
    """
    value, is_alone = node.inputs[0], node.program.options.workers == 1

    def is_after_sum(x: Value) -> bool:
        has_penalty = any(isinstance(y, Weight) for y in x.origin.inputs)
        return is_alone and x.origin.op.type in _AFTER_SUM and (x.layout is WHOLE or has_penalty)

    def is_after_factors(x: Value) -> bool:
        """A batched product gives one gradient for each row, and a Sum adds those up."""
        is_batched = x.origin.op.type in recipes.PRODUCTS and x.likely_size() > value.likely_size()
        return is_after_sum(x) or (is_alone and (x.layout is PARTIAL or is_batched))

    wanted = [(value, Slices(cut.axis, tuple(cut.lengths)))]
    ways = [Recipe(wanted, gathering.is_weight, x) for x in (is_after_sum, is_after_factors)]
    return _at_shards(node, min(ways, key=_Costs(node.program).of_leaves), is_gradient=True)[0]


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


def _at_shards(node: Node, recipe: Recipe, is_gradient: bool = False) -> list[Any]:
    """Each device's own tensors of a recipe. A gradient's leave out borrowed rows."""
    program, known, traffic = node.program, {}, []
    reads: list[Any] = [x for x in recipe.leaves if _is_shard(x, program)]
    sent: dict[Item, Layout] = {}
    for item in (x for x in recipe.leaves if x not in reads):
        (value, slices), layout = item, item[0].layout
        if isinstance(layout, Split) and not (slices and slices.axis == layout.axis):
            tensor = value.get(layout, node.need)
            known[item] = real_rows(program, tensor, layout.axis) if is_gradient else tensor
        elif layout is PARTIAL and slices and is_gradient and program.options.workers == 1:
            known[item] = value.get(layout, node.need)
        else:
            known[item], layout = gathering.whole_in(program, value, node.need), WHOLE
        if layout is not WHOLE:
            kind = "gradient to shards" if layout is PARTIAL else "input to shards"
            traffic.append(Traffic(kind, node.op, value.dtype, value.shape_in(WHOLE)))
        if slices or (value.dims and not value.is_constant):
            sent[item] = layout

    def run(mesh: Any, inputs: ByDevice) -> ByDevice:
        # The shards wait, or every layer's would be unpacked at the start of the step.
        with gathering.after(mesh, inputs if reads else []):
            shards = [value.anchor.read_shards() for value, _ in reads]
            return shards + [_deal(mesh, x, item[1], sent[item]) for item, x in zip(sent, inputs)]

    def shape_of(item: Item) -> Any:
        shape, layout = recipes.shape_of(item), sent.get(item)
        if not isinstance(layout, Split):
            return shape
        held, copies = item[0].shape_in(layout)[layout.axis], program.share.replicas
        rows = held and held * copies // program.options.workers
        return [rows if at == layout.axis else x for at, x in enumerate(shape)]

    joint, items = Joint([known[x] for x in sent], run, traffic=traffic), [*reads, *sent]
    known.update(zip(items, program.add(joint, [(x[0].dtype, shape_of(x)) for x in items])))
    program.order(joint, [value.anchor for value, _ in reads], ())
    if is_gradient:
        gathering.queue_of(program).wait_for(program, joint)
    return recipe.build(known)


def _deal(mesh: Any, tensors: list[Any], slices: Slices | None, layout: Any) -> list[Any]:
    """For each device its slice, or all, of a value whose tensors are in `layout`."""
    if slices is None and layout is WHOLE:
        return on_each(mesh, tf.identity, tensors)
    if slices is None:
        return everywhere(mesh, functools.partial(tf.concat, axis=layout.axis), tensors)
    split = functools.partial(tf.split, num_or_size_splits=[*slices.lengths], axis=slices.axis)
    if layout is WHOLE:
        return own_pieces(mesh, split, tensors)
    join = tf.add_n if layout is PARTIAL else functools.partial(tf.concat, axis=layout.axis)
    return all_to_all(mesh, split, join, tensors)


def own_pieces(mesh: Any, split: Callable[[Any], Any], copies: Sequence[Any]) -> list[Any]:
    """Each device's piece of its copy. If all have one tensor, it is cut where it is."""
    if len({tuple(map(id, tf.nest.flatten(x))) for x in copies}) == 1:
        return on_each(mesh, split, copies[:1])[0]
    return [pieces[at] for at, pieces in enumerate(on_each(mesh, split, copies))]


def all_to_all(mesh: Any, split: Any, join: Any, tensors: Sequence[Any]) -> list[Any]:
    """Each device splits its tensor, sends each other device a piece, and joins what it gets."""
    return on_each(mesh, join, list(zip(*on_each(mesh, split, tensors))))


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
        return [all_to_all(mesh, lambda x: tf.split(x, lengths, layout.axis), combine, inputs[0])]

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
