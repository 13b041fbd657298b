"""Runs Keras's own step on the units of a plan.

A stand-in for the optimizer knows each bucket as one variable. So loss scaling, accumulation,
clipping, the rule and averaging are all Keras's code, and run once for each unit.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, keras_optimizers
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers import stand_ins
from shared_vars.optimizers.fused import FusedAdam
from shared_vars.optimizers.reduction import Recipient
from shared_vars.optimizers.slot_views import EmptyVariable
from shared_vars.optimizers.stand_ins import Trained
from shared_vars.optimizers.storage import Store


class Update:
    """One step for some stores, given the gradient of each of their recipients.

    Attributes:
        copied: The stores that the caller must load before `run`, and copy back after it. Any other
            bucket is used by the rule alone, and `run` loads and unloads it around its update.
    """

    def __init__(
        self,
        optimizer: Any,
        stores: Sequence[Store],
        recipients: Sequence[Recipient],
        gradients: Sequence[Any],
    ) -> None:
        self._optimizer = optimizer
        self._recipients, self._gradients = list(recipients), list(gradients)
        self._fused = FusedAdam(optimizer)
        self._global_norm: tf.Tensor | None = None
        self._norms: dict[int, tf.Tensor] = {}  # By a gradient's position, its whole variable's.
        self._latest: dict[str, tf.Tensor] = {}  # By device, the bucket that was updated last.
        used = {
            recipient.store for recipient in recipients if not _is_loaded_by_its_update(recipient)
        }
        # Keras uses averages and accumulators outside the rule.
        everything = optimizer.use_ema or optimizer.gradient_accumulation_steps
        self.copied = [s for s in stores if s.is_copied and (everything or s in used)]

        units = {store: self._entry_of_unit(store) for store in stores}
        self._entries = [
            units[recipient.store]
            if recipient.joined or not recipient.store.unit.is_bucket
            else self._entry_of_member(recipient)
            for recipient in recipients
        ]
        if not recipients:  # The device must still count the step, and keep its averages.
            empty = EmptyVariable(backing(keras_optimizers.state(optimizer)[0]))
            idle = stand_ins.as_keras(optimizer, empty)
            slots = dict.fromkeys(keras_optimizers.slots(optimizer), idle)
            self._entries, self._gradients = [Trained(idle, None, slots, False)], [tf.zeros([0])]
        self._by_key = {
            keras_optimizers.key(optimizer, entry.variable): (recipient, entry)
            for recipient, entry in zip(recipients, self._entries)
        }
        self._stand_in = stand_ins.stand_in(
            optimizer,
            list(units.values()),
            self._entries,
            update=self._update,
            clip=self._clip,
        )
        self._attach_constraints()

    def measure(self, scaler: Any) -> tf.Tensor | None:
        """This device's terms of the totals that loss scaling and clipping need, or None.

        The first is 1 if a gradient is not finite. The others are squared norms: of all gradients
        for `global_clipnorm`, and for `clipnorm` of each that is a shard of a variable's.
        """
        optimizer, cut = self._optimizer, self._shards_to_clip()
        clipped = range(len(self._gradients)) if self._clips_globally() else cut
        if scaler is None and not clipped:
            return None
        is_wide = any(x.dtype == "float64" for x in keras_optimizers.trained(optimizer))
        dtype = tf.float64 if is_wide else tf.float32
        failed = tf.cast(False if scaler is None else ~scaler.check_finite(self._gradients), dtype)
        squares = []
        for gradient, entry in ((self._gradients[at], self._entries[at]) for at in clipped):
            scale = optimizer.loss_scale_factor if scaler is None else scaler.dynamic_scale
            gradient = gradient if scale is None else keras.ops.divide(gradient, scale)
            if steps := optimizer.gradient_accumulation_steps:
                gradient = (gradient + keras_optimizers.accumulator(entry.slots)) / steps
            values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            squares.append(2 * tf.nn.l2_loss(tf.cast(values, dtype)))
        return tf.stack(
            [failed, *(squares if cut else [tf.reduce_sum([tf.zeros([], dtype), *squares])])]
        )

    def run(self, scaler: Any = None, measured: tf.Tensor | None = None) -> None:
        """Takes the step. `measured` is the sum of `measure` over the devices, if they share it."""
        variables = [entry.variable for entry in self._entries]
        if measured is not None and self._clips_globally():
            self._global_norm = tf.sqrt(measured[1])
        elif measured is not None:
            cut = enumerate(self._shards_to_clip(), 1)
            self._norms = {at: tf.sqrt(measured[place]) for place, at in cut}
        if scaler is None or measured is None:
            self._stand_in.apply(self._gradients, variables)
        else:
            finite = tf.equal(measured[0], 0)
            stand_ins.apply_scaled(scaler, self._stand_in, finite, self._gradients, variables)

    def _clips_globally(self) -> bool:
        return (self._optimizer.global_clipnorm or 0) > 0 and not self._optimizer.clipnorm

    def _shards_to_clip(self) -> Sequence[int]:
        """The gradients whose norm takes in other devices' shards. All list them in one order."""
        clips = (self._optimizer.clipnorm or 0) > 0
        return [
            at
            for at, recipient in enumerate(self._recipients)
            if clips and recipient.store.unit.is_shard
        ]

    def _entry_of_unit(self, store: Store) -> Trained:
        if not store.unit.is_bucket:
            decays = keras_optimizers.decays(self._optimizer, store.variable)
            return Trained(store.target, store.unit.members[0], store.slots, decays)
        return Trained(stand_ins.with_value(store.target), None, store.slots, store.decays)

    def _entry_of_member(self, recipient: Recipient) -> Trained:
        """A member of a bucket, with views of the bucket's slots for its own."""
        (index,), store = recipient.indices, recipient.store
        as_keras = functools.partial(stand_ins.as_keras, self._optimizer)
        slots = {name: as_keras(store.member(index, slot)) for name, slot in store.slots.items()}
        variable = store.variables[index]
        decays = keras_optimizers.decays(self._optimizer, variable)
        return Trained(as_keras(backing(variable)), index, slots, decays)

    def _attach_constraints(self) -> None:
        """Gives one entry of each bucket a constraint that applies those of the members.

        Keras applies a variable's constraint last, and not at all in a step that it skips.
        """
        found: dict[Store, tuple[Any, set[int]]] = {}
        for recipient, entry in zip(self._recipients, self._entries):
            store = recipient.store
            some = {i for i in recipient.indices if store.variables[i].constraint is not None}
            if some and store.unit.is_bucket:
                found.setdefault(store, (entry.variable, set()))[1].update(some)
        for store, (variable, indices) in found.items():
            variable.constraint = _MemberConstraints(store, indices)

    @autograph.unconverted
    def _clip(self, clip: Any, gradients: Sequence[Any]) -> list[Any]:
        """Clips by variable. `clip` is Keras's method, which would take a bucket for one."""
        if not self._recipients:
            return list(gradients)
        if self._global_norm is not None:
            limit, norm = self._optimizer.global_clipnorm, self._global_norm
            scale = limit / tf.maximum(norm, limit) + (norm - norm)  # NaN, if the norm is infinite.
            return [tf.convert_to_tensor(g) * tf.cast(scale, g.dtype) for g in gradients]
        # A long sum in 16 bits would lose too much.
        short = self._clips_globally() and any(g.dtype.size < 4 for g in gradients)
        if not (self._optimizer.clipnorm or short):
            return clip(gradients)
        pieces = [
            recipient.store.layout.split(gradient) if recipient.joined else [gradient]
            for recipient, gradient in zip(self._recipients, gradients)
        ]
        clipped = tf.nest.pack_sequence_as(pieces, list(clip(tf.nest.flatten(pieces))))
        for at, norm in self._norms.items():
            limit = self._optimizer.clipnorm
            clipped[at] = [_scaled(gradients[at], limit / tf.maximum(norm, limit))]
        return [
            recipient.store.layout.join(some) if recipient.joined else some[0]
            for recipient, some in zip(self._recipients, clipped)
        ]

    @autograph.unconverted
    def _update(self, rule: Any, gradient: Any, variable: Any, rate: Any) -> None:
        """Decays and updates one device's copy of a variable. `rule` is Keras's `update_step`."""
        if not self._recipients:
            return
        recipient, entry = self._by_key[keras_optimizers.key(self._optimizer, variable)]
        if not recipient.joined or recipient.store in self.copied:
            self._decay_and_apply(rule, recipient, entry, gradient, variable, rate)
            return
        # Taking one bucket at a time keeps only that one's copies and temporaries in memory.
        earlier = [self._latest[variable.device]] if variable.device in self._latest else []
        with tf.control_dependencies([gradient, *earlier]):
            recipient.store.load()
            self._decay_and_apply(rule, recipient, entry, gradient, variable, rate)
            recipient.store.unload()
            self._latest[variable.device] = variable.read_value()

    def _decay_and_apply(
        self,
        rule: Any,
        recipient: Recipient,
        entry: Trained,
        gradient: Any,
        variable: Any,
        rate: Any,
    ) -> None:
        store, kept = recipient.store, []
        alone = store.unit.is_bucket and not recipient.joined
        if alone:
            variable = store.member(recipient.indices[0], store.target)
            # The optimizer finds a variable's slots by this.
            variable._unique_id = backing(entry.variable)._unique_id  # noqa: SLF001
        elif recipient.joined and len(recipient.indices) < len(store.variables):
            vectors = [variable, *map(backing, keras_optimizers.of_the_rule(store.slots))]
            kept = [(vector, tf.identity(vector)) for vector in vectors]

        if store.is_sharded and store.unit.is_shard:
            # After a lookup, TensorFlow would copy the whole shard for each dense read or write.
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
        if entry.decays and not keras_optimizers.has_own_decay(self._optimizer):
            decay, lr = (tf.cast(x, variable.dtype) for x in (self._optimizer.weight_decay, rate))
            value = tf.convert_to_tensor(variable)
            exact = variable.dtype.size < 4  # The product of the two could vanish in 16 bits.
            variable.assign(value - (value * decay * lr if exact else value * (decay * lr)))
        if not store.unit.is_bucket and self._fused.applies(gradient, variable):
            self._fused.update(gradient, variable, entry.slots, rate)
        else:
            rule(gradient, variable, rate)

        present = store.mask(recipient.indices) if kept else None
        for vector, before in kept:
            vector.assign(tf.where(present, tf.convert_to_tensor(vector), before))


def _scaled(gradient: Any, factor: tf.Tensor) -> Any:
    factor = tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor


def _is_loaded_by_its_update(recipient: Recipient) -> bool:
    members = recipient.store.variables.values()
    unconstrained = all(member.constraint is None for member in members)
    return recipient.joined and recipient.store.unit.owner is None and unconstrained


class _MemberConstraints(keras.constraints.Constraint):
    """Applies some members' own constraints to their spans of a bucket."""

    def __init__(self, store: Store, indices: set[int]) -> None:
        self._store, self._indices = store, indices

    def __call__(self, variable: Any) -> Any:
        store = self._store
        vector = backing(store.target)
        pieces = store.layout.split(tf.convert_to_tensor(vector))
        for at, (index, member) in enumerate(store.variables.items()):
            if index in self._indices:
                pieces[at] = member.constraint(pieces[at])
        if backing(variable) is vector:
            return store.layout.join(pieces)
        vector.assign(store.layout.join(pieces))
        return variable  # A member that left the bucket for this step gets its value from it.
