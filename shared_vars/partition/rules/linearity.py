"""When an op that is linear on paper is also linear in a machine's numbers.

Applied to each term of a partial sum, it must give what it gives for the sum, up to rounding.
Integers wrap alike in any order. Floats do not overflow alike, and terms of mixed sign that are
multiplied by infinity add up to NaN.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf.protos import AttrValue
from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value

_MATRIX_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum")
_ON_TENSOR_CORES = (*_MATRIX_PRODUCTS, "Conv", "DepthwiseConv", "Cudnn")
_KEEP_NUMBERS = ("BroadcastTo", "ExpandDims", "Fill", "Reshape", "Squeeze", "Tile", "Transpose")
_MODERATE = 2.0**32  # No term that training meets overflows when it is scaled by this.
_LARGE_SAVING = 1 << 12  # Elements.


def holds(node: Node, group: Collection[int], saving: int) -> bool:
    """Whether the inputs in `group` may stay partial sums, which spares `saving` elements."""
    kind, dtype = node.op.type, node.inputs[min(group)].dtype
    if dtype in (tf.float16, tf.bool, tf.string):  # A loss scale relies on float16's overflow.
        return False
    if kind == "Cast":  # Any other pair of dtypes differs in where it overflows or rounds to zero.
        return (dtype, node.attr("DstT")) == (tf.bfloat16, tf.float32)
    if kind in ("RealDiv", "DivNoNan"):
        return not dtype.is_integer and _can_divide(node.inputs[1], kind == "DivNoNan")
    if dtype.is_integer or not kind.startswith(("Mul", *_MATRIX_PRODUCTS)):
        return True
    factors = [_magnitudes(x) for at, x in enumerate(node.inputs) if at not in group]
    if any(x is None for x in factors):
        # LoRA's gradients are small products of a large sum and a weight. Should the weight be
        # infinite, the same entries are not finite as on one device, but NaN may stand for inf.
        return kind.startswith(_MATRIX_PRODUCTS) and saving >= _LARGE_SAVING
    return all(np.all(x <= _MODERATE) for x in factors)


def _can_divide(divisor: Value, zero_gives_zero: bool) -> bool:
    found = _magnitudes(divisor)
    if found is None:
        return zero_gives_zero
    return bool(np.all((found >= 1 / _MODERATE) | (zero_gives_zero & (found == 0))))


def _magnitudes(value: Value) -> Any:
    """An array whose range covers the sizes of a tensor's numbers, or None if none is known."""
    node = value.origin
    if value.dtype.is_integer or value.dtype.is_bool:
        entries: Any = [None] if value.facts.entries is None else value.facts.entries.flat
        counts = (sizes.divided(x, sizes.ROWS) or x for x in entries)
        return np.array([all(isinstance(x, int) and x for x in counts), _MODERATE])
    if node is None:
        return None
    if node.op.type == "Const":
        return np.abs(tf.make_ndarray(node.attr("value")).astype(np.complex128))
    if node.op.type in _KEEP_NUMBERS or (node.op.type == "Cast" and value.dtype != tf.float16):
        return _magnitudes(node.inputs[node.op.type == "Fill"])
    return None


def with_wider_terms(node: Node) -> list[Value] | None:
    """For an op that adds up rows of float16: the op in float32, rounded once all are added.

    A replica's term may overflow where the sum does not. A GPU's products stay in float16 all the
    same, since their speed is what that dtype is chosen for.
    """
    is_fast = node.program.options.device_type == "GPU" and node.op.type.startswith(
        _ON_TENSOR_CORES
    )
    if is_fast or all(x.dtype != tf.float16 for x in node.op.outputs):
        return None
    half, single = (AttrValue(type=x.as_datatype_enum) for x in (tf.float16, tf.float32))
    dtypes = {name: single for name, x in node.op.node_def.attr.items() if x == half}

    def widened(*tensors: Any) -> list[Any]:
        wide = [tf.cast(x, tf.float32) if x.dtype == tf.float16 else x for x in tensors]
        pairs = zip(node.copy(wide, **dtypes).outputs, node.op.outputs)
        return [tf.cast(x, like.dtype) for x, like in pairs]

    return node.expand(widened)
