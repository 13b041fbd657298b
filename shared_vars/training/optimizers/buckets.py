"""A bucket: variables whose slots lie end to end, and the one update they share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_variables
from shared_vars._tf.keras_optimizers import Internals
from shared_vars.training.optimizers import layout, slot_views


class Bucket:
    """Moves the slots of some variables into one vector for each kind of slot.

    The optimizer keeps the slot objects it made, in the same lists. Each becomes a window on a
    vector, so whatever lists, saves or restores slots finds the plain optimizer's layout.
    """

    def __init__(self, internals: Internals, members: Mapping[int, tf.Variable]) -> None:
        """`members` maps the optimizer's index of each variable to the variable."""
        shapes = {index: tuple(variable.shape) for index, variable in members.items()}
        order = sorted(members, key=lambda index: (layout.stacking_key(shapes[index]), index))
        self.members = {index: members[index] for index in order}
        self._shapes = shapes
        edges = [0, *itertools.accumulate(math.prod(shapes[index]) for index in order)]
        self._spans = dict(zip(order, map(range, edges, edges[1:])))
        self.decays = internals.decays(members[order[0]])
        # A new thread is outside every trace and variable creator. Within `tf.init_scope`, new
        # variables would still cost a function a second trace, and be an error in a later one.
        with ThreadPoolExecutor(1) as thread:
            self._vectors = thread.submit(self._move_slots, internals).result()

    def _move_slots(self, internals: Internals) -> dict[str, Any]:
        strategy = internals.strategy
        first = next(iter(self.members.values()))
        plan = self._layout(list(self.members))
        vectors = {}
        for name, row in internals.slots().items():
            slots = {index: row[index] for index in self.members}
            with tf.device(first.device):
                initial = plan.join([keras_variables.backing(slot) for slot in slots.values()])
            with strategy.scope(), strategy.extended.colocate_vars_with(first):
                vector = tf.Variable(initial, trainable=False, name=f"packed_{name.strip('_')}")
            for index, slot in slots.items():
                label = keras_variables.backing(slot).name
                window = slot_views.Window(vector, [self._spans[index]], self._shapes[index], label)
                keras_variables.rehouse(slot, window, strategy)
            vectors[name] = keras_variables.as_keras(vector, like=slot)
        return vectors

    def _layout(self, indices: Sequence[int]) -> layout.Layout:
        return layout.Layout([self._shapes[index] for index in indices])

    def join(self, gradients: Mapping[int, Any]) -> tf.Tensor:
        """One vector from the gradients of some members, given in the order of `members`."""
        exact = [
            gradient
            if gradient.shape.is_fully_defined()
            else tf.ensure_shape(gradient, self._shapes[index])
            for index, gradient in gradients.items()
        ]
        return self._layout(list(gradients)).join(exact)

    def update(
        self, internals: Internals, strategy: Any, indices: Sequence[int], gradient: Any, rate: Any
    ) -> None:
        """Decays and updates these members on every device. The others' slots stay as they are."""
        plan = self._layout(indices)
        slots = dict(self._vectors)
        if len(indices) < len(self.members):
            spans = [self._spans[index] for index in indices]
            for name, whole in self._vectors.items():
                part = slot_views.Window(keras_variables.backing(whole), spans, (plan.size,), name)
                slots[name] = keras_variables.as_keras(part, like=whole)
        weight_decay = internals.optimizer.weight_decay if self.decays else None

        def on_device(first: Any, others: Sequence[Any], gradient: Any, rate: Any) -> None:
            joined = slot_views.Joined([first, *others], plan)
            if weight_decay is not None:
                dtype = joined.dtype
                joined.assign_sub(joined * tf.cast(weight_decay, dtype) * tf.cast(rate, dtype))
            internals.run_rule(gradient, joined, slots, rate)
            joined.flush()

        first, *others = (self.members[index] for index in indices)
        strategy.extended.update(first, on_device, args=(others, gradient, rate), group=False)
