"""Tensor lists and optionals, in which loops and conds keep their results and intermediates.

A container is split if its items are. It cannot be gathered: if that is ever needed, the function
is partitioned again with all containers whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from shared_vars._tf.protos import AttrValue
from shared_vars.partition.programs import facts as known
from shared_vars.partition.programs.facts import NO_ITEM, ZERO_ITEM, Facts
from shared_vars.partition.programs.layouts import OPAQUE, WHOLE, CannotConvert, Layout, Split
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules.signatures import rule

# What each input is to the op.
_LIST, _ITEM, _STACK, _SHAPE, _OTHER = "list", "item", "stack", "element shape", "other"
_INPUTS = {
    "EmptyTensorList": (_SHAPE, _OTHER),
    "TensorListReserve": (_SHAPE, _OTHER),
    "TensorListFromTensor": (_STACK, _SHAPE),
    "TensorListPushBack": (_LIST, _ITEM),
    "TensorListSetItem": (_LIST, _OTHER, _ITEM),
    "TensorListScatterIntoExistingList": (_LIST, _STACK, _OTHER),
    "TensorListPopBack": (_LIST, _SHAPE),
    "TensorListGetItem": (_LIST, _OTHER, _SHAPE),
    "TensorListStack": (_LIST, _SHAPE),
    "TensorListGather": (_LIST, _OTHER, _SHAPE),
    "TensorListResize": (_LIST, _OTHER),
    "TensorListLength": (_LIST,),
    "TensorListElementShape": (_LIST,),
    "OptionalNone": (),
    "OptionalFromValue": (_ITEM,),
    "OptionalGetValue": (_LIST,),
    "OptionalHasValue": (_LIST,),
}
_OUTPUTS = {
    "TensorListPopBack": (_LIST, _ITEM),
    "TensorListGetItem": (_ITEM,),
    "TensorListStack": (_STACK,),
    "TensorListGather": (_STACK,),
    "TensorListLength": (_OTHER,),
    "TensorListElementShape": (_SHAPE,),
    "OptionalGetValue": (_ITEM,),
    "OptionalHasValue": (_OTHER,),
}


@rule(" ".join(_INPUTS))
def container_op(node: Node) -> list[Value] | None:
    """Also serves AddN and ZerosLike, which a container's gradient uses."""
    roles = _INPUTS.get(node.op.type, (_LIST,) * len(node.inputs))
    outputs = _OUTPUTS.get(node.op.type, (_LIST,))
    if (len(roles), len(outputs)) != (len(node.inputs), len(node.op.outputs)):
        return None  # An optional of several tensors.
    if node.op.type == "ZerosLike" and node.inputs[0].layout is OPAQUE:
        return node.run_whole_on_demand()  # A call's gradient is given these, and seldom uses them.
    if (
        node.op.type in ("OptionalFromValue", "OptionalGetValue")
        and node.inputs[0].layout is OPAQUE
    ):
        (tensor,) = node.copy([node.inputs[0].get(OPAQUE, node.need)], **_any_shape(node)).outputs
        return [node.result(0, OPAQUE, tensor)]  # A cond keeps cuDNN's reserved outputs so.
    item = _item_facts(node, roles)
    facts = [_output_facts(role, item) for role in outputs]
    axis = _split_axis(node, roles) if node.program.options.split_containers else None
    if axis is None:
        results = node.run_whole(facts)
        if outputs == (_LIST,):
            results[0].remake = lambda layout, need: _remake(node, roles, layout, need)
        return results
    if not _items_fit(node, roles, axis):
        raise CannotConvert
    op = _on_shares(node, roles, axis, node.need)
    node.program.on_rows.add(op)
    results = []
    for at, (role, tensor) in enumerate(zip(outputs, op.outputs)):
        if role == _SHAPE:
            tensor = node.program.share.whole_shape(tensor, axis)
        results.append(node.result(at, _layout(role, axis), tensor, facts[at]))
    return results


def _layout(role: str, axis: int) -> Layout:
    return WHOLE if role in (_SHAPE, _OTHER) else Split(axis + (role == _STACK))


def _split_axis(node: Node, roles: tuple[str, ...]) -> int | None:
    for role, value in zip(roles, node.inputs):
        if isinstance(value.layout, Split) and role in (_LIST, _ITEM, _STACK):
            axis = value.layout.axis - (role == _STACK)
            return axis if axis >= 0 else None
    return None


def _on_shares(node: Node, roles: tuple[str, ...], axis: int, need: Need) -> Any:
    tensors = []
    for role, value in zip(roles, node.inputs):
        tensor = value.get(_layout(role, axis), need)
        tensors.append(node.program.share.own_shape(tensor, axis) if role == _SHAPE else tensor)
    return node.copy(tensors, **_any_shape(node))


def _any_shape(node: Node) -> Mapping[str, Any]:
    """The attributes by which an op takes a replica's item, whatever its shape."""
    unknown = AttrValue(list={"shape": [tf.TensorShape(None).as_proto()]})
    return {"output_shapes": unknown} if node.op.type == "OptionalGetValue" else {}


def _remake(node: Node, roles: tuple[str, ...], layout: Layout, need: Need) -> Any:
    """A container that no row has gone into yet, made again for a replica's own rows."""
    if not isinstance(layout, Split) or not _items_fit(node, roles, layout.axis):
        return None
    return _on_shares(node, roles, layout.axis, need).outputs[0]


def _items_fit(node: Node, roles: tuple[str, ...], axis: int) -> bool:
    """Whether all that the op puts in has rows along `axis`. A list's items can be unlike."""
    return all(
        can_split(value, axis + (role == _STACK))
        for role, value in zip(roles, node.inputs)
        if role in (_ITEM, _STACK)
    )


def can_split(value: Value, axis: int) -> bool:
    """Whether a value may stand where one that is split along `axis` is expected."""
    if value.layout == Split(axis) or value.dtype == tf.variant:
        return value.layout in (WHOLE, Split(axis))
    dims = value.dims or ()
    return axis < len(dims) and value.program.share.divides(dims[axis])


def _item_facts(node: Node, roles: tuple[str, ...]) -> Facts | None:
    """What holds for every item of the container, once the op has run."""
    has_gaps = node.op.type in ("TensorListReserve", "TensorListResize", "AddN", "ZerosLike")
    has_gaps |= node.op.type == "TensorListSetItem"
    item: Facts | None = ZERO_ITEM if has_gaps else NO_ITEM
    for role, value in zip(roles, node.inputs):
        if role == _LIST:
            item = known.either(item, value.facts.item)
        elif role == _ITEM:
            item = known.either(item, value.facts)
        elif role == _STACK:
            item = known.either(item, None if value.dims is None else Facts(value.dims[1:]))
    return item


def _output_facts(role: str, item: Facts | None) -> Facts:
    if role == _LIST:
        return Facts((), None, item)
    if item is None or item is NO_ITEM or item is ZERO_ITEM or role in (_SHAPE, _OTHER):
        return Facts()
    if role == _STACK:
        return Facts(None if item.dims is None else (None, *item.dims))
    return dataclasses.replace(item)
