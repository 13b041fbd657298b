"""Convolutions, pooling, normalization, losses and recurrent kernels."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.signatures import NOTES, RULES, Signature, letters, rule

# Each op takes these inputs. "b" has a row for each row of the batch, first; "s" is the shape of
# such a tensor; and "-" is anything else. The result has the batch's rows too.
_BY_ROW = {
    "b": """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches
        MaxPool MaxPool3D ResizeBicubic ResizeBilinear ResizeNearestNeighbor
        ResizeNearestNeighborGrad ScaleAndTranslate SpaceToDepth LRN ResizeArea""",
    "bb": "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad",
    "bbb": "LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad",
    "sb": "AvgPool3DGrad AvgPoolGrad",
    "s-b": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
}


def _by_row(pattern: str) -> Any:
    def signature(node: Node) -> Signature | None:
        rank = node.rank(pattern.index("b"))
        labels = "a" + "." * (rank - 1)
        inputs = [labels if kind == "b" else "" for kind in pattern]
        if pattern[0] != "s":
            return Signature(inputs, [labels])
        dims = node.entries(0)
        return (
            Signature(inputs, [labels], shapes={0: labels}, dims=dims)
            if len(dims) == rank
            else None
        )

    return signature


RULES.update({kind: _by_row(x) for x, kinds in _BY_ROW.items() for kind in kinds.split()})


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(node: Node) -> Signature:
    labels = "a" + "." * (node.rank(0) - 1)
    return Signature([labels, "", labels], ["." * len(labels)], "a", dims=node.entries(1))


@rule("ImageProjectiveTransformV3")
def _transform(node: Node) -> Signature:
    return Signature(
        ["a..D", "a."],
        ["a..D"],
        broadcasts=True,
        dims=[node.dims(0)[0], None, None, node.dims(0)[3]],
    )


@rule("AdjustContrastv2 AdjustHue AdjustSaturation")
def _adjust_image(node: Node) -> Signature:
    labels = letters(node.rank(0) - 3) + "XYZ"
    return Signature([labels], [labels])


@rule("BiasAddGrad")
def _bias_gradient(node: Node) -> Signature:
    labels = letters(node.rank(0))
    channels = labels[1 if node.attr("data_format") == b"NCHW" else -1]
    return Signature([labels], [channels], labels.replace(channels, ""))


@rule("HSVToRGB LogSoftmax RGBToHSV Softmax")
def _along_last_axis(node: Node) -> Signature:
    labels = letters(node.rank(0) - 1) + "Z"
    return Signature([labels], [labels])


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(node: Node) -> Signature:
    return Signature(["aZ", "a"], ["a", "aZ"])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> Signature | None:
    is_plain = node.rank(0) == node.rank(1) == 2
    return Signature(["aZ", "aZ"], ["a", "aZ"], broadcasts=True) if is_plain else None


def _channel_axes(node: Node) -> tuple[list[int], list[int]]:
    """The axes that a fused normalization reduces, and the shape that lines a vector up."""
    rank = len(node.attr("data_format"))
    channels = node.attr("data_format").index(b"C")
    shape = [-1 if axis == channels else 1 for axis in range(rank)]
    return [axis for axis in range(rank) if axis != channels], shape


@rule("FusedBatchNormV3")
def _fused_normalization(node: Node) -> list[Value]:
    """It is spelt out. The first two reserved outputs hold the moments, for the next rule."""
    axes, shape = _channel_axes(node)

    def normalize(given: Any, scale: Any, offset: Any, old_mean: Any, old_variance: Any) -> Any:
        x = tf.cast(given, scale.dtype)
        mean, variance, new = old_mean, old_variance, [old_mean, old_variance]
        if node.attr("is_training"):
            mean, variance = tf.nn.moments(x, axes)
            count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
            new = [mean, variance * count / tf.maximum(count - 1, 1)]
            rate = node.attr("exponential_avg_factor")
            if rate != 1:
                new = [(1 - rate) * a + rate * b for a, b in zip([old_mean, old_variance], new)]
        factor = tf.math.rsqrt(variance + node.attr("epsilon")) * scale
        y = (x - tf.reshape(mean, shape)) * tf.reshape(factor, shape) + tf.reshape(offset, shape)
        return tf.cast(y, given.dtype), *new, mean, variance, tf.zeros([], x.dtype)

    return node.expand(normalize)


@rule("FusedBatchNormGradV3")
def _fused_normalization_gradient(node: Node) -> list[Value]:
    axes, shape = _channel_axes(node)

    def gradients(dy: Any, given: Any, scale: Any, mean: Any, variance: Any, _: Any) -> Any:
        dy, x = tf.cast(dy, scale.dtype), tf.cast(given, scale.dtype)
        inverse = tf.math.rsqrt(variance + node.attr("epsilon"))
        normalized = (x - tf.reshape(mean, shape)) * tf.reshape(inverse, shape)
        d_offset, d_scale = tf.reduce_sum(dy, axes), tf.reduce_sum(dy * normalized, axes)
        if node.attr("is_training"):
            count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
            dy -= tf.reshape(d_offset / count, shape) + normalized * tf.reshape(
                d_scale / count, shape
            )
        dx, unused = dy * tf.reshape(scale * inverse, shape), tf.zeros([0], x.dtype)
        return tf.cast(dx, given.dtype), d_scale, d_offset, unused, unused

    return node.expand(gradients)


@rule("CudnnRNN CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV3")
def _recurrent(node: Node) -> Signature | None:
    """The kernel's own dropout draws by position, so with it the kernel runs whole."""
    if node.attr("dropout") or not node.program.options.split_containers:
        return None
    has_lengths = node.op.type.endswith("V3")
    steps = "a.." if has_lengths and not node.attr("time_major") else ".a."
    cell = steps if node.attr("rnn_mode") == b"lstm" else ""
    inputs = [steps, steps, cell, "", *["a"] * has_lengths]
    notes = [NOTES] * (1 + has_lengths)
    last_cell = cell or NOTES  # The other cells leave it unset.
    if "Backprop" not in node.op.type:
        return Signature(inputs, [steps, steps, last_cell, *notes])
    results = [steps, steps, last_cell]
    return Signature([*inputs, *results, steps, steps, cell, *notes], [*results, "."], "a")
