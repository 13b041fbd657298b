"""Mends the sparse and ragged shares of no rows that a short batch leaves to some replicas.

A dataset carries such a tensor as one record a row. With no row there is nothing to take a shape
from, and TensorFlow's decoder fails.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input


def mended(shares: Any) -> Any:
    """The same shares. A dataset that needs no mending is returned as it is."""
    specs = tf.nest.flatten(shares.element_spec)
    if not any(map(_fails_when_empty, specs)):
        return shares

    def mend(*tensors: Any) -> tuple[Any, ...]:
        remaining = iter(tensors)
        mended: list[Any] = []
        for spec in specs:
            own = [next(remaining) for _ in range(distributed_input.tensor_count(spec))]
            mended += [_record(spec, *own)] if _fails_when_empty(spec) else own
        return tuple(mended)

    return distributed_input.map_encoded(shares, tf.autograph.experimental.do_not_convert(mend))


def _fails_when_empty(spec: Any) -> bool:
    if isinstance(spec, tf.RaggedTensorSpec):
        has_dense_rows = (spec.shape.rank or 0) > spec.ragged_rank + 1
        return spec.ragged_rank > 0 and has_dense_rows
    return isinstance(spec, tf.SparseTensorSpec)


def _record(spec: Any, record: Any) -> Any:
    def empty() -> Any:
        return distributed_input.encoded(spec, distributed_input.empty_share(spec))[0]

    return tf.cond(tf.size(record) == 0, empty, lambda: record)
