"""One or more cases for each type of op that has a rule. `test_rules` runs them.

An input is written as a character for each axis. Each letter in turn is given the batch's rows. The
op must then need no gather if the letter is small, and must only be right if it is a capital. A
digit is a fixed length. Any other input is a constant, or a function of the letters' lengths.
"""

import dataclasses
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

CASES = []


@dataclasses.dataclass
class Input:
    """A tensor with these axes, made from floats of mixed sign by `convert`."""

    axes: str
    convert: Any = None


@dataclasses.dataclass
class Case:
    kinds: list
    fn: Any
    inputs: list
    letters: str  # Those that only a function among the inputs uses.
    is_like_last: bool  # Whether only the type of op sets it apart from the case before.


def ops(kinds, *inputs, letters="", **attributes):
    """A case for each of these raw ops. A tuple of inputs is one input that is a list."""
    for at, kind in enumerate(kinds.split()):
        op = getattr(tf.raw_ops, kind)

        def fn(*tensors, op=op):
            names = [x for x in inspect.signature(op).parameters if x not in attributes]
            return op(**dict(zip(names, tensors)), **attributes)

        through(kind, fn, *inputs, letters=letters, is_like_last=at > 0)


def through(kinds, fn, *inputs, letters="", is_like_last=False):
    """A case whose function makes ops of all these types."""
    inputs = tf.nest.map_structure(lambda x: Input(x) if isinstance(x, str) else x, inputs)
    CASES.append(Case(kinds.split(), fn, inputs, letters, is_like_last))


def ints(axes):
    return Input(axes, lambda x: tf.cast(tf.abs(x) * 3, tf.int32) + 1)


def bits(axes):
    """Indices that are 0 or 1."""
    return Input(axes, lambda x: tf.cast(x > 0, tf.int32))


def bools(axes):
    return Input(axes, lambda x: x > -1)


def positive(axes):
    return Input(axes, tf.abs)


def untied(axes):
    """No two numbers in a row are equal. Kernels differ in which of two maxima they choose."""
    lengths = [int(x) for x in axes[1:]]
    return Input(axes, lambda x: x + np.arange(np.prod(lengths)).reshape(lengths) / 256)


def strings(axes):
    return Input(axes, lambda x: tf.strings.as_string(x, scientific=True, width=16))


def complexes(axes):
    return Input(axes, lambda x: tf.complex(x, x * x))


def invertible(axes):
    return Input(axes, lambda x: tf.matmul(x, x, adjoint_b=True) + tf.eye(2))


def shape(axes):
    return lambda n: tf.stack([int(x) if x.isdigit() else n[x] for x in axes])


def const(value, dtype=np.int32):
    return np.array(value, dtype)


def with_gradient(fn):
    def both(*xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            y = fn(*xs)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, xs)

    return both


# Elementwise.
ops(
    """Abs Acos Asin Asinh AsString Atan Atanh BesselI0e BesselI1e Ceil Cos Cosh Digamma Elu Erf
    Erfc Erfinv Exp Expm1 Floor IsFinite IsInf IsNan LeakyRelu Lgamma Log1p Ndtri Neg Reciprocal
    Relu Relu6 Rint Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Square Tan Tanh OnesLike
    ZerosLike Identity PreventGradient Snapshot StopGradient""",
    "a3",
)
ops("Acosh Log Rsqrt Sqrt", positive("a3"))
ops("Add AddV2 DivNoNan Mul MulNoNan Sub", "ab", "b")
ops("Atan2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum NotEqual", "a3", "a1")
ops("Div FloorDiv FloorMod RealDiv SquaredDifference Xdivy", "a3", "a1")
ops("Igamma Igammac Pow Xlog1py Xlogy", positive("a3"), positive("a1"))
ops(
    """EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad""",
    "a3",
    "a3",
)
ops("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift TruncateDiv", ints("a3"), ints("a1"))
ops("Invert", ints("a3"))
ops("LogicalAnd LogicalOr", bools("a3"), bools("a1"))
ops("LogicalNot", bools("a3"))
ops("Complex", "a3", "a3")
ops("Angle ComplexAbs Conj Imag Real", complexes("a3"))
ops("AddN IdentityN", ("ab", "ab"))
ops("Equal", "A", "3", incompatible_shape_error=False)
ops("ClipByValue", "a3", -1.0, 1.0)
ops("Bucketize", "a3", boundaries=[-1.0, 0.5])
ops("Select", bools("a"), "ab", "ab")
ops("SelectV2", bools("a1"), "ab", "b")
ops("BiasAdd", "abc", "c")
ops("BiasAdd", "abc", "b", data_format="NCHW")
ops("Cast", "a3", DstT=tf.float64)
ops("Cast", "a3", DstT=tf.int32)
ops("Bitcast", "a3", type=tf.int32)
ops("Bitcast", "A3", type=tf.uint8)
ops("EnsureShape PlaceholderWithDefault", "a3", shape=[None, 3])
ops("CheckNumerics CheckNumericsV2", "ab", message="")
ops("StringLength StringLower StringStrip StringToNumber StringUpper", strings("a3"))
ops("StaticRegexReplace", strings("a3"), pattern="0+", rewrite="x")
ops("StaticRegexFullMatch", strings("a3"), pattern=".*5.*")
ops("StringJoin", (strings("a3"), b"-", strings("a3")))
ops("StringToHashBucketFast", strings("a3"), num_buckets=99)
ops("StringToHashBucketStrong", strings("a3"), num_buckets=99, key=[1, 2])

