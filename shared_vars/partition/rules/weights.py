"""The rules for sharded variables: reads, cheap ops on them, lookups, writes and gradients.

`gathering` decides when a weight is gathered, and `tensor_parallel` spares a product the gather.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs, graph_pieces
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Split
from shared_vars.partition.programs.nodes import CannotPartition, Node
from shared_vars.partition.programs.program import Joint, Traffic
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import gathering, recipes, shard_updates, tensor_parallel
from shared_vars.partition.rules.gathering import Anchor, ByDevice, Read, Weight, on_each
from shared_vars.partition.rules.recipes import Slices
from shared_vars.variables import anchors
from shared_vars.variables.cuts import Cut

_TO_SHARDS = "_shared_vars_to_shards"
_LONGEST_RECIPE = 64  # After more ops than this, a weight is kept like any other tensor.


def captured(given: Value, outer: Any, inner: Any) -> Value:
    """The value of a captured handle of a sharded variable's anchor or shard."""
    variable = anchors.variable_of(outer)
    func_graphs.copy_handle_data(outer, given.forms[WHOLE])
    if variable.is_anchor(outer):
        return Anchor(given, variable, inner.graph)
    return gathering.ShardedResource(given, variable)


def shards_of(gradient: Any, cut: Cut) -> list[Any]:
    """In a trace for one device, each device's shard of a gradient, to be given to `hand_over`.

    One tensor stands for all of them, so it does not have the shape of any.
    """
    is_sparse, tensors = isinstance(gradient, tf.IndexedSlices), [gradient]
    if is_sparse:
        shape = [None] * len(cut.shape)
        tensors = [tf.compat.v1.placeholder_with_default(gradient.values, shape), gradient.indices]
    *marked, last = tf.identity_n(
        [*tensors, tf.constant([cut.axis, cut.count, *cut.shape], tf.int64)]
    )
    graph_pieces.mark(last.op, _TO_SHARDS)
    return [cut.sparse_shard(at, *marked) if is_sparse else marked[0] for at in range(cut.count)]


def partition(node: Node) -> list[Value] | None:
    """The outputs of an op that has to do with shards. None for any other."""
    kind = node.op.type
    if kind == "IdentityN" and graph_pieces.is_marked(node.op, _TO_SHARDS):
        return _reduce_to_shards(node)
    if kind.endswith(gathering.PASS_HANDLES_ON):
        return None
    node.inputs = [x.used_in(node.program) if isinstance(x, Weight) else x for x in node.inputs]
    anchor = next((x for x in node.inputs if isinstance(x, Anchor)), None)
    if anchor is None or kind == "Assert":
        return _from_weight(node) if any(isinstance(x, Weight) for x in node.inputs) else None
    if kind == "ReadVariableOp":
        return [gathering.read(node, anchor)]
    if kind == "ResourceGather" and not node.attr("batch_dims"):
        return [_look_up(node, anchor)]
    if kind == "AssignVariableOp":
        return _assign(node, anchor)
    if kind == "VariableShape":
        shape = tf.constant(anchor.variable.cut.shape, node.op.outputs[0].dtype)
        return [node.result(0, WHOLE, shape)]
    if (results := shard_updates.update(node)) is not None:
        return results
    raise CannotPartition(
        f"it runs {kind} on the handle of {anchor.variable.name}, which is sharded"
    )


def _from_weight(node: Node) -> list[Value] | None:
    """The outputs of an op that needs no gather of the weights among its inputs, or none yet."""
    kind, first = node.op.type, node.inputs[0]
    others = [x for x in node.inputs if not isinstance(x, Weight)]
    if kind in recipes.PRODUCTS:
        return tensor_parallel.product(node)
    if kind == "GatherV2" and isinstance(first, Weight):
        return _look_up_in(node, first)
    if kind in ("Slice", "StridedSlice") and (rows := _slice_rows(node)):
        return rows
    if kind == "AddN" and others and all(x.layout is PARTIAL for x in others):
        return [_with_penalty(node)]
    return _derived(node) if kind in recipes.CHEAP else None


