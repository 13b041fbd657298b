"""One optimizer's packing: its plan, made when it is built, and the storage that follows it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_optimizers, runtime
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers import layout, reasons, storage
from shared_vars.optimizers.plan import Candidate, PackingOptions, Plan, make_plan
from shared_vars.optimizers.slot_views import SlotView


class Packer:
    """What we keep for one optimizer.

    Attributes:
        options: How to pack.
        off: Why the optimizer is not to be packed at all.
        no_owners: Why its variables must not have owners, whatever the rules say.
        refusal: Why the built optimizer takes the ordinary path.
        stores: The storage of each unit of the plan. It is empty on the ordinary path.
        apart: The variables that some step took out of their bucket, and why.
        traced: Whether a step has been traced, so that a function holds `stores`.
    """

    def __init__(self, off: str | None = None) -> None:
        self.options = PackingOptions()
        self.off = off
        self.no_owners: str | None = None
        self.refusal: str | None = None
        self.stores: list[storage.Store] = []
        self.apart: dict[int, str] = {}
        self.traced = False

    @property
    def has_owners(self) -> bool:
        return bool(self.stores) and self.stores[0].unit.owner is not None

    def reason(self, optimizer: Any) -> str | None:
        """Why the optimizer takes the ordinary path, or will once it is built."""
        return self.off or self.refusal or reasons.optimizer_reason(optimizer, self.options)

    def owner_reason(self, optimizer: Any, variables: Sequence[Any]) -> str | None:
        return self.no_owners or reasons.owner_reason(optimizer, variables)

    def plan(self, optimizer: Any, variables: Sequence[Any]) -> Plan:
        """The plan for these variables. It changes nothing, and needs no built optimizer."""
        strategy = keras_optimizers.strategy_of(optimizer)
        rows = keras_optimizers.slots(optimizer).values()
        candidates = []
        for index, variable in enumerate(variables):
            value = strategy.extended.value_container(backing(variable))
            slots = [None if row[index] is None else backing(row[index]) for row in rows]
            devices = tuple(copy.device for copy in strategy.experimental_local_results(value))
            kind = value.dtype, devices, keras_optimizers.decays(optimizer, variable)
            reason = reasons.elementwise_reason(optimizer, variable, slots)
            cut = None if reason else reasons.cut_for_update(value, strategy)
            is_sharded = reasons.any_sharded([value])
            reason = reason or ("it is sharded" if is_sharded else None)
            shape_key = () if reason else layout.stacking_key(tuple(value.shape))
            shards = () if cut is None else cut.shard_bytes(value.dtype)
            candidates.append(Candidate(nbytes(value), kind, reason, shape_key, shards, is_sharded))
        no_owners = self.owner_reason(optimizer, variables) is not None
        return make_plan(
            candidates, self.options, 0 if no_owners else len(strategy.extended.worker_devices)
        )

    def build(self, optimizer: Any, build: Callable[[], None], variables: Sequence[Any]) -> None:
        """Has Keras `build` the optimizer, and puts the slots where they will stay."""
        owned = self.owner_reason(optimizer, variables) is None
        before = len(keras_optimizers.state(optimizer))
        with contextlib.ExitStack() as stack:
            if owned:
                stack.enter_context(tf.variable_creator_scope(_on_host))
            if reasons.any_sharded(variables):  # A slot may start as a copy of its whole variable.
                stack.enter_context(tf.device("CPU:0"))
            build()
        made = keras_optimizers.state(optimizer)[before:] if owned else []
        outside_traces(lambda: self._place(optimizer, made))

    def configure(self, optimizer: Any, options: PackingOptions) -> None:
        """Takes the options of the latest call to `packed`, unless it is too late for them."""
        if self.stores and options == self.options:
            return
        if self._in_use(optimizer):
            raise ValueError(
                f"This optimizer is already in use with {self.options}, and its buckets cannot "
                "change. To use other options, restore its state into a new one."
            )
        self.options, self.off, self.refusal = options, None, None
        if optimizer.built:
            self._place_again(optimizer)

    def forbid_owners(self, optimizer: Any, reason: str) -> None:
        """Gives every device its own slots, for code that will run the update rule on each."""
        if self.has_owners and self._in_use(optimizer):
            raise RuntimeError(
                f"Optimizer '{optimizer.name}' has been traced with each slot on one device, and "
                f"now every device needs its own: {reason}. Make the strategy with pack=False."
            )
        self.no_owners = reason
        if self.has_owners:
            self._place_again(optimizer)

    def _in_use(self, optimizer: Any) -> bool:
        return self.traced or any(backing(slot).traced for slot in viewed_slots(optimizer))

    def _place_again(self, optimizer: Any) -> None:
        views = viewed_slots(optimizer)
        # A slot that is a real variable cannot move: a function traced earlier may hold it.
        rows = keras_optimizers.slots(optimizer).values()
        move = len(views) == sum(slot is not None for row in rows for slot in row)
        if not move:
            self.no_owners = self.no_owners or "the optimizer was built before it was packed"
        former = list(map(backing, views))
        outside_traces(lambda: self._place(optimizer, views, move=move))
        for view, slot in zip(former, views):
            view.follow(backing(slot))

    def _place(self, optimizer: Any, movable: list[Any], *, move: bool = True) -> None:
        """Makes the plan and its storage. Any of `movable` that it leaves out is mirrored."""
        former = [weakref.ref(backing(variable)) for variable in movable]
        self.refusal = self.reason(optimizer) or reasons.state_reason(optimizer)
        plan = () if self.refusal else self.plan(optimizer, keras_optimizers.trained(optimizer))
        rows = keras_optimizers.slots(optimizer)
        self.stores = [storage.Store(optimizer, unit, rows, move=move) for unit in plan]
        storage.mirror(optimizer, [v for v, old in zip(movable, former) if backing(v) is old()])


def _on_host(next_creator: Any, **arguments: Any) -> tf.Variable:
    """Makes a slot that is about to move to its owner."""
    names = ("trainable", "name", "dtype", "shape", "aggregation")
    kept: dict[str, Any] = {x: arguments.get(x) for x in names}
    return runtime.plain_variable(arguments["initial_value"], **kept)


def nbytes(variable: tf.Variable) -> int:
    """The size of one copy of `variable`, or 0 if its shape is not fixed."""
    return (variable.shape.num_elements() or 0) * variable.dtype.size


def viewed_slots(optimizer: Any) -> list[Any]:
    """The optimizer's Keras variables whose value is a `SlotView`."""
    return [v for v in keras_optimizers.state(optimizer) if isinstance(backing(v), SlotView)]


def outside_traces(work: Callable[[], None]) -> None:
    """Runs `work` in a new thread, which is outside every trace, replica and variable creator.

    Within `tf.init_scope`, new variables would still cost a function a second trace, and be an
    error in a later one.
    """
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="shared_vars slots")
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
