"""Strategies that join sharing and merging."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars import devices as device_names
from shared_vars._tf import collectives, distribute, reductions
from shared_vars.merging import functions
from shared_vars.merging.options import MODES, Mode, checked_mode
from shared_vars.sharing.store import VariableStore, make_fn


class StrategyMixin:
    """Gives a mirrored-style strategy checked sharing and the merged path.

    List it before the strategy class. Arguments other than `merge` go on to that class.

    >>> class Central(StrategyMixin, tf.distribute.experimental.CentralStorageStrategy):
    ...     pass
    >>> Central(["CPU:0", "CPU:1"], merge="all").merge
    'all'
    """

    extended: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(StrategyMixin)]:
            if issubclass(base, tf.distribute.Strategy) and not issubclass(base, StrategyMixin):
                raise TypeError(f"{cls.__name__} must list StrategyMixin before {base.__name__}.")

    def __init__(self, *args: Any, merge: Mode = "auto", **kwargs: Any) -> None:
        if not isinstance(self, tf.distribute.Strategy):
            raise TypeError("StrategyMixin must be combined with a tf.distribute.Strategy class.")
        self._merge = checked_mode(merge)
        self._sharing = _Sharing()
        collectives.reserve_group_keys(self)
        super().__init__(*args, **kwargs)
        collectives.set_up(self.extended)
        reductions.guard_sums(self.extended)
        distribute.wrap_replicas(self.extended, self._sharing.run)
        functions.merge_plain_functions(_mode_for)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        collectives.reserve_group_keys_for_copy(self, memo)
        copied = super().__deepcopy__(memo)  # type: ignore[misc]
        collectives.set_up(copied.extended)
        return copied

    @property
    def merge(self) -> Mode:
        """The merge mode of functions that use this strategy's variables."""
        return self._merge

    def sharing_report(self) -> str:
        """`VariableStore.report()` for the latest `run` in which replicas created variables."""
        return self._sharing.report


class MirroredStrategy(StrategyMixin, tf.distribute.MirroredStrategy):
    """`tf.distribute.MirroredStrategy` with checked sharing and the merged path.

    Any `tf.function` that uses its variables takes the merged path, Keras's included.

    >>> strategy = MirroredStrategy(["cpu:0", "cpu:1"])
    >>> with strategy.scope():
    ...     weight = tf.Variable(3.0)
    >>> step = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: weight * 2), None))
    >>> float(step())
    12.0

    Args:
        devices: Names or LogicalDevices. The default is every GPU, or else every logical CPU.
        cross_device_ops: As for TensorFlow's class.
        merge: "auto", "all" or "off".
    """

    def __init__(
        self, devices: Any = None, cross_device_ops: Any = None, *, merge: Mode = "auto"
    ) -> None:
        # A TF1 graph may name devices that only its session will have.
        if devices is not None and tf.compat.v1.executing_eagerly_outside_functions():
            devices = device_names.resolve(devices)
        super().__init__(devices, cross_device_ops, merge=merge)


class _Sharing:
    """Gives each `run` a store of its own, and keeps nothing of it but the report."""

    report = "No replica has created a variable."

    @contextlib.contextmanager
    def run(self) -> Iterator[distribute.ReplicaScope]:
        store = VariableStore()
        try:
            yield lambda replica: tf.variable_creator_scope(make_fn(store, replica))
        finally:
            if len(store):
                self.report = store.report()
                store.clear()


def _mode_for(handles: list[Any]) -> Mode | None:
    """The most cautious mode among the strategies that own the handles, if any of ours does."""
    owners = map(distribute.owner, handles)
    modes = {owner.merge for owner in owners if isinstance(owner, StrategyMixin)}
    return min(modes, key=MODES.index, default=None)
