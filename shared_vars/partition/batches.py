"""What the whole batch of a call is, and which rows each replica has.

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

import tensorflow as tf

from shared_vars._tf.distributed_input import PerReplica


class Pieces(PerReplica):
    """Shares that a dataset has cut from one tensor. Joining them certainly gives that back."""


class Role(enum.Enum):
    SHARES = "each replica has its own rows"
    JOINED = "each replica has a piece, but those are not the batch's rows, so all get all pieces"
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

    def with_open_rows(self) -> Batch:
        """The same for any number of rows."""
        pairs = zip(self.specs, self.roles)
        specs = (x if role is Role.WHOLE else with_rows(x, None) for x, role in pairs)
        return dataclasses.replace(self, specs=tuple(specs), counts=None)

    def relaxed(self, other: Batch) -> Batch | None:
        """What describes both, with the rows left open if they differ. None if nothing does."""
        if (self.roles, self.repeated) != (other.roles, other.repeated):
            return None
        specs = [a.most_specific_common_supertype([b]) for a, b in zip(self.specs, other.specs)]
        if any(x is None or (rank_of(x) != rank_of(y)) for x, y in zip(specs, self.specs)):
            return None
        both = dataclasses.replace(self, specs=tuple(specs))
        return both if self.counts == other.counts else both.with_open_rows()

    def described_by(self, signature: Sequence[Any]) -> Batch:
        """The batch as far as `signature`, which has a spec for each argument, knows it."""
        specs = []
        for spec, given in zip(self.specs, signature):
            if not given.is_compatible_with(spec):
                raise TypeError(f"The input_signature has {given}, but the batch has {spec}.")
            rank = rank_of(spec)
            if rank is not None and rank_of(given) is None:  # Each rank still gets its own trace.
                given = with_rows(spec, None, [None] * (rank - 1)) if rank else spec
            specs.append(given)
        batch = dataclasses.replace(self, specs=tuple(specs))
        with_the_rows = [at for at, x in enumerate(self.roles) if x in (Role.SHARES, Role.DEALT)]
        if all(specs[at].shape[0] is None for at in with_the_rows):
            return batch.with_open_rows() if with_the_rows else batch
        for at in with_the_rows:
            specs[at] = with_rows(specs[at], self.specs[at].shape[0])
        return dataclasses.replace(self, specs=tuple(specs))


def shares_of(argument: Any) -> Sequence[Any]:
    return argument.values if isinstance(argument, PerReplica) else [argument]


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


def lengths_of(value: Any) -> list[Any]:
    """A dense tensor's shape, or the rows of a sparse or ragged one. They are ints where known."""
    rank = rank_of(tf.type_spec_from_value(value)) or 0
    if rank and isinstance(value, tf.RaggedTensor) and value.shape[0] is None:
        return [tf.cast(value.nrows(), tf.int32)]
    axes = range(rank if isinstance(value, tf.Tensor) else min(rank, 1))
    return [tf.shape(value)[at] if value.shape[at] is None else value.shape[at] for at in axes]


def share_sizes(arguments: Sequence[Any]) -> list[Any]:
    """What the other workers need to know of the shapes of this one's arguments.

    It is the `lengths_of` each share, replica by replica and then argument by argument. If no
    argument is distributed, it is those of each argument.
    """
    distributed = [x.values for x in arguments if isinstance(x, PerReplica)]
    values = [x for shares in zip(*distributed) for x in shares] if distributed else arguments
    return [length for value in values for length in lengths_of(value)]
