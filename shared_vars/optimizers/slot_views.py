"""Variables that own no memory, through which a slot keeps its plain name and shape."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, replica_threads
from shared_vars.optimizers import layout
from shared_vars.variables import nested_uses, one_device
from shared_vars.variables.replica_writes import ReplicaWrites
from shared_vars.variables.virtual import VirtualVariable


class SlotView(VirtualVariable):
    """A variable, or a span of a vector variable, read and written with the given shape.

    If the storage has an owner, the view stands for a mirrored variable. Replicas then write to
    copies of their own, and `ReplicaWrites` passes one of those on to the storage.

    Attributes:
        owner: The position of the one device that holds the storage, if only one does.
        traced: Whether a function holds the storage through this view.
    """

    def __init__(
        self,
        storage: tf.Variable,
        span: range | None,
        shape: layout.Shape,
        name: str,
        owner: int | None = None,
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        super().__init__(storage, shape, name, strategy)
        self._span = span
        self.owner = owner
        self.traced = False
        self._replica_writes: ReplicaWrites | None = None
        self._latest_use: tuple[Any, str | None] = None, None  # A traced run, and what it did.

    def read(self) -> tf.Tensor:
        if distribute.is_exporting():
            return self.exported().read_value()
        self.traced |= tf.inside_function()
        if not distribute.in_replica_of(self.strategy):
            self.commit_replica_writes()
            return self._read_storage()
        if not self._serves_several_devices():
            return self._read_storage()
        self._prepare_read()
        # A nested graph may run again after a write that has not been traced yet.
        if self._replica_writes is None and not replica_threads.nested_graphs():
            return self._read_storage()
        replica = distribute.replica_index()
        return self._copies().read(replica, self._read_storage())

    def write(self, value: tf.Tensor) -> None:
        if distribute.is_exporting():
            self.exported().assign(value)
            return
        self.traced |= tf.inside_function()
        if not self._serves_several_devices() or one_device.is_tracing(self.strategy):
            self._write_storage(value)
        elif distribute.in_replica_of(self.strategy):
            replica = distribute.replica_index()
            self._copies().write(replica, value)
        # `strategy.extended.update` repeats a write on every device, and once is enough.
        elif distribute.current_device_of(self.strategy) in (None, self.owner):
            self.commit_replica_writes()
            self._write_storage(value)

    def update(self, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        """What `strategy.extended.update` does for this variable."""

        def on_device(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            return fn(self, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            if self.owner is not None:
                stack.enter_context(distribute.as_device(self.strategy, self.owner))
            return self.strategy.extended.update(self.storage, on_device, args, kwargs, group)

    def commit_replica_writes(self) -> None:
        """Across replicas, passes on to the storage what they have written so far."""
        if self._replica_writes is not None:
            self._replica_writes.commit()

    def prepare_nested_step(self) -> None:
        """Call in each replica, before the owner updates the storage in a nested graph."""
        if not self._serves_several_devices():
            return
        self._note_use("nested step")
        nested_uses.record(self.prepare_nested_step)
        if self._replica_writes is not None:
            self._replica_writes.commit_own(distribute.replica_index())

    def follow(self, successor: tf.Variable) -> None:
        """Makes this a view of the variable that has taken its place, for whoever still has it."""
        self.storage, self._span, self.owner, self._replica_writes = successor, None, None, None

    def _serves_several_devices(self) -> bool:
        """Whether replicas on other devices than the owner use the storage too."""
        return self.owner is not None and len(self.strategy.extended.worker_devices) > 1

    def _copies(self) -> ReplicaWrites:
        if self._replica_writes is None:
            if nested_uses.is_recorded_in_this_loop(self.prepare_nested_step):
                raise RuntimeError(
                    f"A loop inside a replica writes to '{self.name}', which only one device "
                    "holds, after the optimizer's step. The next step would miss that write. Put "
                    "the loop around `strategy.run`, or make the strategy with pack=False."
                )
            self._replica_writes = ReplicaWrites(self, self.owner or 0, self._write_storage)
        return self._replica_writes

    def _prepare_read(self) -> None:
        self._note_use("read")
        nested_uses.record(self._prepare_read)

    def _note_use(self, use: str) -> None:
        """Refuses a traced run that both reads an owned slot and steps in a nested graph.

        TensorFlow would run the read before or after the whole of the owner's nested graph. The
        value may then be another step's, or that graph may wait for the reader in a collective.
        """
        run = replica_threads.current_run()
        if run is None or tf.executing_eagerly():
            return
        place = run, weakref.ref(replica_threads.outermost_function())
        latest_place, latest_use = self._latest_use
        self._latest_use = place, use
        if latest_place == place and latest_use != use:
            raise RuntimeError(
                f"The replicas read '{self.name}', which only one device holds, in a run whose "
                "optimizer steps inside a function, cond or loop. Read it outside `strategy.run`, "
                "or make the strategy with pack=False."
            )

    def _read_storage(self) -> tf.Tensor:
        whole = tf.convert_to_tensor(self.storage)
        if self._span is None:
            return whole
        return tf.reshape(tf.slice(whole, [self._span.start], [len(self._span)]), self.shape)

    def _write_storage(self, value: tf.Tensor) -> None:
        if self._span is not None:
            whole = tf.convert_to_tensor(self.storage)
            before, after = whole[: self._span.start], whole[self._span.stop :]
            value = tf.concat([before, tf.reshape(value, [-1]), after], 0)
        self.storage.assign(value)


class EmptyVariable(VirtualVariable):
    """A variable without elements. A device that owns no variable of a step updates this one."""

    def __init__(self, like: tf.Variable) -> None:
        super().__init__(like, (0,), "empty")

    dtype = tf.float32

    def read(self) -> tf.Tensor:
        return tf.zeros([0])

    def write(self, value: tf.Tensor) -> None:
        pass
