"""Ops that treat each element apart from the others."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import OPAQUE, PARTIAL, WHOLE
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import equations
from shared_vars.partition.rules.signatures import Signature, letters, rule

_EACH = ((0,), (1,))
_FIRST = ((0,),)
_SUMS = ("Add", "AddN", "AddV2", "Neg", "Sub")
_LINEAR = {
    **dict.fromkeys(["DivNoNan", "MulNoNan", "RealDiv"], _FIRST),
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
    ApproximateEqual BesselI0 BesselI1 BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e
    BesselY0 BesselY1 Betainc Dawsn Expint FresnelCos FresnelSin IgammaGradA Inv InvGrad Mod
    NextAfter Polygamma PopulationCount RandomGammaGrad Spence TruncateMod Zeta
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel DecodeBase64 EncodeBase64 RegexFullMatch RegexReplace
    StringToHashBucket Substr UnicodeScript UnicodeTranscode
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
    linear: Any = [range(len(inputs))] if node.op.type in _SUMS else _LINEAR.get(node.op.type, ())
    return Signature(inputs, [labels], linear=linear, broadcasts=True)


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
    labels = letters(node.rank(0))
    return Signature([labels], [labels], linear=_FIRST)


@rule("OnesLike ZerosLike")
def _constant_like(node: Node) -> Signature | list[Value]:
    labels, value = letters(node.rank(0)), node.inputs[0]
    if value.layout is not PARTIAL and (value.layout is not OPAQUE or labels):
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
    old, new = node.attr("T").size, node.attr("type").size
    return equations.read("* -> *" if old == new else "* -> *." if old > new else "*. -> *", node)


@rule("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def _quantize(node: Node) -> Signature | None:
    """Unless its range is given, it takes that of the whole batch."""
    is_plain = node.attr("range_given") and node.attr("axis") == -1
    return equations.read("* -> *", node) if is_plain else None


@rule("QuantizeAndDequantizeV4Grad")
def _quantize_gradient(node: Node) -> Signature | None:
    return equations.read("* * -> * _ _", node) if node.attr("axis") == -1 else None
