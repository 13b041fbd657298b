"""Finds out from a function's arguments what the whole batch is, and which rows each replica has.

The arguments hold either each replica's share, as an element of a distributed dataset does, or the
whole batch. With several workers, a dataset deals its rows to each worker's first replica, then to
each second, and so on. Workers that pass whole batches share one if it is the same on all of them.
If not, their batches together are the batch.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import distributed_input
from shared_vars.partition.programs.nodes import CannotPartition

_UNEVEN = (
    "the replicas' shares cannot be joined into one batch, since their shapes differ in more than "
    "the number of rows"
)


class UnevenShares(CannotPartition):
    """The shares are not parts of one batch, as when each is padded to a length of its own."""


class Role(enum.Enum):
    SHARES = "each replica has its own rows"
    DEALT = "it has the batch's rows, which are dealt out"
    WHOLE = "all replicas get all of it"


@dataclasses.dataclass(frozen=True)
class Batch:
    """What is known of the arguments that hold tensors.

    Attributes:
        roles: Each one's role.
        specs: Each one's type, as one device would be given it.
        counts: The rows of each replica on all workers, in the batch's order. It is a tuple, a
            tensor, or None if they are yet to be counted.
        repeated: Whether all workers have passed the same whole batch. It may be a tensor.
    """

    roles: tuple[Role, ...]
    specs: tuple[Any, ...]
    counts: Any
    repeated: Any = True

    def positions(self, mesh: Any) -> list[Any]:
        """Where in `counts` this worker's replicas are."""
        local = range(len(mesh.devices))
        if Role.SHARES in self.roles:
            return [at * mesh.workers + mesh.worker for at in local]
        return [mesh.worker * len(local) + at for at in local]

    def relaxed(self, other: Batch) -> Batch | None:
        """What describes both, with the rows left open if they differ. None if nothing does."""
        if (self.roles, self.repeated) != (other.roles, other.repeated):
            return None
        specs = [a.most_specific_common_supertype([b]) for a, b in zip(self.specs, other.specs)]
        if any(x is None or (rank_of(x) != rank_of(y)) for x, y in zip(specs, self.specs)):
            return None
        counts = self.counts if self.counts == other.counts else None
        if counts is None:
            specs = [
                x if role is Role.WHOLE else with_rows(x, None)
                for x, role in zip(specs, self.roles)
            ]
        return Batch(self.roles, tuple(specs), counts, self.repeated)


def parts_of(argument: Any) -> Sequence[Any]:
    return argument.values if isinstance(argument, distributed_input.PerReplica) else [argument]


def with_rows(spec: Any, rows: int | None, rest: Sequence[Any] | None = None) -> Any:
    """A dense, sparse or ragged spec with another number of rows."""
    shape = [rows, *(spec.shape[1:] if rest is None else rest)]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return (tf.TensorSpec if isinstance(spec, tf.TensorSpec) else type(spec))(shape, spec.dtype)


def rank_of(spec: Any) -> int | None:
    """The rank of what can have rows: a dense, ragged or sparse tensor."""
    is_tensor = isinstance(spec, (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec))
    return spec.shape.rank if is_tensor and spec.dtype not in (tf.resource, tf.variant) else None


def _rows(part: Any) -> Any:
    """An int where that is known."""
    if part.shape[0] is not None:
        return part.shape[0]
    return (
        tf.cast(part.nrows(), tf.int32) if isinstance(part, tf.RaggedTensor) else tf.shape(part)[0]
    )


def _roles(arguments: Sequence[Any]) -> tuple[Role, ...]:
    is_shares = [isinstance(x, distributed_input.PerReplica) for x in arguments]
    specs = [tf.type_spec_from_value(parts_of(x)[0]) for x in arguments]
    if any(is_shares):
        if not all(rank_of(spec) for spec, shares in zip(specs, is_shares) if shares):
            raise UnevenShares("the replicas have values of their own that have no rows")
        return tuple(Role.SHARES if x else Role.WHOLE for x in is_shares)
    first = next((x for x in specs if rank_of(x)), None)

    def has_the_rows(spec: Any) -> bool:
        is_known = first is not None and first.shape[0] is not None and rank_of(spec)
        return spec is first or bool(is_known and spec.shape[0] == first.shape[0])  # type: ignore[union-attr]

    return tuple(Role.DEALT if has_the_rows(x) else Role.WHOLE for x in specs)


def share_sizes(arguments: Sequence[Any]) -> list[Any]:
    """The numbers that the other workers need of this one's arguments. They are ints if known.

    For shares they are, replica by replica and argument by argument, each dense tensor's shape or
    another's rows. For a whole batch they are its rows.
    """
    roles = _roles(arguments)
    if Role.SHARES not in roles:
        return [_rows(arguments[roles.index(Role.DEALT)]) if Role.DEALT in roles else 0]
    numbers = []
    for parts in zip(*(x.values for x, role in zip(arguments, roles) if role is Role.SHARES)):
        for part in parts:
            numbers.append(_rows(part))
            for axis in range(1, part.shape.rank) if isinstance(part, tf.Tensor) else ():
                numbers.append(
                    tf.shape(part)[axis] if part.shape[axis] is None else part.shape[axis]
                )
    return numbers


