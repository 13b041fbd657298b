"""One or more cases for each type of op that has a rule. `test_rules` runs them.

An input is written as a character for each axis. Each letter in turn is given the batch's rows. The
op must then need no gather if the letter is small, and must only be right if it is a capital. A
digit is a fixed length. Any other input is a constant, or a function of the letters' lengths.
"""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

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


def _hidden(numbers):
    """Integers that only show when the step runs."""
    return tf.cast(tf.abs(tf.constant(numbers, tf.float32)), tf.int32)


# Elementwise.
ops(
    """Abs Acos Asin Asinh AsString Atan Atanh BesselI0e BesselI1e Ceil Cos Cosh Digamma Elu Erf
    Erfc Erfinv Exp Expm1 Floor IsFinite IsInf IsNan LeakyRelu Lgamma Log1p Ndtri Neg Reciprocal
    Relu Relu6 Rint Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Square Tan Tanh OnesLike
    ZerosLike Identity PreventGradient Snapshot StopGradient""",
    "a3",
)
ops(
    "BesselI0 BesselI1 BesselJ0 BesselJ1 Dawsn FresnelCos FresnelSin Inv FakeQuantWithMinMaxArgs",
    "a3",
)
ops(
    "Acosh BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Expint Log Rsqrt Spence Sqrt",
    positive("a3"),
)
ops("ApproximateEqual FakeQuantWithMinMaxArgsGradient InvGrad Mod NextAfter", "a3", "a3")
ops("IgammaGradA RandomGammaGrad Zeta", positive("a3"), positive("a1"))
ops("Polygamma", 2.0, positive("a3"))
ops("Betainc", positive("a3"), 2.0, Input("a3", tf.sigmoid))
for _kinds, _fn, _low in [
    ("FakeQuantWithMinMaxVars", tf.quantization.fake_quant_with_min_max_vars, -1.0),
    (
        "FakeQuantWithMinMaxVarsPerChannel",
        tf.quantization.fake_quant_with_min_max_vars_per_channel,
        [-1.0, -0.5, -2.0],
    ),
]:
    through(
        f"{_kinds} {_kinds}Gradient",
        with_gradient(lambda x, low, fn=_fn: fn(x, low, -low)),
        *("a3", lambda n, low=_low: tf.constant(low)),
    )
ops("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", "ab", -1.0, 1.0, range_given=True)
ops("QuantizeAndDequantizeV3", "ab", -1.0, 1.0, 4)
ops("QuantizeAndDequantizeV2", "A3", -1.0, 1.0)
ops("QuantizeAndDequantizeV4Grad", "ab", "ab", -1.0, 1.0)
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
ops("TruncateMod", ints("a3"), 2)
ops("Invert PopulationCount UnicodeScript", ints("a3"))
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
ops("Bitcast", "a3", type=tf.uint8)
ops("Bitcast", "a2", type=tf.int64)
ops("EnsureShape PlaceholderWithDefault", "a3", shape=[None, 3])
ops("CheckNumerics CheckNumericsV2", "ab", message="")
ops("StringLength StringLower StringStrip StringToNumber StringUpper", strings("a3"))
ops("StaticRegexReplace", strings("a3"), pattern="0+", rewrite="x")
ops("StaticRegexFullMatch", strings("a3"), pattern=".*5.*")
ops("StringJoin", (strings("a3"), b"-", strings("a3")))
ops("RegexFullMatch", strings("a3"), b".*5.*")
ops("RegexReplace", strings("a3"), b"0+", b"x")
ops("Substr", strings("a3"), ints("a3"), ints("a3"))
ops("UnicodeTranscode", strings("a3"), input_encoding="UTF-8", output_encoding="UTF-16-BE")
through(
    "DecodeBase64 EncodeBase64",
    lambda x: tf.io.decode_base64(tf.io.encode_base64(x)),
    strings("a3"),
)
ops("StringToHashBucket StringToHashBucketFast", strings("a3"), num_buckets=99)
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
ops("ConjugateTranspose", complexes("ab"), const([1, 0]))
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
ops("Empty", shape("ab"), dtype=tf.float32, init=True, letters="ab")
ops("BroadcastTo", "b1", shape("abc"), letters="ac")
ops("Tile", "a1B", lambda n: [1, n["c"], 2], letters="c")
ops("Slice", "aBc", const([0, 1, 0]), lambda n: [n["a"], -1, -1])
ops("Slice", "A3", const([0, 1]), const([1, 2]))
through("Slice", lambda x: tf.slice(x, _hidden([0, 1]), [tf.shape(x)[0], 2]), "a3")
through(
    "XlaDynamicSlice", lambda x: xla.dynamic_slice(x, _hidden([1, 1]), [tf.shape(x)[0], 2]), "a3"
)
through(
    "XlaDynamicUpdateSlice", lambda x, y: xla.dynamic_update_slice(x, y, [1, 1, 0]), "a3b", "a1b"
)
through("XlaDynamicUpdateSlice", lambda x, y: xla.dynamic_update_slice(x, y, [1, 0]), "A3", "13")
ops("TensorStridedSliceUpdate", "a3b", *map(const, ([0, 1], [0, 2], [1, 1])), "a1b", end_mask=1)
ops("TensorStridedSliceUpdate", "A3", *map(const, ([0], [1], [1])), "3", shrink_axis_mask=1)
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
ops("EuclideanNorm", "abc", const([0, -1]))
ops("ReduceJoin", strings("aB"), -1)
ops("HistogramFixedWidth", "ab", const([-1, 1], np.float32), 4)
ops("ArgMax ArgMin Cumprod Cumsum CumulativeLogsumexp", "aB", -1)