def _derived(node: Node) -> list[Value] | None:
    """A cheap function of weights and of small tensors is a weight."""
    largest = gathering.largest_weight(node)
    if (node.op.outputs[0].shape.num_elements() or 0) * 4 < largest.stored:
        return None
    if node.op.type == "Mul":
        node = dataclasses.replace(node, inputs=[_scalar_behind(x, largest) for x in node.inputs])
    recipe = gathering.recipe_for([(x, None) for x in node.inputs], largest.stored)
    is_cheap = all(
        x.stored <= largest.stored
        if isinstance(x, Weight)
        else x.layout is WHOLE and not x.gathered and x.likely_size() < largest.stored
        for x, _ in recipe.leaves
    )
    if not is_cheap or len(recipe.steps) > _LONGEST_RECIPE:
        return None
    kept = [
        x.forms[WHOLE] if isinstance(x, Weight) else x.get(WHOLE, node.need) for x in node.inputs
    ]
    (tensor,) = node.copy(kept).outputs
    tensor.set_shape(node.op.outputs[0].shape)
    slices = largest.slices and recipes.slices_after(
        node, node.inputs.index(largest), largest.slices
    )
    return [Weight(node, tensor, largest.stored, slices)]


def _scalar_behind(factor: Value, weight: Weight) -> Value:
    """The gradient of a penalty's sum is one number, tiled to the weight's shape. This finds it."""
    node = factor.origin
    if node is None or node.op.type not in ("BroadcastTo", "Tile") or factor.dims != weight.dims:
        return factor
    number = node.inputs[0]
    return number if number.dims is not None and set(number.dims) <= {1} else factor


def _with_penalty(node: Node) -> Value:
    """Adds the gradients of a weight's penalties to the weight's own, as soon as that exists.

    A tape adds them after the whole backward pass, and until then no gradient could be freed.
    """
    penalties = [x for x in node.inputs if isinstance(x, Weight)]
    terms = [x.get(PARTIAL, node.need) for x in node.inputs if x not in penalties]
    recipe = gathering.recipe_for([(x, None) for x in penalties], penalties[0].stored)
    _, tensors = gathering.gather(node.program, recipe, terms, node.op)
    # Every replica adds a fraction. If only one added, Grappler would keep zeros for the others.
    fraction = tf.add_n(tensors) / node.program.share.replicas
    return node.result(0, PARTIAL, tf.add_n([*terms, fraction]))


def _look_up(node: Node, anchor: Anchor) -> Value:
    """Each replica sends the ids that are input 1 to the shards, and gets its rows back."""
    ids, variable = node.inputs[1], anchor.variable
    layout = ids.layout if isinstance(ids.layout, Split) else WHOLE
    dims = None if ids.dims is None else (*ids.dims, *variable.cut.shape[1:])
    result = node.result(0, layout, None, Facts(dims))
    result.keep(layout, _fetch_rows(node, anchor, ids.get(layout, node.need)))
    return result


def _fetch_rows(node: Node, anchor: Anchor, ids: Any) -> Any:
    variable, anchor.is_looked_up = anchor.variable, True
    rest = variable.shape[1:]
    joint = Joint(
        [ids],
        lambda mesh, inputs: [on_each(mesh, variable.look_up, inputs[0])],
        traffic=[Traffic("lookup", node.op, variable.dtype, tf.TensorShape([None]) + rest)],
    )
    (rows,) = node.program.add(joint, [(variable.dtype, ids.shape.concatenate(rest))])
    node.program.order(joint, [anchor], ())
    return rows


def _look_up_in(node: Node, table: Weight) -> list[Value] | None:
    """A lookup in a table that is cast or unpacked first does that to the rows that it needs."""
    _, ids, axis = node.inputs
    if not axis.is_constant or axis.facts.entries.item() != 0 or node.attr("batch_dims"):
        return None
    count, *rest = table.shape_in(WHOLE).as_list()
    recipe = gathering.recipe_for([(table, Slices(0, (count,)))], table.stored)
    if not all(_keeps_rows(*item, count) for item in recipe.steps) or not all(
        slices is None or slices.lengths == (count,) for _, slices in recipe.leaves
    ):
        return None
    layout = ids.layout if isinstance(ids.layout, Split) else WHOLE
    own = ids.get(layout, node.need)
    flat, known = tf.reshape(own, [-1]), {}
    for item in recipe.leaves:
        value, slices = item
        is_by_rows = slices is not None and slices.axis == 0
        if is_by_rows and isinstance(value, Read) and value.is_current(node.program):
            known[item] = _fetch_rows(node, value.anchor, flat)
        else:
            whole = gathering.whole_in(node.program, value, node.need)
            known[item] = tf.gather(whole, flat, axis=slices.axis) if slices else whole
    shape = tf.concat([tf.shape(own), tf.constant(rest, tf.int32)], 0)
    facts = Facts(None if ids.dims is None else (*ids.dims, *rest))
    return [node.result(0, layout, tf.reshape(recipe.build(known)[0], shape), facts)]


