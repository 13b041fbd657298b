"""A variable of which each device holds one shard."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, func_graphs, runtime
from shared_vars.variables import anchors, virtual
from shared_vars.variables.cuts import Cut


class SplitVariable(virtual.VirtualVariable):
    """A read joins the shards, a lookup asks each for its rows, and a write cuts the value up.

    Its `handle` is an anchor: it has no value, and gives tapes one source to watch. A trace for one
    device has plain ops on that handle, and the partitioner puts ops on the shards in their place.
    tf_keras would take a class named ShardedVariable for a list of variables.

    Attributes:
        cut: Which shard of the value each device has.
        shards: The real variables, by device.
    """

    def __init__(
        self,
        strategy: Any,
        value: tf.Tensor,
        cut: Cut,
        name: str,
        trainable: bool = False,
        constraint: Any = None,
        synchronization: Any = tf.VariableSynchronization.AUTO,
    ) -> None:
        devices = strategy.extended.worker_devices
        with tf.device(host_of(strategy)):
            pieces = cut.split(value)
        self.cut, self._trainable, self._constraint = cut, trainable, constraint
        self._synchronization = synchronization
        self.shards = tuple(
            self._new_shard(piece, f"{name}/shard_{at}", device)
            for at, (piece, device) in enumerate(zip(pieces, devices))
        )
        with tf.name_scope(name) as scope:
            super().__init__(self.shards[0], cut.shape, f"{scope.rstrip('/')}:0", strategy)
        self._anchor = anchors.new_anchor(self, host_of(strategy))

    trainable = property(lambda self: self._trainable)
    constraint = property(lambda self: self._constraint)
    synchronization = property(lambda self: self._synchronization)

    @property
    def handle(self) -> Any:
        if distribute.is_exporting():
            return self.exported().handle
        if not (runtime.is_asked_for_identity() or anchors.is_left_to_partitioner(self.strategy)):
            raise AttributeError(
                f"'{self.name}' is sharded, so it has no handle for raw ops, such as those of "
                "legacy optimizers, outside a step that is traced and partitioned. Use its "
                "methods, or another optimizer."
            )
        return self._anchor

    def read(self) -> tf.Tensor:
        if distribute.is_exporting():
            return self.exported().read_value()
        anchor = self._watched_anchor()
        if anchors.is_left_to_partitioner(self.strategy):
            return tf.raw_ops.ReadVariableOp(resource=anchor, dtype=self.dtype)
        with self._on_host_unless_placed():
            return anchors.read_from(anchor, self.cut.join(self.read_shards()))

    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        if distribute.is_exporting():
            return self.exported().sparse_read(indices)
        anchor, ids = self._watched_anchor(), tf.convert_to_tensor(indices)
        if anchors.is_left_to_partitioner(self.strategy):
            return tf.raw_ops.ResourceGather(resource=anchor, indices=ids, dtype=self.dtype)
        return anchors.read_from(anchor, self.look_up(ids), ids)

    def write(self, value: tf.Tensor) -> None:
        if distribute.is_exporting():
            self.exported().assign(value)
        elif anchors.is_left_to_partitioner(self.strategy):
            tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)
        elif distribute.in_replica_of(self.strategy):
            require_replicas_own_graph(f"'{self.name}' is written")
            tf.distribute.get_replica_context().merge_call(
                lambda _, values: self.write(distribute.select(0, values)), (value,)
            )
        else:
            with self._on_host_unless_placed():
                self.write_shards(self.cut.split(value))

    def checked(self, value: Any) -> tf.Tensor:
        with self._on_host_unless_placed():
            return super().checked(value)

    def numpy(self) -> Any:
        if not tf.executing_eagerly():
            return self.storage.numpy()  # This raises a plain variable's error.
        with tf.device(host_of(self.strategy)):
            return self.cut.join(self.read_shards()).numpy()

    def read_shards(self) -> list[tf.Tensor]:
        """Each shard's value, on its own device."""
        values = []
        for shard in self.shards:
            with tf.device(shard.device):
                values.append(tf.raw_ops.ReadVariableOp(resource=shard.handle, dtype=self.dtype))
        return values

    def write_shards(self, values: Sequence[tf.Tensor]) -> None:
        for shard, value in zip(self.shards, values):
            with tf.device(shard.device):
                runtime.assign_here(shard, value)

    def look_up(self, ids: tf.Tensor) -> tf.Tensor:
        """These rows, on the current device. Each crosses once, however often it is asked for."""
        cut, flat = self.cut, tf.reshape(ids, [-1])
        distinct, repeats = tf.unique(flat if flat.dtype == tf.int32 else tf.cast(flat, tf.int64))
        places, rows = ([], [distinct] * cut.count) if cut.axis else cut.route(distinct)
        found = []
        for shard, own in zip(self.shards, rows):
            with tf.device(shard.device):
                found.append(_rows_of(shard, own))
        if not cut.axis:
            repeats = tf.gather(tf.math.invert_permutation(tf.concat(places, 0)), repeats)
        result = tf.gather(cut.join(found), tf.reshape(repeats, tf.shape(ids)))
        result.set_shape(ids.shape.concatenate(cut.shape[1:]))
        return result

    def is_anchor(self, handle: Any) -> bool:
        return handle is self._anchor

    def _new_shard(self, value: tf.Tensor, name: str, device: str) -> tf.Variable:
        shard = runtime.plain_variable(lambda: tf.identity(value), device, name=name)
        anchors.link(shard.handle, self)
        return shard

    def _watched_anchor(self) -> Any:
        func_graphs.watch(self)
        return self._anchor

    def _on_host_unless_placed(self) -> contextlib.AbstractContextManager[Any]:
        """Saving and loading choose no device, and TensorFlow would take the first GPU."""
        if anchors.is_eager_without_device():
            return tf.device(host_of(self.strategy))
        return contextlib.nullcontext()


def _rows_of(shard: tf.Variable, rows: tf.Tensor) -> tf.Tensor:
    if shard.dtype.name.startswith("float8"):  # ResourceGather has no kernel for these.
        return tf.gather(tf.raw_ops.ReadVariableOp(resource=shard.handle, dtype=shard.dtype), rows)
    return tf.raw_ops.ResourceGather(resource=shard.handle, indices=rows, dtype=shard.dtype)


def host_of(strategy: Any) -> str:
    """The CPU of the strategy's own worker."""
    first = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    return first.replace(device_type="CPU", device_index=0).to_string()


def require_replicas_own_graph(what: str) -> None:
    """In a replica, raises an error unless the replicas can stop here and wait for each other."""
    if not distribute.in_replicas_own_graph():
        raise RuntimeError(
            f"{what} once for all replicas, since a variable is sharded or has one copy. That "
            "cannot be done inside a function, cond or loop that a replica has opened. Do it in "
            "the function that `strategy.run` is given, or use `strategy.partition`."
        )