# Matrices.
ops("MatMul", "ab", "bc")
ops("MatMul", "ba", "cb", transpose_a=True, transpose_b=True)
ops("BatchMatMulV2", "d1ab", "ecb", adj_y=True)
ops("BatchMatMulV3", "dba", "bc", Tout=tf.float32, adj_x=True)
ops("Einsum", ("abc", "1cd"), equation="...ij,...jk->...ki")
ops("Einsum", ("AAb",), equation="iij->i")
ops("MatrixBandPart", "aBC", 0, -1)
ops("BatchMatMul", "dab", "dbc")
ops(
    """Cholesky MatrixInverse MatrixSquareRoot MatrixDeterminant LogMatrixDeterminant Lu Qr Svd
    SelfAdjointEigV2""",
    invertible("a22"),
)
ops("Eig", invertible("a22"), Tout=tf.complex64)
ops("MatrixLogarithm", Input("a22", lambda x: tf.complex(x + 5 * tf.eye(2), x)))
through("Svd", lambda x: tf.linalg.svd(x, compute_uv=False), "aB2")
through("SelfAdjointEigV2", tf.linalg.eigvalsh, invertible("a22"))
ops("BandedTriangularSolve MatrixSolve MatrixTriangularSolve", invertible("a22"), "a2b")
ops("MatrixTriangularSolve", invertible("a22"), "23")
ops("MatrixSolveLs", invertible("a22"), "a2B", const(0.5, np.float64))
ops("TridiagonalSolve", Input("a32", lambda x: x + 9 * tf.one_hot([-1, 0, -1], 1)), "a2B")
ops("TridiagonalMatMul", "a12", "a12", "a12", "a2B")
ops("Cross", "a3", "a3")
ops("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D", complexes("aB24"))
for _rank, _kind in enumerate(["RFFT", "RFFT2D", "RFFT3D"], 1):
    ops(_kind, "a224", const([2, 2, 4][-_rank:]))
    ops("I" + _kind, complexes("a223"), const([2, 2, 4][-_rank:]))
through("RFFT", lambda x: tf.signal.stft(x, 4, 2, pad_end=True), "a9")
ops("Mfcc", positive("a29"), 16000, filterbank_channel_count=3, dct_coefficient_count=2)
ops("MatrixDiag MatrixDiagPart", "aBC")
ops("MatrixSetDiag", "aBB", "aB")
ops("MatrixDiagPartV2", "A33", const([-1, 1]), 0.0)
ops("MatrixDiagPartV2 MatrixDiagPartV3", "aBC", 0, 0.0)
ops("MatrixDiagV2 MatrixDiagV3", "aB", 0, -1, -1, 0.0)
ops("MatrixSetDiagV2 MatrixSetDiagV3", "aBB", "aB", 0)

# Indices.
ops("GatherV2", "a2b", bits("cd"), 1)
ops("GatherV2", "ab2", bits("ac"), -1, batch_dims=1)
ops("GatherV2", "Ab", const([0, 0]), 0)
ops("GatherNd", "22b", bits("a2"))
ops("ScatterNd", bits("a1"), "a3", const([2, 3]))
ops("GatherNd", "22b", const([1, 0]))
ops("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub", "23", bits("a1"), "a3")
ops("TensorScatterUpdate", "2a", bits("B1"), "Ba")
ops("TensorScatterUpdate", "A3", const([[0]]), "13")
ops(
    "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd",
    "abc",
    bits("ab"),
    3,
)
ops("UnravelIndex", bits("a"), const([2, 2]))
ops("DenseBincount", ints("aB"), 8, "aB")
ops("DenseBincount", ints("aB"), 8, const([], np.float32), binary_output=True)
ops("DenseBincount Bincount", ints("a"), 8, "a")
ops("DenseBincount Bincount", ints("a"), 8, const([], np.int32))
ops("DenseBincount", ints("A"), 8, const([], np.int32), binary_output=True)
ops("OneHot", bits("ab"), 3, 1.0, 0.0, axis=1)
ops("NthElement TopKV2", "aB", 0)
ops("TopKV2", "aB", 1)
ops("IsotonicRegression", "aB")
ops("InTopK", "a3", bits("a"), k=2)
ops("InTopKV2", "a3", bits("a"), 2)
ops("LowerBound UpperBound", Input("a3", lambda x: tf.cumsum(tf.abs(x), 1)), "ab")


