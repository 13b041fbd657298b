"""A replica's place in the batch, and the arithmetic between its lengths and the whole batch's."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.sizes import Dim


@dataclasses.dataclass(frozen=True)
class Share:
    """Each field is an int where it is known and equal on all replicas, or else an int32 tensor.

    A replica with no rows computes on a borrowed one, since many kernels fail on none. What comes
    of that row is dropped wherever replicas combine their values.

    Attributes:
        total: The rows of the whole batch.
        rows: The rows that this replica answers for.
        held: The rows that it computes on: `rows`, or one if that is zero. It is one even if the
            whole batch has no rows, though there is none to borrow.
        start: The position of its first row in the batch.
        index: Its number, from 0 to `replicas` - 1.
        replicas: How many replicas there are, on all workers.
    """

    total: Any
    rows: Any
    held: Any
    start: Any
    index: Any
    replicas: int

    @property
    def batch_dim(self) -> Dim:
        return self.total if isinstance(self.total, int) else sizes.ROWS

    def divides(self, dim: Dim, blocks: int = 1) -> bool:
        """Whether an axis of this length certainly has equally many entries for each row."""
        dim = dim if blocks == 1 else sizes.divided(dim, blocks)
        return dim != 0 and sizes.divided(dim, self.batch_dim) is not None

    def static_length(self, dim: Dim) -> int | None:
        """How long this replica's part of a split axis is, if that is known."""
        each = sizes.divided(dim, self.batch_dim)
        return each * self.held if isinstance(each, int) and isinstance(self.held, int) else None

    def own_shape(self, shape: Any, axis: int) -> Any:
        """The shape of this replica's part, given the whole tensor's. A -1 stays as it is."""
        return rescaled(shape, axis, self.total, self.held)

    def whole_shape(self, shape: Any, axis: int) -> Any:
        """The opposite of `own_shape`."""
        return rescaled(shape, axis, self.held, self.total)

    def unless_borrowed(self, tensor: Any, neutral: Any = None) -> Any:
        """`tensor`, or zeros or `neutral` on a replica with a borrowed row. A NaN goes too."""
        if self.rows is self.held:
            return tensor
        blank = tf.zeros_like(tensor) if neutral is None else tf.fill(tf.shape(tensor), neutral)
        return tf.raw_ops.Select(
            condition=self.rows >= tf.minimum(self.total, 1), x=tensor, y=blank
        )

    def on_first_row(self, tensor: Any) -> Any:
        """`tensor` on the replica that answers for the batch's first row, and zeros elsewhere."""
        is_first = tf.equal(self.start, 0) & (self.rows > 0)
        return tf.raw_ops.Select(condition=is_first, x=tensor, y=tf.zeros_like(tensor))

    def on_first(self, tensor: Any) -> Any:
        """`tensor` on the first replica, and zeros on the others."""
        return tf.raw_ops.Select(
            condition=tf.equal(self.index, 0), x=tensor, y=tf.zeros_like(tensor)
        )


def rescaled(shape: Any, axis: int, old: Any, new: Any) -> Any:
    """A shape with the length of `axis` divided by `old` and multiplied by `new`."""
    known = tf.get_static_value(shape) if shape.op.type == "Const" else None
    if known is not None and (known.ndim == 0 or known.size == 0 or known[axis] < 0):
        return shape
    if known is not None and isinstance(old, int) and isinstance(new, int):
        known = known.copy()
        known[axis] = known[axis] // old * new
        return tf.constant(known)
    if shape.shape.rank == 1 and shape.shape[0] is not None:
        chosen = tf.constant([at == axis for at in range(shape.shape[0])], tf.bool)
    else:  # A list's element shape can be a plain -1.
        chosen = tf.equal(tf.reshape(tf.range(tf.size(shape)), tf.shape(shape)), axis)
    scaled = shape // tf.cast(tf.maximum(old, 1), shape.dtype) * tf.cast(new, shape.dtype)
    return tf.where(chosen & (shape >= 0), scaled, shape)
