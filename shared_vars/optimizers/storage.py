"""Where the slots of each unit of a plan live.

The optimizer keeps the slot objects that it made, in the same lists. Each becomes a view of the
real storage, so whatever lists, saves or restores slots finds the plain optimizer's layout.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import tensorflow as tf

from shared_vars._tf import keras_optimizers, runtime
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers import layout, reasons, stand_ins
from shared_vars.optimizers.plan import Unit
from shared_vars.optimizers.slot_views import SlotView
from shared_vars.variables import keras_weights
from shared_vars.variables.cuts import Cut
from shared_vars.variables.sharded import SplitVariable, host_of


class Store:
    """One unit's variables and slots.

    Attributes:
        unit: The unit.
        variables: Its variables by their position in the optimizer, in the order of `layout`.
        decays: Whether weight decay applies to them.
        layout: How they lie end to end in a bucket.
        is_sharded: Whether its variable is sharded.
        cut: If the unit is a shard, how its variable is cut.
        target: What the rule updates: the single variable, a sharded one's shard, or a copy that
            holds the values of a bucket or of a mirrored variable's shard for the length of a step.
        slots: For each of the optimizer's lists of slots, the slot of `target`.
    """

    def __init__(
        self, optimizer: Any, unit: Unit, slots: Mapping[str, Sequence[Any]], *, move: bool = True
    ) -> None:
        """Without `move`, a bucket leaves its slots where they are and copies them in each step."""
        self.unit = unit
        self._strategy = keras_optimizers.strategy_of(optimizer)
        trained = keras_optimizers.trained(optimizer)
        shapes = {index: tuple(trained[index].shape) for index in unit.members}
        order = sorted(unit.members, key=lambda index: (layout.stacking_key(shapes[index]), index))
        self.variables = {index: trained[index] for index in order}
        self._values = [
            self._strategy.extended.value_container(backing(trained[index])) for index in order
        ]
        rows = {name: [row[index] for index in order] for name, row in slots.items()}
        self.decays = keras_optimizers.decays(optimizer, trained[order[0]])
        self.is_sharded = reasons.any_sharded(self._values)
        self._sharded_slots: list[SplitVariable] = []
        if unit.is_shard:
            self._take_shard(optimizer, {name: row[0] for name, row in rows.items()})
            return
        if not unit.is_bucket:
            self.target = trained[order[0]]
            self.slots = {name: self._move_to_owner(row[0]) for name, row in rows.items()}
            return

        self.layout = layout.VectorLayout([shapes[index] for index in order])
        edges = [0, *itertools.accumulate(math.prod(shapes[index]) for index in order)]
        self._spans = dict(zip(order, map(range, edges, edges[1:])))
        # Weights that were made in the present trace cannot be read yet. `load` fills this vector.
        dtype = self._values[0].dtype
        values = self._new_variable("packed_values", lambda: tf.zeros([self.layout.size], dtype))
        self.target = stand_ins.as_keras(optimizer, values)
        self.slots = {}
        self._copied: list[tuple[Any, Sequence[Any]]] = [(values, self._values)]
        for name, row in rows.items():
            vector = self._new_vector(name, [backing(slot) for slot in row])
            self.slots[name] = stand_ins.as_keras(optimizer, vector)
            # Keras's callbacks pass averages to `extended.update`, and TensorFlow's strategies
            # accept only real variables there.
            if not move or (name == keras_optimizers.AVERAGES and unit.owner is None):
                self._copied.append((vector, row))
                continue
            for index, slot in zip(order, row):
                self._replace_with_view(slot, vector, self._spans[index])

    @property
    def is_copied(self) -> bool:
        """Whether `target` is a copy, which must be loaded before an update."""
        return self.unit.is_bucket or (self.unit.is_shard and not self.is_sharded)

    @property
    def variable(self) -> Any:
        """The variable of a unit that is no bucket."""
        return self.variables[self.unit.members[0]]

    def member(self, index: int, vector: Any) -> SlotView:
        """One variable's span of this bucket's `target`, or of one of its `slots`."""
        shape = tuple(self.variables[index].shape)
        return SlotView(backing(vector), self._spans[index], shape, self.variables[index].name)

    def join(self, gradients: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """One vector from some members' gradients, with zeros for the others."""
        tensors = []
        for index, value in zip(self.variables, self._values):
            own = gradients[index] if index in gradients else tf.zeros(value.shape, value.dtype)
            tensors.append(
                own if own.shape.is_fully_defined() else tf.ensure_shape(own, value.shape)
            )
        return self.layout.join(tensors)

    def mask(self, indices: Sequence[int]) -> tf.Tensor:
        """A vector that is true where these members lie."""
        sizes = [len(span) for span in self._spans.values()]
        chosen = set(indices)
        return tf.repeat([index in chosen for index in self._spans], sizes)

    def load(self) -> None:
        """Fills the copies on the current device, before their update."""
        if self.unit.is_shard:
            pieces = self.cut.split(tf.convert_to_tensor(self._values[0]))
            runtime.assign_here(backing(self.target), pieces[self.unit.owner or 0])
            return
        for vector, members in self._copied:
            runtime.assign_here(vector, self.layout.join(list(map(backing, members))))

    def unload(self) -> None:
        """Passes a bucket's vectors on to its variables on the current device, after its update."""
        for vector, members in self._copied:
            self._split_into(tf.convert_to_tensor(vector), members)

    def receive(self, value: tf.Tensor) -> None:
        """Gives the current device's copies the new value of the bucket or the whole variable."""
        if self.unit.is_bucket:
            self._split_into(value, self._values)
        else:
            runtime.assign_here(self._values[0], value)

    def resources(self) -> list[tf.Variable]:
        """Every variable that an update of this unit uses. A sharded one stands for its shards."""
        if self.unit.is_shard:
            copy = [backing(self.target)] if self.is_copied else []
            return [*self._values, *self._sharded_slots, *copy]
        own = [slot for slot in (self.target, *self.slots.values()) if slot is not None]
        return [*self._values, *map(backing, own)]

    def _take_shard(self, optimizer: Any, slots: Mapping[str, Any]) -> None:
        """The store of the first shard cuts the slots up, and the others find them so."""
        value, owner = self._values[0], self.unit.owner or 0
        self.cut = cast(Cut, reasons.cut_for_update(value, self._strategy))
        if self.is_sharded:
            shard = value.shards[owner]
        else:
            shape = self.cut.shard_shape(owner)
            shard = self._new_variable("shard_values", lambda: tf.zeros(shape, value.dtype))
        self.target = stand_ins.as_keras(optimizer, shard)
        self.slots = {}
        for name, slot in slots.items():
            storage = backing(slot).storage if owner else self._shard(slot, self.cut)
            self._sharded_slots.append(storage)
            self.slots[name] = stand_ins.as_keras(optimizer, storage.shards[owner])

    def _shard(self, slot: Any, cut: Any) -> SplitVariable:
        with tf.device(host_of(self._strategy)):
            value, name = backing(slot).read_value(), backing(slot).name.partition(":")[0]
        storage = SplitVariable(self._strategy, value, cut, name)
        self._replace_with_view(slot, storage, None)
        keras_weights.specialize(slot)
        return storage

    def _split_into(self, vector: tf.Tensor, variables: Sequence[Any]) -> None:
        for variable, value in zip(variables, self.layout.split(vector)):
            runtime.assign_here(backing(variable), value)

    def _move_to_owner(self, slot: Any) -> Any:
        if slot is None or self.unit.owner is None:
            return slot
        if self.is_sharded and slot.shape == self._values[0].shape:
            return stand_ins.with_value(slot, self._shard(slot, self._values[0].cut))
        storage = self._new_variable(backing(slot).name, lambda: backing(slot).read_value())
        kept = stand_ins.with_value(slot, storage)
        self._replace_with_view(slot, storage, None)
        return kept

    def _replace_with_view(self, slot: Any, storage: tf.Variable, span: range | None) -> None:
        name, shape = backing(slot).name, tuple(slot.shape)
        view = SlotView(storage, span, shape, name, self.unit.owner, self._strategy)
        keras_optimizers.set_backing(slot, view)

    def _new_vector(self, name: str, slots: Sequence[Any]) -> tf.Variable:
        return self._new_variable(f"packed_{name.strip('_')}", lambda: self.layout.join(slots))

    def _new_variable(self, name: str, initial_value: Any) -> tf.Variable:
        name = name.partition(":")[0]
        if self.unit.owner is not None:
            device = self._strategy.extended.worker_devices[self.unit.owner]
            return runtime.plain_variable(lambda: tf.identity(initial_value()), device, name=name)
        with tf.device(self._values[0].device):
            value = initial_value()
        with self._strategy.scope(), self._strategy.extended.colocate_vars_with(self._values[0]):
            return tf.Variable(value, trainable=False, name=name)


def mirror(optimizer: Any, variables: Sequence[Any]) -> None:
    """Gives each of these Keras variables the storage that the strategy would have given it."""
    strategy = keras_optimizers.strategy_of(optimizer)
    trained, rows = keras_optimizers.trained(optimizer), keras_optimizers.slots(optimizer).values()
    weights = {id(slot): weight for row in rows for slot, weight in zip(row, trained)}
    for variable in variables:
        old = backing(variable)
        # Large state is sharded only if it is placed with a sharded variable.
        beside = backing(weights.get(id(variable), keras_optimizers.state(optimizer)[0]))
        placed = strategy.extended.colocate_vars_with
        with strategy.scope(), placed(beside) if old.shape.rank else contextlib.nullcontext():
            new = tf.Variable(
                old.read_value(),
                old.trainable,
                name=old.name.partition(":")[0],
                aggregation=old.aggregation,
            )
        keras_optimizers.set_backing(variable, new)