def _keeps_rows(value: Value, slices: Slices | None, count: int) -> bool:
    """Whether the op behind a value works on any number of a table's rows, also more than all."""
    if slices is None:
        return True
    ends = value.origin.entries(2) if value.origin.op.type == "StridedSlice" else []
    return slices.lengths == (count,) and all(isinstance(x, int) and x < count for x in ends)


def _slice_rows(node: Node) -> list[Value] | None:
    """A few whole rows of a table, such as one position's, are looked up."""
    table, shape = node.inputs[0], node.op.outputs[0].shape
    if not isinstance(table, Weight) or not table.dims or shape.rank is None:
        return None
    count, *rest = table.shape_in(WHOLE).as_list()
    is_plain = node.op.type == "Slice"
    if not is_plain and (node.attr("new_axis_mask") or node.attr("ellipsis_mask") & 1):
        return None
    signature = recipes.labels_of(node)
    if signature is None or not all(x.islower() for x in signature.inputs[0][1:]):
        return None
    if (shape.num_elements() or 0) * 2 > count * tf.TensorShape(rest).num_elements():
        return None

    def look_up(table: Any, *bounds: Any) -> list[Any]:
        """Slicing the rows' numbers fails, or clamps, wherever slicing the table would."""
        firsts = [tf.range(count), *(x[:1] for x in bounds)]
        if is_plain:
            return [tf.gather(table, tf.slice(*firsts))]
        masks = {x: node.attr(x) & 1 for x in ("begin_mask", "end_mask", "shrink_axis_mask")}
        return [tf.gather(table, tf.strided_slice(*firsts, **masks))]

    return node.expand(look_up)


def _assign(node: Node, anchor: Anchor) -> list[Value]:
    def run(mesh: Any, inputs: ByDevice) -> ByDevice:
        variable = anchor.variable
        variable.write_shards(tensor_parallel.own_pieces(mesh, variable.cut.split, inputs[0]))
        return []

    joint = Joint([node.whole(1)], run)
    node.program.add(joint, [])
    node.program.order(joint, (), [anchor])
    return []


def _reduce_to_shards(node: Node) -> list[Value]:
    """Gives each device its own shard of a gradient.

    The results are labelled whole, so that they reach the update with no further exchange.
    """
    axis, count, *shape = node.ints(len(node.inputs) - 1)
    cut = Cut(tuple(shape), axis, count)
    is_sparse = len(node.inputs) == 3
    tensors = _rows_to_shards(node, cut) if is_sparse else [tensor_parallel.gradient(node, cut)]
    return [*(Value(node.program, x.dtype, Facts(), WHOLE, x) for x in tensors), node.inputs[-1]]


def _rows_to_shards(node: Node, cut: Cut) -> list[Any]:
    """The values and the indices of a sparse gradient, for each shard."""
    program, given = node.program, node.inputs[:2]
    is_split = program.options.workers == 1 and all(x.layout == Split(0) for x in given)
    tensors = [x.get(Split(0) if is_split else WHOLE, node.need) for x in given]
    if is_split:
        tensors = [tensor_parallel.real_rows(program, x, 0) for x in tensors]

    def split(pair: Any) -> list[Any]:
        return [(x.values, x.indices) for x in cut.split(tf.IndexedSlices(*pair))]

    def join(pairs: Any) -> list[Any]:
        return [tf.concat(x, 0) for x in zip(*pairs)]

    def run(mesh: Any, inputs: ByDevice) -> Any:
        pairs = list(zip(*inputs))
        if is_split:
            return list(zip(*tensor_parallel.all_to_all(mesh, split, join, pairs)))
        return list(zip(*tensor_parallel.own_pieces(mesh, split, pairs)))

    shape = tf.TensorShape([None, *cut.shape[1:]])
    traffic = [Traffic("gradient to shards", node.op, given[0].dtype, shape)] * is_split
    return program.add(Joint(tensors, run, traffic=traffic), [(x.dtype, None) for x in tensors])
