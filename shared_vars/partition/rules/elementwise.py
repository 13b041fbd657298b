"""Ops that treat each element apart from the others."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.signatures import Signature, letters, rule

_EACH = ((0,), (1,))
_FIRST = ((0,),)
_SUMS = ("Add", "AddN", "AddV2", "Neg", "Sub")
_LINEAR = {
    **dict.fromkeys(["DivNoNan", "MulNoNan", "RealDiv"], _FIRST),
    **dict.fromkeys(["RsqrtGrad", "SqrtGrad"], ((1,),)),
    "Mul": _EACH,
    "SelectV2": ((1, 2),),
}


@rule("""
    Abs Acos Acosh Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr
    BitwiseXor Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma DivNoNan Elu EluGrad Equal
    Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag Invert IsFinite
    IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual Pow Real RealDiv Reciprocal
    ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2
    Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad
    Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad Xdivy Xlog1py Xlogy
    Bucketize StaticRegexReplace StringLength StringLower StringStrip StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper StaticRegexFullMatch StringJoin
    BesselI0e BesselI1e Div Igamma Igammac Ndtri TruncateDiv
""")
def _elementwise(node: Node) -> Signature | list[Value] | None:
    if node.op.type == "AddN" and _is_repeated_on_every_device(node):
        # AddN's order depends on which buffers are free, and all devices must get the same bits.
        return node.expand(lambda *terms: [tf.reduce_sum(tf.stack(terms), 0)])
    if node.op.type in ("Equal", "NotEqual") and not node.attr("incompatible_shape_error"):
        pairs = zip(reversed(node.dims(0)), reversed(node.dims(1)))
        if not all(a == 1 or b == 1 or sizes.equal(a, b) for a, b in pairs):
            return None  # Shapes that do not fit would give one False.
    ranks = [node.rank(at) for at in range(len(node.inputs))]
    labels = letters(max(ranks))
    inputs = [labels[len(labels) - rank :] for rank in ranks]
    dtype, kind = node.op.outputs[0].dtype, node.op.type
    linear: Any = [range(len(inputs))] if kind in _SUMS else _LINEAR.get(kind, ())
    if dtype in (tf.bool, tf.string) or (kind == "RealDiv" and not _can_divide_terms(node)):
        linear = ()
    return Signature(inputs, [labels], linear=linear, broadcasts=True)


def _can_divide_terms(node: Node) -> bool:
    """Whether the divisor is a count of elements, or a constant with no zero in it.

    Terms that are divided by zero may add up to NaN where their sum would give infinity.
    """
    divisor = node.inputs[1]
    if divisor.dtype.is_integer or node.inputs[0].layout is not PARTIAL:
        return False
    maker = divisor.origin
    if maker is not None and maker.op.type == "Cast" and maker.inputs[0].facts.entries is not None:
        return all(x not in (None, 0) for x in maker.inputs[0].facts.entries.flat)
    constant = tf.get_static_value(node.op.inputs[1])
    return constant is not None and bool(np.all(constant))


def _is_repeated_on_every_device(node: Node) -> bool:
    is_whole = all(
        x.layout in (WHOLE, PARTIAL) and WHOLE in x.forms and not x.gathered for x in node.inputs
    )
    return is_whole and len(node.inputs) > 2 and node.inputs[0].dtype.is_floating


@rule("Select")
def _select(node: Node) -> Signature:
    labels = letters(node.rank(1))
    return Signature([labels[: node.rank(0)], labels, labels], [labels], linear=[(1, 2)])


@rule("BiasAdd")
def _bias_add(node: Node) -> Signature:
    labels = letters(node.rank(0))
    channels = labels[1 if node.attr("data_format") == b"NCHW" else -1]
    return Signature([labels, channels], [labels])


@rule("Cast")
def _cast(node: Node) -> Signature:
    """The terms of a sum can overflow a narrower dtype, or be rounded away, where it would not."""
    labels, old, new = letters(node.rank(0)), node.attr("SrcT"), node.attr("DstT")
    widens = old.is_floating and new.is_floating and new.size > old.size
    return Signature([labels], [labels], linear=_FIRST if widens else ())


@rule("OnesLike ZerosLike")
def _constant_like(node: Node) -> Signature | list[Value]:
    labels, value = letters(node.rank(0)), node.inputs[0]
    if value.layout is not PARTIAL:
        return Signature([labels], [labels])
    (tensor,) = node.copy([value.forms[value.layout]]).outputs  # Only the shape matters.
    return [node.result(0, WHOLE, tensor, Facts(value.dims))]


@rule("EnsureShape PlaceholderWithDefault")
def _with_shape(node: Node) -> Signature:
    labels, shape = letters(node.rank(0)), tf.TensorShape(node.attr("shape"))

    def emit(tensors: list[Any], label: str) -> list[Any]:
        if shape.rank is None:
            return [tf.identity(tensors[0])]
        own = [None if x == label else length for x, length in zip(labels, shape.as_list())]
        return [tf.ensure_shape(tensors[0], own)]

    return Signature([labels], [labels], linear=_FIRST, emit=emit)


@rule("Bitcast")
def _bitcast(node: Node) -> Signature | None:
    labels = letters(node.rank(0))
    return Signature([labels], [labels]) if node.attr("T").size == node.attr("type").size else None
