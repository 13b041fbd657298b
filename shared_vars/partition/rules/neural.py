"""Pooling, normalization and recurrent kernels that need more than an equation."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import indexing
from shared_vars.partition.rules.signatures import RESERVED, Signature, letters, rule


@rule("MaxPoolGradGradWithArgmax MaxPoolGradWithArgmax MaxPoolWithArgmax")
def _pool_with_positions(node: Node) -> Signature:
    """A position may count from the start of the batch, and a replica's kernel from its own."""
    is_forward = len(node.inputs) == 1

    def emit(tensors: list[Any], label: str) -> list[Any]:
        skipped = indexing.first_position(node, tf.size(tensors[0], tf.int64))
        skipped = tf.cast(skipped, node.attr("Targmax"))
        if not is_forward:
            return node.copy([*tensors[:2], tensors[2] - skipped]).outputs
        maxima, positions = node.copy(tensors).outputs
        return [maxima, positions + skipped]

    signature = Signature(["a..Z"] * len(node.inputs), ["a..Z"] * len(node.op.outputs))
    if node.attr("include_batch_in_index"):
        signature.emit, signature.positional = emit, True
    return signature


@rule("BiasAddGrad")
def _bias_gradient(node: Node) -> Signature:
    labels = letters(node.rank(0))
    channels = labels[1 if node.attr("data_format") == b"NCHW" else -1]
    return Signature([labels], [channels], labels.replace(channels, ""))


def _channel_axes(node: Node) -> tuple[list[int], list[int]]:
    """The axes that a fused normalization reduces, and the shape that lines a vector up."""
    rank = len(node.attr("data_format"))
    channels = node.attr("data_format").index(b"C")
    shape = [-1 if axis == channels else 1 for axis in range(rank)]
    return [axis for axis in range(rank) if axis != channels], shape


def _count(x: Any, axes: list[int]) -> Any:
    """How many elements a channel has. The whole batch's may be too many for int32."""
    return tf.cast(tf.reduce_prod(tf.gather(tf.shape(x, tf.int64), axes)), x.dtype)


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _fused_normalization(node: Node) -> list[Value]:
    """It is spelt out. The first two reserved outputs hold the moments, for the next rule."""
    axes, shape = _channel_axes(node)

    def normalize(given: Any, scale: Any, offset: Any, old_mean: Any, old_variance: Any) -> Any:
        x = tf.cast(given, scale.dtype)
        mean, variance, new = old_mean, old_variance, [old_mean, old_variance]
        if node.attr("is_training"):
            mean, variance = tf.nn.moments(x, axes)
            count = _count(x, axes)
            new = [mean, variance * count / tf.maximum(count - 1, 1)]
            rate = node.attr("exponential_avg_factor")
            if rate != 1:
                new = [(1 - rate) * a + rate * b for a, b in zip([old_mean, old_variance], new)]
        factor = tf.math.rsqrt(variance + node.attr("epsilon")) * scale
        y = (x - tf.reshape(mean, shape)) * tf.reshape(factor, shape) + tf.reshape(offset, shape)
        outputs = tf.cast(y, given.dtype), *new, mean, variance, tf.zeros([], x.dtype)
        return outputs[: len(node.op.outputs)]

    return node.expand(normalize)


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def _fused_normalization_gradient(node: Node) -> list[Value]:
    axes, shape = _channel_axes(node)

    def gradients(dy: Any, given: Any, scale: Any, mean: Any, variance: Any, *_: Any) -> Any:
        dy, x = tf.cast(dy, scale.dtype), tf.cast(given, scale.dtype)
        inverse = tf.math.rsqrt(variance + node.attr("epsilon"))
        normalized = (x - tf.reshape(mean, shape)) * tf.reshape(inverse, shape)
        d_offset, d_scale = tf.reduce_sum(dy, axes), tf.reduce_sum(dy * normalized, axes)
        if node.attr("is_training"):
            count = _count(x, axes)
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
    reserved = [RESERVED] * (1 + has_lengths)
    last_cell = cell or RESERVED  # The other cells leave it unset.
    if "Backprop" not in node.op.type:
        return Signature(inputs, [steps, steps, last_cell, *reserved])
    results = [steps, steps, last_cell]
    return Signature([*inputs, *results, steps, steps, cell, *reserved], [*results, "."], "a")
