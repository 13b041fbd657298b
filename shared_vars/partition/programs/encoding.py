"""Packs tensors of any dtype into the few vectors of floats that devices or workers add up.

An all-reduce costs a launch, and between workers milliseconds, however small it is. So integers do
not get one of their own. They travel as digits, which floats add exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_BUCKET = 4 << 20  # Elements. A bucket can leave while later ones are still being computed.
SMALL = 1 << 14  # So many elements may as well join a vector of float64.


def can_add(tensor: Any) -> bool:
    """Whether `summed` takes such a tensor from workers that may disagree about its shape."""
    return tensor.shape.is_fully_defined() and tensor.dtype != tf.string


def is_small(tensor: Any) -> bool:
    """Whether `summed` takes it, and it may as well travel with others."""
    return can_add(tensor) and tensor.shape.num_elements() < SMALL


def summed(tensors: Sequence[Any], all_reduce: Callable[[Any], Any], terms: int) -> list[Any]:
    """Each tensor's sum. `all_reduce` gives the sum of so many `terms` for one vector of floats."""
    bits = 16 if terms <= 256 else 8  # float32 holds the sum of so many digits.
    vectors = [_encoded(x, bits) for x in tensors]
    sizes = [x.shape[0] or SMALL for x in vectors]
    narrow = [at for at, x in enumerate(vectors) if x.dtype != tf.float64]
    wide = [at for at, x in enumerate(vectors) if x.dtype == tf.float64]
    if wide and sum(sizes[at] for at in narrow) < SMALL:
        wide, narrow = wide + narrow, []
    sums: dict[int, Any] = {}
    for group, dtype in ((wide, tf.float64), (narrow, tf.float32)):
        for bucket in _buckets(group, sizes):
            parts = [tf.cast(vectors[at], dtype) for at in bucket]
            total = all_reduce(tf.concat(parts, 0))
            lengths = [tf.size(x) if x.shape[0] is None else x.shape[0] for x in parts]
            sums.update(zip(bucket, tf.split(total, lengths, num=len(parts))))
    return [_decoded(sums[at], x, bits) for at, x in enumerate(tensors)]


def _buckets(indices: list[int], sizes: list[int]) -> list[list[int]]:
    buckets: list[list[int]] = []
    filled = math.inf
    for at in indices:
        if filled >= _BUCKET and (not buckets or sizes[at] >= SMALL):
            buckets.append([])
            filled = 0
        buckets[-1].append(at)
        filled += sizes[at]
    return buckets


def _places(dtype: tf.DType, bits: int) -> Any:
    return tf.range(0, 8 * dtype.size, bits, dtype=tf.int64)


def _encoded(tensor: Any, bits: int) -> Any:
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1)
    elif tensor.dtype.is_integer:
        shifted = tf.bitwise.right_shift(
            tf.cast(tensor, tf.int64)[..., None], _places(tensor.dtype, bits)
        )
        tensor = tf.bitwise.bitwise_and(shifted, (1 << bits) - 1)
    return tf.reshape(tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32), [-1])


def _decoded(vector: Any, like: Any, bits: int) -> Any:
    dtype = like.dtype
    if dtype.is_complex:
        pairs = tf.cast(tf.reshape(vector, [-1, 2]), dtype.real_dtype)
        vector = tf.complex(pairs[:, 0], pairs[:, 1])
    elif dtype.is_integer:
        places = _places(dtype, bits)
        digits = tf.reshape(tf.cast(vector, tf.int64), [-1, places.shape[0]])
        vector = tf.reduce_sum(tf.bitwise.left_shift(digits, places), 1)
    result = tf.reshape(tf.cast(vector, dtype), tf.shape(like))
    result.set_shape(like.shape)
    return result


def as_bytes(tensor: Any) -> Any:
    with tf.device("CPU:0"):
        return tf.io.decode_raw(tf.io.serialize_tensor(tensor), tf.uint8)


def from_bytes(vector: Any, dtype: tf.DType, rank: int | None) -> Any:
    with tf.device("CPU:0"):
        characters = tf.gather([bytes([x]) for x in range(256)], tf.cast(vector, tf.int32))
        tensor = tf.io.parse_tensor(tf.strings.reduce_join(characters), dtype)
    tensor.set_shape(None if rank is None else [None] * rank)
    return tensor