# Indices that name their own row, in the ways that people write them, and some that only seem to.
def _rows(x):
    return tf.range(tf.shape(x)[0])


def _beside(rows, at):
    return tf.stack([rows, at], -1)


def _at_own_rows(x, indices, y):
    change = tf.tensor_scatter_nd_update, tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_max
    scattered = tf.scatter_nd(indices, y, tf.shape(x, indices.dtype))
    return tf.gather_nd(x, indices), scattered, *(fn(x, indices, y) for fn in change)


for _axes, _indices in [
    ("a", lambda at: _beside(_rows(at), at)),
    ("a", lambda at: tf.cast(tf.transpose([_rows(at), at]), tf.int64)),
    ("a", lambda at: tf.concat([_rows(at)[:, None], tf.reshape(at, [-1, 1])], 1)),
    ("a", lambda at: _rows(at)[:, None] * [1, 0] + _beside(tf.zeros_like(at), at)),
    ("A", lambda at: _beside(_rows(at)[::-1], at)),
    ("A", lambda at: _beside(_rows(at) // 2, _rows(at) % 2)),
    ("A", lambda at: _beside(tf.roll(_rows(at), 1, 0), at)),
]:
    through(
        "GatherNd ScatterNd TensorScatterUpdate",
        lambda x, at, y, indices=_indices: _at_own_rows(x, indices(at), y),
        *(_axes + "23", bits(_axes), _axes + "3"),
    )
for _axes, _grid in [
    ("a", lambda x: tf.tile(_rows(x)[:, None], [1, 2])),
    ("a", lambda x: tf.meshgrid(_rows(x), [0, 1], indexing="ij")[0]),
    ("a", lambda x: tf.reshape(tf.repeat(_rows(x), 2), [-1, 2])),
    ("a", lambda x: tf.reshape(tf.range(2 * tf.shape(x)[0]) // 2, [-1, 2])),
    ("A", lambda x: tf.reshape(tf.tile(_rows(x), [2]), [-1, 2])),
]:
    through(
        "GatherNd",
        lambda x, at, grid=_grid: tf.gather_nd(x, _beside(grid(x), at)),
        *(_axes + "2", bits(_axes + "2")),
    )
through("TopKV2 ScatterNd", with_gradient(lambda x: tf.math.top_k(x, 2).values), untied("a23"))
through(
    "UnsortedSegmentSum",
    lambda x, at: with_gradient(lambda x: tf.gather(x, at, batch_dims=2))(x),
    *("a23", bits("a22")),
)
through("GatherNd", lambda x, at: tf.gather_nd(x, _beside(at, _rows(at))), "2a", bits("a"))
for _axes, _images in [
    ("a", lambda x: tf.repeat(_rows(x), 2)),
    ("A", lambda x: tf.tile(_rows(x), [2])),
]:
    through(
        "CropAndResize CropAndResizeGradBoxes CropAndResizeGradImage",
        with_gradient(
            lambda x, boxes, images=_images: tf.image.crop_and_resize(
                x, tf.reshape(tf.sigmoid(boxes), [-1, 4]), images(x), [2, 2]
            )
        ),
        *(_axes + "331", _axes + "8"),
    )


# Sparse tensors, with an entry in each row from `first` on.
def _sparse(x, first=1):
    rows = tf.range(first, tf.shape(x, tf.int64)[0])
    return tf.SparseTensor(
        _beside(rows, rows * 0), tf.cast(rows % 2, tf.int32), [tf.shape(x)[0], 2]
    )


def _ctc(x):
    labels, lengths = _sparse(x, 0), tf.fill(tf.shape(x)[:1], 2)
    return tf.raw_ops.CTCLoss(
        inputs=tf.transpose(x, [1, 0, 2]),
        labels_indices=labels.indices,
        labels_values=labels.values,
        sequence_length=lengths,
    )


def _segment_gradients(x):
    rows = tf.repeat(_rows(x), 2)[1:]
    return [
        getattr(tf.raw_ops, f"SparseSegment{kind}Grad")(
            grad=x, indices=rows % 3, segment_ids=rows, output_dim0=3
        )
        for kind in ("Mean", "SqrtN", "Sum")
    ]


def _crossed(x, y):
    hashed = tf.raw_ops.SparseCrossHashed(
        **dict.fromkeys(["indices", "values", "shapes"], ()),
        **{"dense_inputs": [x, y], "num_buckets": 9, "strong_hash": False, "salt": [1, 2]},
    )
    crosses = tf.sparse.cross([x, y]), tf.sparse.cross_hashed([x, y], 9), tf.SparseTensor(*hashed)
    return [tf.sparse.to_dense(z) for z in crosses], crosses[0].indices, crosses[0].dense_shape


through("CTCLoss", _ctc, "a23")
through(
    "SparseTensorDenseMatMul",
    lambda x: tf.sparse.sparse_dense_matmul(tf.cast(_sparse(x), x.dtype), x, adjoint_a=True),
    "a3",
)
through(
    "SparseSegmentMeanGrad SparseSegmentSqrtNGrad SparseSegmentSumGrad", _segment_gradients, "a3"
)
through(
    "SparseCross SparseCrossHashed SparseCrossV2 SparseToDense",
    _crossed,
    strings("a2"),
    strings("a1"),
)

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
ops("MaxPool3DGradGrad", "a1112", "a1112", "a1112", ksize=[1] * 5, **_DEEP)
ops("MaxPoolV2", "a322", const([1, 2, 2, 1]), const([1] * 4), padding="SAME")
ops("MaxPoolGradV2 MaxPoolGradGradV2", *["a112"] * 3, *[const([1] * 4)] * 2, padding="SAME")


def _pooled(x, counts_rows):
    options = {"ksize": [1, 2, 2, 1], "include_batch_in_index": counts_rows, **_FLAT}
    maxima, positions = tf.raw_ops.MaxPoolWithArgmax(input=x, **options)
    rest = {"input": x, "grad": maxima, "argmax": positions, **options}
    return positions, tf.raw_ops.MaxPoolGradWithArgmax(**rest)


through(
    "MaxPoolWithArgmax MaxPoolGradWithArgmax",
    lambda x: (_pooled(x, False), _pooled(x, True)),
    untied("a322"),
)
through(
    "Dilation2D Dilation2DBackpropFilter Dilation2DBackpropInput",
    with_gradient(lambda x, w: tf.raw_ops.Dilation2D(input=x, filter=w, rates=[1] * 4, **_FLAT)),
    *(untied("a322"), "222"),
)
ops("ExtractVolumePatches", "a2221", ksizes=[1, 2, 2, 1, 1], **_DEEP)
ops(
    "ExtractGlimpse ExtractGlimpseV2",
    "a331",
    const([2, 2]),
    "a2",
    uniform_noise=False,
    noise="zero",
)
ops("DrawBoundingBoxes", "a331", Input("a14", lambda x: tf.sort(tf.sigmoid(x))))
ops("DrawBoundingBoxesV2", "a331", Input("a14", lambda x: tf.sort(tf.sigmoid(x))), "24")
ops("CombinedNonMaxSuppression", "a314", untied("a32"), 2, 3, 0.5, -1.0)
ops("ImageProjectiveTransformV2", "a331", "a8", _SIZE, interpolation="BILINEAR")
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


def _older_normalization(version, x, scale):
    forward, backward = (getattr(tf.raw_ops, f"FusedBatchNorm{x}{version}") for x in ("", "Grad"))
    y, *moments, first, second = forward(x=x, scale=scale, offset=scale, mean=[], variance=[])
    kept = {"reserve_space_1": first, "reserve_space_2": second}
    return y, moments, backward(y_backprop=tf.sin(y), x=x, scale=scale, **kept)[:3]


for _version in ("", "V2"):
    through(
        f"FusedBatchNorm{_version} FusedBatchNormGrad{_version}",
        functools.partial(_older_normalization, _version),
        *("a223", "3"),
    )

# Draws. The numbers of those without a seed can only be checked for their range.
_STREAM = const([7], np.uint64), const([2**64 - 2, 5], np.uint64), 1
ops(
    "StatelessRandomNormalV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2",
    *(shape("aB"), *_STREAM),
    letters="aB",
)
ops("StatelessRandomUniformIntV2", shape("1a3"), *_STREAM, 0, 99, letters="a")
_SEED = const([1, 2])
ops("StatelessMultinomial", "aB", 5, _SEED)
ops("StatelessRandomGammaV2", shape("2a3"), _SEED, positive("a3"))
ops("StatelessRandomGammaV3", shape("a3"), *_STREAM, positive("a3"))
ops("StatelessRandomPoisson", shape("a3"), _SEED, Input("a3", lambda x: x * x * 9), dtype=tf.int32)
ops("StatelessRandomBinomial", shape("a3"), _SEED, 40.0, Input("a3", tf.sigmoid))
through("Multinomial", lambda x: tf.random.categorical(tf.one_hot(x, 2) * 99, 3), bits("a"))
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
