"""Gets a step's gradients to where they are needed, and the new values back to every device."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, keras_optimizers
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers import reasons
from shared_vars.optimizers.packer import Packer
from shared_vars.optimizers.storage import Store
from shared_vars.variables.cuts import Cut


@dataclasses.dataclass(frozen=True)
class Recipient:
    """What one gradient of a step is for: some members of a bucket, or a unit that is no bucket.

    A member of a bucket is alone in a step in which its gradient cannot be laid beside the others.
    """

    store: Store
    indices: tuple[int, ...]
    joined: bool = False


def route_gradients(
    optimizer: Any,
    packer: Packer,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    split: Callable[[Any, Cut], Sequence[Any]] = lambda gradient, cut: cut.split(gradient),
) -> tuple[list[Recipient], list[Any]]:
    """A step's recipients, and one replica's gradient for each.

    The gradients of a bucket are joined. That of a variable which is updated in shards is `split`.
    """
    given = collections.defaultdict(list)
    for gradient, variable in zip(gradients, variables):
        sparse = isinstance(gradient, (tf.IndexedSlices, tf.SparseTensor))
        given[keras_optimizers.index(optimizer, variable)].append(
            gradient if sparse else tf.convert_to_tensor(gradient)
        )
    recipients, tensors = [], []
    pieces: dict[int, list[Sequence[Any]]] = {}
    for store in packer.stores:
        joined = {}
        for index in filter(given.__contains__, store.variables):
            if store.unit.is_shard:
                if index not in pieces:
                    pieces[index] = [split(_dense_or_rows(x), store.cut) for x in given[index]]
                recipients += [Recipient(store, (index,))] * len(given[index])
                tensors += [each[store.unit.owner or 0] for each in pieces[index]]
                continue
            first, *repeats = given[index]
            if store.unit.is_bucket:
                if optimizer.gradient_accumulation_steps:
                    first = tf.convert_to_tensor(first)  # Keras adds it to a dense sum anyway.
                reason = reasons.gradient_reason(first, backing(store.variables[index]))
                reason = "a step lists it twice" if repeats else reason
                if keras_optimizers.decays(optimizer, store.variables[index]) != store.decays:
                    reason = "its weight decay has changed"
                if reason is None:
                    joined[index] = first
                    continue
                packer.apart[index] = f"in some steps, {reason}"
            recipients += [Recipient(store, (index,))] * len(given[index])
            tensors += given[index]
        if joined:
            recipients.append(Recipient(store, tuple(joined), joined=True))
            tensors.append(store.join(joined))
    return recipients, tensors


def _dense_or_rows(gradient: Any) -> Any:
    return tf.sparse.to_dense(gradient) if isinstance(gradient, tf.SparseTensor) else gradient


def sum_everywhere(gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """In a replica, each gradient of the whole batch. None stays None."""
    replica = tf.distribute.get_replica_context()
    results = list(gradients)
    summed = []
    for at, gradient in enumerate(gradients):
        if gradient is None:
            continue
        if at < len(variables) and keras_optimizers.is_overwritten(variables[at]):
            # Such a "gradient" is a float8 layer's largest magnitude, or the scale that follows.
            results[at] = tf.reduce_max(replica.all_gather(tf.expand_dims(gradient, 0), 0), 0)
        else:
            summed.append(at)
    if summed:
        for at, total in zip(summed, replica.all_reduce("SUM", [results[at] for at in summed])):
            results[at] = total
    return results


def sum_on_owners(
    strategy: Any, recipients: Sequence[Recipient], by_replica: Sequence[Sequence[Any]]
) -> list[Any]:
    """Across replicas, each recipient's gradient of the whole batch, on the recipient's owner."""
    extended = strategy.extended
    if strategy.num_replicas_in_sync == 1:
        return list(by_replica[0])
    values = [distribute.per_replica(terms) for terms in zip(*by_replica)]
    owners = [recipient.store.unit.owner for recipient in recipients]
    if not (
        distribute.has_several_workers(strategy) or distribute.chooses_its_reductions(extended)
    ):
        return [
            distribute.select(0, extended.reduce_to("SUM", value, extended.worker_devices[owner]))
            for value, owner in zip(values, owners)
        ]
    totals = extended.batch_reduce_to("SUM", [(value, value) for value in values])
    return [strategy.experimental_local_results(x)[owner] for x, owner in zip(totals, owners)]


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A unit's new value on its way from the owner. With `rows`, only those rows have changed."""

    store: Store
    rows: tf.Tensor | None = None

    def read(self) -> tf.Tensor:
        """What the current device has."""
        target = backing(self.store.target)
        return target.read_value() if self.rows is None else tf.gather(target, self.rows)

    def blank(self) -> tf.Tensor:
        """Zeros of the shape that `read` gives."""
        target = backing(self.store.target)
        if self.rows is None:
            return tf.zeros(target.shape, target.dtype)
        return tf.zeros([tf.size(self.rows), *target.shape[1:]], target.dtype)


def receive(deliveries: Sequence[Delivery], values: Sequence[tf.Tensor]) -> None:
    """Gives the current device's copies what the owners have read."""
    pieces = collections.defaultdict(list)
    for delivery, value in zip(deliveries, values):
        store, unit = delivery.store, delivery.store.unit
        if delivery.rows is not None:
            rows = (
                delivery.rows + store.cut.start(unit.owner or 0) if unit.is_shard else delivery.rows
            )
            backing(store.variable).scatter_update(tf.IndexedSlices(value, rows))
        elif unit.is_shard:
            pieces[unit.members].append(value)
            if len(pieces[unit.members]) == store.cut.count:
                store.receive(store.cut.join(pieces[unit.members]))
        else:
            store.receive(value)


def deliveries(
    optimizer: Any, packer: Packer, recipients: Sequence[Recipient], sums: Sequence[Any]
) -> list[Delivery]:
    """All that a step with these gradients changes in mirrored variables."""
    if reasons.overwrites_with_averages(optimizer):
        return [Delivery(store) for store in packer.stores if not store.is_sharded]
    changed: dict[Store, Delivery] = {}
    for recipient, gradient in zip(recipients, sums):
        store = recipient.store
        by_rows = (
            isinstance(gradient, tf.IndexedSlices)
            and store not in changed
            and not store.unit.is_bucket
            and not (store.unit.is_shard and store.cut.axis)
            and reasons.changes_only_given_rows(optimizer, store.variable)
        )
        if not store.is_sharded:
            changed[store] = Delivery(store, gradient.indices if by_rows else None)
    return list(changed.values())