# Shapes.
ops("Shape Size Rank", "ab")
ops("ShapeN", ("ab", "b"))
ops("Range", 0, lambda n: n["a"], 1, letters="a")
ops("Range", 1, lambda n: n["a"] * 2, 2, letters="a")
ops("Reshape", "aBC", const([-1]))
ops("Reshape", "abC", lambda n: [n["a"], -1])
ops("Reshape", "a4b", shape("a22b"))
ops("Reshape", "AB", shape("BA"))
ops("ExpandDims", "ab", -2)
ops("Squeeze", "a1b", axis=[-2])
ops("Squeeze", "A13")
ops("Transpose", "abc", const([2, 0, 1]))
ops("ConcatV2", ("aB", "a2"), -1)
ops("ConcatV2", ("ab", "ab", "ab"), 0)
through(
    "Slice Split",
    with_gradient(lambda x, y: tf.split(tf.concat([x, y], 1) * 2, 2, 1)[1]),
    "ab",
    "ab",
)
ops("Pack", ("ab", "ab"), axis=-2)
ops("Unpack", "a2b", num=2, axis=1)
ops("Split", 1, "a4b", num_split=2)
ops("SplitV", "aB", const([1, -1]), -1, num_split=2)
ops("Pad", "aBc", const([[0, 0], [1, 2], [0, 0]]))
ops("PadV2", "aB", const([[0, 0], [1, 0]]), 3.0)
ops("MirrorPad", "aB", const([[0, 0], [1, 1]]), mode="SYMMETRIC")
ops("MirrorPadGrad", "a5", const([[0, 0], [1, 1]]), mode="REFLECT")
ops("ReverseV2", "aB", const([-1]))
ops("Roll", "aB", const([1]), const([1]))
ops(
    "ReverseSequence",
    "3ab",
    Input("a", lambda x: tf.cast(x > 0, tf.int64) + 2),
    seq_dim=0,
    batch_dim=1,
)
ops("Fill", shape("ab"), 2.0, letters="ab")
ops("BroadcastTo", "b1", shape("abc"), letters="ac")
ops("Tile", "a1B", lambda n: [1, n["c"], 2], letters="c")
ops("Slice", "aBc", const([0, 1, 0]), lambda n: [n["a"], -1, -1])
ops("Slice", "A3", const([0, 1]), const([1, 2]))
through("StridedSlice StridedSliceGrad", with_gradient(lambda x: x[:, None, ::-1, ..., 0]), "aBcD")
through("StridedSlice", lambda x: x[0 : tf.shape(x)[0], :1, ::2], "aBC")
through("StridedSlice", lambda x: (x[0], x[:1, None]), "ab")
through("StridedSlice", lambda x: (x[-1], x[0:], x[None, :1], x[:1:2], x[1:1]), "A2")

# Reductions.
ops("Sum Mean Max Min Prod", "abc", const([0, -1]))
ops("Sum Mean Max", "ab", 0, keep_dims=True)
ops("Sum Max Min", ints("ab"), 0)
ops("Mean", ints("Ab"), 0)
ops("All Any", bools("ab"), 0)
through("Mean", lambda x: tf.nn.moments(x, [0, 2]), "abc")
through("Sum", with_gradient(tf.multiply), "a1c", "bc")
ops("L2Loss", "ab")
ops("ArgMax ArgMin Cumprod Cumsum CumulativeLogsumexp", "aB", -1)

# Matrices.
ops("MatMul", "ab", "bc")
ops("MatMul", "ba", "cb", transpose_a=True, transpose_b=True)
ops("BatchMatMulV2", "d1ab", "ecb", adj_y=True)
ops("BatchMatMulV3", "dba", "bc", Tout=tf.float32, adj_x=True)
ops("Einsum", ("abc", "1cd"), equation="...ij,...jk->...ki")
ops("Einsum", ("AAb",), equation="iij->i")
ops("MatrixBandPart", "aBC", 0, -1)
ops("Cholesky MatrixDeterminant MatrixInverse", invertible("a22"))
ops("MatrixSolve MatrixTriangularSolve", invertible("a22"), "a2b")
ops("MatrixDiagPartV3", "aBC", 0, 0.0)
ops("MatrixDiagV3", "aB", 0, -1, -1, 0.0)
ops("MatrixSetDiagV3", "aBB", "aB", 0)

