"""Collectives take only a few dtypes. The others travel as a wider one, and lose nothing."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf


def carrier(dtype: tf.DType, device_type: str, *, summed: bool = False) -> tf.DType:
    """The dtype in which a collective on such a device carries values of `dtype`.

    Args:
        dtype: The values' own. Those of a complex dtype travel as pairs of real numbers.
        device_type: Such as "GPU".
        summed: Whether the collective adds the values up, or only moves them.

    Raises:
        TypeError: No collective can carry or sum such values.
    """
    if dtype.is_integer or (dtype.is_bool and not summed):
        fits_int32 = dtype == tf.int32 or dtype.size < 4
        return tf.int32 if fits_int32 and device_type == "CPU" else tf.int64
    if dtype == tf.bfloat16:
        return dtype if summed and device_type == "CPU" else tf.float32
    if dtype.is_floating or dtype.is_complex:
        return dtype.real_dtype
    verb = "sum" if summed else "exchange"
    raise TypeError(f"Replicas cannot {verb} {dtype.name} values. Convert them to numbers first.")


def through_collective(
    collective: Callable[[tf.Tensor], tf.Tensor],
    value: tf.Tensor,
    device: str,
    *,
    summed: bool = False,
) -> tf.Tensor:
    """`collective(value)`, for any dtype that has a carrier.

    A complex value reaches `collective` with a last axis of length 2, which it must keep.
    """
    dtype = value.dtype.base_dtype
    wide = carrier(dtype, tf.DeviceSpec.from_string(device).device_type, summed=summed)
    if dtype.is_complex:
        pairs = collective(tf.stack([tf.math.real(value), tf.math.imag(value)], axis=-1))
        return tf.complex(pairs[..., 0], pairs[..., 1])
    return tf.cast(collective(tf.cast(value, wide)), dtype)