def fingerprint(arguments: Sequence[Any]) -> Any:
    """A number that tells whole batches apart. It is zero for shares, which need none."""
    dealt = [x for x, role in zip(arguments, _roles(arguments)) if role is Role.DEALT]
    if not dealt:
        return tf.zeros([], tf.int64)
    with tf.device("CPU:0"):
        parts = tf.nest.flatten(dealt, expand_composites=True)
        prints = tf.concat([tf.fingerprint(tf.reshape(x, [1, -1])) for x in parts], 1)
        return tf.bitcast(tf.fingerprint(prints)[0], tf.int64)


def from_share_sizes(arguments: Sequence[Any], table: Any, local: int) -> Batch:
    """The batch, given a line for each worker with its `share_sizes` and its `fingerprint`.

    If the table is a tensor, its checks run with the step.

    Raises:
        UnevenShares: The table is an array, and shows that the shares cannot be joined.
    """
    roles, is_known = _roles(arguments), isinstance(table, np.ndarray)
    specs = [tf.type_spec_from_value(parts_of(x)[0]) for x in arguments]
    for at, argument in enumerate(arguments):
        if roles[at] is Role.SHARES and not (is_known and isinstance(specs[at], tf.TensorSpec)):
            others = [with_rows(tf.type_spec_from_value(x), None) for x in argument.values]
            specs[at] = others[0].most_specific_common_supertype(others)
    repeated: Any = True
    with tf.init_scope() if is_known else tf.name_scope("batch"):
        if Role.SHARES in roles:
            counts, specs = _count_shares(roles, specs, table, local)
        else:
            table = tf.convert_to_tensor(table)
            repeated = tf.reduce_all(table == table[:1])
            together, apart = (
                _dealt(table[:1, 0], table.shape[0] * local),
                _dealt(table[:, 0], local),
            )
            counts = tf.where(repeated, together, apart)
    if is_known:
        counts, repeated = tuple(np.asarray(counts).tolist()), bool(repeated)
    else:
        counts, repeated = tf.cast(counts, tf.int32), repeated if table.shape[0] > 1 else True
    rows = sum(counts) if is_known else None
    specs = [x if role is Role.WHOLE else with_rows(x, rows) for x, role in zip(specs, roles)]
    return Batch(roles, tuple(specs), counts, repeated)


def _dealt(totals: Any, replicas: int) -> Any:
    """As TensorFlow deals rows out, so that the last replicas may have none."""
    most = -(-totals[:, None] // replicas)
    left = totals[:, None] - most * tf.range(replicas, dtype=totals.dtype)
    return tf.reshape(tf.clip_by_value(left, 0, most), [-1])


def _count_shares(roles: Sequence[Role], specs: list[Any], table: Any, local: int) -> Any:
    is_known = isinstance(table, np.ndarray)
    workers = table.shape[0]
    lines = tf.transpose(tf.reshape(table[:, :-1], [workers, local, -1]), [1, 0, 2])
    lines = tf.reshape(lines, [workers * local, -1])
    counts = lines[:, 0]
    # A share with no rows may have any other lengths.
    longest = tf.reduce_max(tf.where(counts[:, None] > 0, lines, 0), 0)
    is_rows: list[bool] = []
    for at, spec in enumerate(specs):
        if roles[at] is Role.SHARES:
            rest = spec.shape.rank - 1 if isinstance(spec, tf.TensorSpec) else 0
            if is_known and rest and np.any(counts):
                specs[at] = with_rows(
                    spec, None, longest[len(is_rows) + 1 :][:rest].numpy().tolist()
                )
            is_rows += [True, *[False] * rest]
    agree = tf.reduce_all(
        (lines == tf.where(is_rows, counts[:, None], longest)) | (counts[:, None] == 0)
    )
    if is_known and not agree:
        raise UnevenShares(_UNEVEN)
    if not is_known:
        check = tf.raw_ops.Assert(condition=agree, data=[_UNEVEN.capitalize(), lines], summarize=64)
        with tf.control_dependencies([check]):
            counts = tf.identity(counts)
    return counts, specs


def observe(mesh: Any, arguments: Sequence[Any]) -> Batch:
    """The batch of arguments that are being traced."""
    numbers = share_sizes(arguments)
    if mesh.workers == 1 and all(isinstance(x, int) for x in numbers):
        return from_share_sizes(arguments, np.array([[*numbers, 0]]), len(mesh.devices))
    own = fingerprint(arguments) if mesh.workers > 1 else tf.zeros([], tf.int64)
    table = mesh.table(tf.stack([*(tf.cast(x, tf.int64) for x in numbers), own]))
    return from_share_sizes(arguments, table, len(mesh.devices))