# Indices.
ops("GatherV2", "a2b", bits("cd"), 1)
ops("GatherV2", "ab2", bits("ac"), -1, batch_dims=1)
ops("GatherV2", "Ab", const([0, 0]), 0)
ops("GatherNd", "22b", bits("a2"))
ops("ScatterNd", bits("a1"), "a3", const([2, 3]))
ops("UnsortedSegmentSum", "abc", bits("ab"), 2)
ops("DenseBincount", ints("aB"), 8, "aB")
ops("DenseBincount", ints("aB"), 8, const([], np.float32), binary_output=True)
ops("DenseBincount Bincount", ints("a"), 8, "a")
ops("DenseBincount Bincount", ints("a"), 8, const([], np.int32))
ops("DenseBincount", ints("A"), 8, const([], np.int32), binary_output=True)
ops("OneHot", bits("ab"), 3, 1.0, 0.0, axis=1)
ops("TopKV2", "aB", 1)
ops("InTopKV2", "a3", bits("a"), 2)
ops("LowerBound UpperBound", Input("a3", lambda x: tf.cumsum(tf.abs(x), 1)), "ab")

# Networks.
_FLAT = {"strides": [1, 1, 1, 1], "padding": "SAME"}
_DEEP = {"strides": [1, 1, 1, 1, 1], "padding": "SAME"}
_SIZE = const([3, 4])
ops("Conv2D DepthwiseConv2dNative", "aB21", "2212", **_FLAT)
ops(
    "Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput", shape("aB21"), "2212", "aB22", **_FLAT
)
ops(
    "Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter",
    *("aB21", shape("2212"), "aB22"),
    **_FLAT,
)
ops("Conv3D", "a2221", "21212", **_DEEP)
ops("Conv3DBackpropInputV2", shape("a2221"), "21212", "a2222", **_DEEP)
ops("Conv3DBackpropFilterV2", "a2221", shape("21212"), "a2222", **_DEEP)
through("AvgPool AvgPoolGrad", with_gradient(lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME")), "aB22")
through(
    "MaxPool MaxPoolGrad",
    with_gradient(lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME")),
    untied("a322"),
)
ops("MaxPoolGradGrad", "a112", "a112", "a112", ksize=[1, 1, 1, 1], **_FLAT)
through(
    "AvgPool3D AvgPool3DGrad MaxPool3D MaxPool3DGrad",
    with_gradient(lambda x: tf.nn.avg_pool3d(x, 2, 1, "SAME") + tf.nn.max_pool3d(x, 2, 1, "SAME")),
    untied("a2221"),
)
through(
    "SpaceToBatchND BatchToSpaceND",
    with_gradient(lambda x, w: tf.nn.convolution(x, w, padding="SAME", dilations=2)),
    *("a431", "2212"),
)
ops("SpaceToBatchND", "a4C", const([2]), const([[1, 1]]))
through(
    "BatchToSpaceND", lambda x: tf.batch_to_space(tf.reshape(x, [-1, 1, 2]), [2], [[0, 0]]), "A4"
)
ops("DepthToSpace SpaceToDepth", "a224", block_size=2)
ops("ExtractImagePatches", "aB21", ksizes=[1, 2, 2, 1], rates=[1, 1, 1, 1], **_FLAT)
for _method, _kinds in {
    "bicubic": "ResizeBicubic ResizeBicubicGrad",
    "bilinear": "ResizeBilinear ResizeBilinearGrad",
    "nearest": "ResizeNearestNeighbor ResizeNearestNeighborGrad",
    "lanczos3": "ScaleAndTranslate ScaleAndTranslateGrad",
}.items():
    through(_kinds, with_gradient(lambda x, way=_method: tf.image.resize(x, _SIZE, way)), "a221")
ops("ResizeArea", "aB21", _SIZE)
through("LRN LRNGrad", with_gradient(tf.nn.local_response_normalization), "a12C")
ops("AdjustContrastv2 AdjustHue AdjustSaturation", positive("aB23"), 0.3)
ops("HSVToRGB RGBToHSV", Input("ab3", tf.sigmoid))
ops("ImageProjectiveTransformV3", "a331", "a8", _SIZE, 0.0, interpolation="BILINEAR")
ops("ImageProjectiveTransformV3", "a331", "18", _SIZE, 0.0, interpolation="BILINEAR")
ops("BiasAddGrad", "abc")
ops("BiasAddGrad", "abc", data_format="NCHW")
ops("Softmax LogSoftmax", "aB")
ops("SoftmaxCrossEntropyWithLogits", "aB", "aB")
ops("SparseSoftmaxCrossEntropyWithLogits", "a3", bits("a"))
through(
    "FusedBatchNormV3 FusedBatchNormGradV3",
    with_gradient(lambda x, a, b: tf.compat.v1.nn.fused_batch_norm(x, a, b)[0]),
    *("ab23", "3", "3"),
)

# Draws. The numbers of those without a seed can only be checked for their range.
_STREAM = const([7], np.uint64), const([2**64 - 2, 5], np.uint64), 1
ops(
    "StatelessRandomNormalV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2",
    *(shape("aB"), *_STREAM),
    letters="aB",
)
ops("StatelessRandomUniformIntV2", shape("1a3"), *_STREAM, 0, 99, letters="a")
through(
    "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal",
    lambda x: [
        tf.abs(tf.cast(draw(tf.shape(x)), x.dtype) + x) < 99
        for draw in (
            tf.random.normal,
            tf.random.uniform,
            lambda shape: tf.random.uniform(shape, 0, 9, tf.int32),
            tf.random.truncated_normal,
        )
    ],
    "a3",
)


# Containers.
def _lists(x, y):
    ops, dtype, item = tf.raw_ops, {"element_dtype": tf.float32}, {"element_shape": tf.shape(x)}
    pushed = ops.EmptyTensorList(max_num_elements=-1, **dtype, **item)
    for tensor in (x, y):
        pushed = ops.TensorListPushBack(input_handle=pushed, tensor=tensor)
    rest, last = ops.TensorListPopBack(input_handle=pushed, **dtype, **item)
    longer = ops.TensorListResize(input_handle=rest, size=2)
    reserved = ops.TensorListReserve(num_elements=3, **dtype, **item)
    filled = ops.TensorListScatterIntoExistingList(
        input_handle=ops.TensorListSetItem(input_handle=reserved, index=0, item=x),
        tensor=y[None],
        indices=[2],
    )
    unstacked = ops.TensorListFromTensor(tensor=tf.stack([x, y]), **item)
    added = ops.AddN(inputs=[unstacked, pushed, ops.ZerosLike(x=pushed)])
    return (
        last,
        ops.TensorListStack(input_handle=longer, **dtype, **item),
        ops.TensorListGather(input_handle=filled, indices=[2, 1, 0], **dtype, **item),
        ops.TensorListGetItem(input_handle=added, index=1, **dtype, **item),
        ops.TensorListLength(input_handle=filled),
        ops.TensorListElementShape(input_handle=filled, shape_type=tf.int32),
    )


def _optionals(x):
    some = tf.experimental.Optional.from_value(x)
    return some.get_value(), some.has_value(), some.empty(some.element_spec).has_value()


through(
    """EmptyTensorList TensorListElementShape TensorListFromTensor TensorListGather
    TensorListGetItem TensorListLength TensorListPopBack TensorListPushBack TensorListReserve
    TensorListResize TensorListScatterIntoExistingList TensorListSetItem TensorListStack""",
    *(_lists, "ab", "ab"),
)
through("OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone", _optionals, "ab")


# Control flow and state. `test_control` and `test_state` go further.
def _control(x, first):
    def doubled(x):
        return first(x) * 2

    sign = tf.reduce_sum(x) > 0
    return (
        tf.cond(sign, lambda: doubled(x), lambda: x),
        tf.switch_case(tf.cast(sign, tf.int32), [lambda: x, lambda: doubled(x)]),
        tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, doubled(x)), (0, x))[1],
        tf.function(doubled, autograph=False)(x),
    )


def _asserted(x):
    with tf.control_dependencies([tf.raw_ops.Assert(condition=True, data=[x]), tf.no_op()]):
        return tf.identity(x)


def _variable(variable, x, indices):
    variable.assign([1.0, 2.0])
    variable.assign_add(tf.reduce_sum(x, 0))
    variable.assign_sub(tf.reduce_max(x, 0))
    found = tf.raw_ops.ResourceGather(resource=variable.handle, indices=indices, dtype=x.dtype)
    return variable * x, found


through(
    "StatelessCase StatelessIf StatelessWhile PartitionedCall",
    lambda x: _control(x, tf.sin),
    "ab",
)
through("Assert Case If NoOp StatefulPartitionedCall While", lambda x: _control(x, _asserted), "a2")
through("FakeParam", lambda x: tf.size(tf.raw_ops.FakeParam(dtype=x.dtype, shape=[2])), "a")
through(
    "AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceGather",
    *(_variable, lambda n: n["variable"], "a2", bits("ab")),
)
through("LookupTableFindV2", lambda table, x: table.lookup(x), lambda n: n["table"], ints("ab"))
