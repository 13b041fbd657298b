"""An optimizer's step, from top to bottom: join, reduce, check, update, and send out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars import partition
from shared_vars._tf import autograph, distribute, keras_optimizers
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers import equal_copies, reasons, reduction
from shared_vars.optimizers.packer import Packer, viewed_slots
from shared_vars.optimizers.reduction import Recipient
from shared_vars.optimizers.storage import Store
from shared_vars.optimizers.update import Update
from shared_vars.variables import one_device, sharded


def on_every_device(
    optimizer: Any, packer: Packer, gradients: Sequence[Any], variables: Sequence[Any]
) -> None:
    """The step of a plan without owners. Keras reduces the joined gradients, if it has to."""
    recipients, tensors = reduction.route_gradients(optimizer, packer, gradients, variables)
    update = Update(optimizer, packer.stores, recipients, tensors)
    _with_each_copy(optimizer, update.copied, Store.load)
    update.run()
    _with_each_copy(optimizer, update.copied, Store.unload)


def _with_each_copy(optimizer: Any, stores: Sequence[Store], job: Callable[[Store], None]) -> None:
    """Calls `job` for each store, once for every device that has its variables."""

    @autograph.unconverted
    def across_replicas(strategy: Any) -> None:
        for store in stores:
            call = autograph.unconverted(lambda _, store=store: job(store))
            strategy.extended.update(backing(store.target), call, group=False)

    if stores:
        strategy = keras_optimizers.strategy_of(optimizer)
        tf.__internal__.distribute.interim.maybe_merge_call(across_replicas, strategy)


def on_owners(
    optimizer: Any, packer: Packer, scaler: Any, gradients: Sequence[Any], variables: Sequence[Any]
) -> None:
    """The step of a plan with owners. `scaler` is the LossScaleOptimizer around it, if any."""
    strategy = keras_optimizers.strategy_of(optimizer)
    if one_device.is_tracing(strategy):
        recipients, tensors = reduction.route_gradients(
            optimizer, packer, gradients, variables, partition.shards_of
        )
        _OwnedStep(strategy, optimizer, packer, scaler, recipients).hand_over(tensors)
        return
    recipients, tensors = reduction.route_gradients(optimizer, packer, gradients, variables)
    step = _OwnedStep(strategy, optimizer, packer, scaler, recipients)
    if not distribute.in_replica_of(strategy):
        step.update_all(tensors)
    elif reasons.any_sharded(keras_optimizers.trained(optimizer)):
        # Every replica reads every shard, so none may be updated before all have come this far.
        sharded.require_replicas_own_graph("The optimizer steps")
        step.update_after_merge(tensors)
    elif distribute.may_merge_call(strategy.extended):
        step.update_after_merge(tensors)
    else:
        step.update_in_replica(tensors)


@dataclasses.dataclass(frozen=True)
class _OwnedStep:
    strategy: Any
    optimizer: Any
    packer: Packer
    scaler: Any
    recipients: Sequence[Recipient]

    def used(self) -> list[tf.Variable]:
        """Every real variable that the step reads or writes."""
        owners = [self.optimizer] if self.scaler is None else [self.optimizer, self.scaler]
        scalars = [backing(v) for owner in owners for v in keras_optimizers.other_state(owner)]
        return scalars + [v for store in self.packer.stores for v in store.resources()]

    def hand_over(self, gradients: Sequence[Any]) -> None:
        """In a trace for one device, leaves the step to the partitioner, which brings each summed
        gradient to its owner."""
        flat = [tf.nest.flatten(x, expand_composites=True) for x in gradients]
        owners = [
            recipient.store.unit.owner or 0
            for recipient, own in zip(self.recipients, flat)
            for x in own
            if x is not None
        ]

        def run(tensors: list[Any]) -> None:
            given = iter(tensors)
            leaves = [None if x is None else next(given) for own in flat for x in own]
            self.update_all(
                tf.nest.pack_sequence_as(list(gradients), leaves, expand_composites=True)
            )

        tensors = [x for own in flat for x in own if x is not None]
        partition.hand_over(
            partition.HandedOver(owners, run), tensors, [x.handle for x in self.used()]
        )

    def update_after_merge(self, tensors: Sequence[Any]) -> None:
        """In a replica, waits for the others. The step is then taken once, for all devices."""

        def merged(strategy: Any, tensors: Any) -> None:
            devices = range(len(strategy.extended.worker_devices))
            by_replica = [distribute.select(index, tensors) for index in devices]
            self.update_all(reduction.sum_on_owners(strategy, self.recipients, by_replica))

        tf.distribute.get_replica_context().merge_call(merged, (list(tensors),))

    def update_all(self, sums: Sequence[Any]) -> None:
        """Does every device's work in the step, and copies the new values between devices."""
        for slot in viewed_slots(self.optimizer):
            backing(slot).commit_replica_writes()
        devices = range(len(self.strategy.extended.worker_devices))
        updates, measures = zip(*(self._prepare(device, sums) for device in devices))
        # AddN's order depends on which buffers are free, and every worker must get the same bits.
        measured = None if measures[0] is None else tf.reduce_sum(tf.stack(measures), 0)
        for device in devices:
            self._run(device, updates[device], measured)
        equal_copies.take_from_chief(self.strategy, self.optimizer, self.recipients, sums)

        deliveries = reduction.deliveries(self.optimizer, self.packer, self.recipients, sums)
        values = []
        for delivery in deliveries:
            with distribute.as_device(self.strategy, delivery.store.unit.owner or 0):
                values.append(delivery.read())
        for device in devices:
            with distribute.as_device(self.strategy, device):
                due = [
                    at
                    for at, each in enumerate(deliveries)
                    if each.store.is_copied or each.store.unit.owner != device
                ]
                reduction.receive([deliveries[at] for at in due], [values[at] for at in due])
                self._constrain_whole(device, measured)

    def update_in_replica(self, tensors: Sequence[Any]) -> None:
        """Does one device's work where there is no `merge_call`, with all-reduces both ways."""
        replica, device = tf.distribute.get_replica_context(), distribute.replica_index()
        for slot in viewed_slots(self.optimizer):
            backing(slot).prepare_nested_step()
        sums = replica.all_reduce("SUM", list(tensors))
        # Every worker has owners that do the same work. Only the first worker's send values.
        sends = distribute.is_first_worker(self.strategy.extended)
        update, measured = self._prepare(device, sums)
        if measured is not None:
            measured = replica.all_reduce("SUM", measured if sends else tf.zeros_like(measured))
        self._run(device, update, measured)

        deliveries = reduction.deliveries(self.optimizer, self.packer, self.recipients, sums)
        with distribute.as_device(self.strategy, device):
            terms = [
                each.read() if sends and each.store.unit.owner == device else each.blank()
                for each in deliveries
            ]
        values = replica.all_reduce("SUM", terms)
        with distribute.as_device(self.strategy, device):
            reduction.receive(deliveries, values)
            self._constrain_whole(device, measured)

    def _constrain_whole(self, device: int, measured: tf.Tensor | None) -> None:
        """Applies the constraints of variables that were updated in shards. One device does it for
        a sharded variable, and each for its own copy of a mirrored one."""
        for store in (recipient.store for recipient in self.recipients):
            if not store.unit.is_shard or store.unit.owner != device:
                continue
            variable, by = store.variable, store.unit.members[0] % store.cut.count
            if variable.constraint is not None and (by == device or not store.is_sharded):
                value = variable.constraint(variable)
                if self.scaler is not None and measured is not None:
                    # The loss scale may have skipped the step.
                    value = tf.where(tf.equal(measured[0], 0), value, variable)
                variable.assign(value)

    def _prepare(self, device: int, sums: Sequence[Any]) -> tuple[Update, tf.Tensor | None]:
        stores = [store for store in self.packer.stores if store.unit.owner == device]
        own = [
            at
            for at, recipient in enumerate(self.recipients)
            if recipient.store.unit.owner == device
        ]
        with distribute.as_device(self.strategy, device):
            recipients, gradients = [self.recipients[at] for at in own], [sums[at] for at in own]
            update = Update(self.optimizer, stores, recipients, gradients)
            return update, update.measure(self.scaler)

    def _run(self, device: int, update: Update, measured: tf.Tensor | None) -> None:
        with distribute.as_device(self.strategy, device):
            for store in update.copied:
                store.load()
            update.run(self.scaler, measured)
