# ruff: noqa: SLF001
"""Makes TensorFlow's collective classes use our keys, the replicas' order and every dtype."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import collective_internals as internals
from shared_vars._tf import distribute
from shared_vars._tf.classes import added, mix_in
from shared_vars.collectives import keys
from shared_vars.collectives.carriers import through_collective
from shared_vars.collectives.member import Member, in_replica_order

# By the local devices and the size of the whole group. An entry lasts as long as TensorFlow's own
# record of the group does, which is until the process ends.
_device_sets: dict[tuple[frozenset[str], int], _DeviceSet] = {}
_device_sets_lock = threading.Lock()


def reserve_group_keys(strategy: Any) -> None:
    """Call before the strategy's own `__init__`."""
    strategy._collective_key_base = _new_base(strategy)


def reserve_group_keys_for_copy(strategy: Any, memo: dict[int, Any]) -> None:
    """Call before `copy.deepcopy`, under which all copies would use the same keys."""
    table = getattr(strategy.extended, "_collective_keys", None)
    if table is not None and tf.compat.v1.executing_eagerly_outside_functions():
        memo[id(table)] = type(table)(group_key_start=1 + _new_base(strategy))


def _new_base(strategy: Any) -> int:
    cluster = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return keys.new_group_base(across_workers=cluster)


def set_up(extended: Any) -> None:
    """Call after the strategy's own `__init__`."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return  # TF1 graphs use static keys.
    for ops in vars(extended).values():
        if isinstance(ops, internals.CollectiveAllReduce) and not isinstance(ops, _AllDevices):
            _specialize(ops, worker=getattr(extended, "_id_in_cluster", 0))
        elif isinstance(ops, internals.AllReduceCrossDeviceOps):
            mix_in(ops, _AnyBatch)
    # Nested functions cannot reach `cross_device_ops`, and must not use NCCL in their place.
    has_collectives = distribute.collective_ops(extended) is not None
    chosen = has_collectives and distribute.chooses_its_reductions(extended)
    if chosen and not isinstance(extended._cross_device_ops, tf.distribute.NcclAllReduce):
        internals.avoid_nccl(extended)


def group_for_replicas(extended: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a scope in which a replica's thread uses the calling thread's group."""
    groups = getattr(distribute.collective_ops(extended), "_groups", None)
    if groups is None:
        return contextlib.nullcontext
    return functools.partial(groups.borrowing, groups.lease())


def _specialize(ops: Any, worker: int) -> None:
    with _device_sets_lock:
        members = frozenset(ops._devices), ops._group_size
        if members not in _device_sets:
            _device_sets[members] = _DeviceSet(ops)
        shared = _device_sets[members]
    mix_in(ops, _AllDevices)
    ops._tracing, ops._groups, ops._lock = _Tracing(), shared.groups, shared.eager_lock
    # Strategies that different threads make, as in a parallel sweep, get different defaults.
    default_group = shared.groups.lease()
    first_id = worker * len(ops._devices) if shared.groups.across_workers else 0
    for replica_id, launcher in enumerate(ops._launchers, first_id):
        mix_in(launcher, _OneDevice)
        launcher._group_key, launcher._collective_keys = shared.eager_group, shared.eager_keys
        launcher._ordering_token = shared.tokens[launcher._device]
        launcher._groups, launcher._default_group = shared.groups, default_group
        launcher._tracing, launcher._replica_id = ops._tracing, replica_id


class _DeviceSet:
    """What all strategies over the same devices share, taken from the first one's `ops`.

    Attributes:
        groups: The groups of traced collectives.
        tokens: Each device's ordering token, so that a function that uses two strategies runs
            their collectives, which may have equal keys, one after another.
        eager_group: The group key of eager collectives.
        eager_keys: TensorFlow's counter of their instance keys.
        eager_lock: Lets one thread at a time run them.
    """

    def __init__(self, ops: Any) -> None:
        first = ops._launchers[0]
        self.groups = keys.Groups(first._group_key, ops._devices, ops._group_size)
        self.tokens = {launcher._device: launcher._ordering_token for launcher in ops._launchers}
        self.eager_group, self.eager_keys = first._group_key, first._collective_keys
        self.eager_lock = ops._lock


class _Tracing(threading.local):
    same_shapes = False
    """Whether this thread is tracing a reduction for all devices, with equal shapes on each."""


class _AllDevices:
    """For a CollectiveAllReduce."""

    def _all_reduce_per_replica_values(self: Any, reduce_op: Any, values: Any, options: Any) -> Any:
        self._tracing.same_shapes = all(
            getattr(part, "shape", None) == getattr(value.values[0], "shape", None)
            for value in values
            for part in value.values
        )
        try:
            return super()._all_reduce_per_replica_values(reduce_op, values, options)  # type: ignore[misc]
        finally:
            self._tracing.same_shapes = False

    def _batch_all_gather(self: Any, *args: Any, **kwargs: Any) -> Any:
        gather = functools.partial(super()._batch_all_gather, *args, **kwargs)  # type: ignore[misc]
        if not tf.executing_eagerly():
            return gather()
        # TensorFlow would trace it too, but with AutoGraph, which is slow to convert our code.
        return tf.function(lambda: gather(), autograph=False).get_concrete_function()()


class _AnyBatch:
    """For a NcclAllReduce or a HierarchicalCopyAllReduce."""

    def _do_batch_all_reduce(self: Any, reduce_op: Any, values: Any) -> Any:
        """TensorFlow concatenates the batch, which fails if it holds several dtypes."""
        results: dict[int, Any] = {}
        for dtype in dict.fromkeys(x.values[0].dtype for x in values):
            group = {at: x for at, x in enumerate(values) if x.values[0].dtype == dtype}
            alike = list(group.values())
            if _suits(self._all_reduce_alg, alike[0].values):
                sums = super()._do_batch_all_reduce(reduce_op, alike)  # type: ignore[misc]
            else:
                sums = self._simple_cross_replica_ops.batch_reduce(reduce_op, [*zip(alike, alike)])
            results.update(zip(group, sums))
        return [results[at] for at in range(len(values))]


def _suits(algorithm: str, terms: Any) -> bool:
    if algorithm != "nccl":  # It adds up two equal halves, and would leave an odd device out.
        return len(terms) % 2 == 0
    on_gpus = all(tf.DeviceSpec.from_string(x.device).device_type == "GPU" for x in terms)
    return on_gpus and terms[0].dtype in (tf.float16, tf.float32, tf.float64, tf.int64)


class _OneDevice:
    """For a CollectiveReplicaLauncher. Eager and compiled collectives stay TensorFlow's."""

    def all_reduce(self: Any, value: Any, control_input: Any = None, options: Any = None) -> Any:
        with tf.device(self._device):
            value = tf.convert_to_tensor(value)
            if not _traced_for_runtime():
                stock = super().all_reduce  # type: ignore[misc]
                stock = functools.partial(stock, control_input=control_input, options=options)
                return through_collective(stock, value, self._device, summed=True)
            equal = (
                not self._groups.across_workers
                and value.shape.is_fully_defined()
                and self._tracing.same_shapes
            )
            compare = self._group_size > 1 and not equal
            return self.member(options).sum(value, compare_sizes=compare)

    def batch_all_reduce(self: Any, packs: Any, options: Any = None) -> Any:
        """TensorFlow concatenates each pack, which fails if it holds several dtypes."""
        tensors: list[Any] = []
        places: dict[tuple[int, Any], list[int]] = {}
        for number, pack in enumerate(packs):
            for tensor in pack:
                places.setdefault((number, getattr(tensor, "dtype", None)), []).append(len(tensors))
                tensors.append(tensor)
        packs = [[tensors[at] for at in group] for group in places.values()]
        sums = super().batch_all_reduce(packs, options)  # type: ignore[misc]
        by_place = dict(zip((at for group in places.values() for at in group), sums))
        return [by_place[at] for at in range(len(tensors))]

    def all_gather(self: Any, value: Any, axis: Any, options: Any = None) -> Any:
        if not _traced_for_runtime():
            return super().all_gather(value, axis, options)  # type: ignore[misc]
        with tf.device(self._device):
            value = tf.convert_to_tensor(value)
            if isinstance(axis, int) and axis == 0:
                return self.member(options).concatenate([value])[0]
            axes, axis = tf.range(tf.rank(value)), tf.cast(axis, tf.int32)
            swap = tf.where(tf.equal(axes, 0), axis, tf.where(tf.equal(axes, axis), 0, axes))
            (joined,) = self.member(options).concatenate([tf.transpose(value, swap)])
            joined = tf.transpose(joined, swap)
        known_axis = tf.get_static_value(axis)
        if known_axis is not None and value.shape.rank is not None:
            joined.set_shape([None if at == known_axis else n for at, n in enumerate(value.shape)])
        return joined

    def all_reduce_indexed_slices(self: Any, slices: Any, options: Any = None) -> Any:
        if not _traced_for_runtime():
            return super().all_reduce_indexed_slices(slices, options)  # type: ignore[misc]
        with tf.device(self._device):
            parts = [tf.convert_to_tensor(part) for part in (slices.values, slices.indices)]
            return tf.IndexedSlices(*self.member(options).concatenate(parts), slices.dense_shape)

    def _all_gather(self: Any, value: Any, options: Any) -> Any:
        stock = functools.partial(super()._all_gather, options=options)  # type: ignore[misc]
        with tf.device(self._device):
            ids = stock(tf.constant([self._replica_id], tf.int64))
            joined = through_collective(stock, tf.convert_to_tensor(value), self._device)
            parts = tf.reshape(joined, tf.concat([[self._group_size], tf.shape(value)], 0))
            return tf.reshape(in_replica_order(parts, ids), tf.shape(joined))

    def _next_instance_key(self) -> Any:
        if tf.inside_function() and internals.in_xla(tf.compat.v1.get_default_graph()):
            return 0  # XLA numbers its collectives itself, and reads only the group key.
        return super()._next_instance_key()  # type: ignore[misc]

    @added
    def member(self: Any, options: Any) -> Member:
        options = self._options.merge(options)
        return Member(
            device=self._device,
            replica_id=self._replica_id,
            groups=self._groups,
            default_group=self._default_group,
            token=self._get_ordering_token(),
            options=options,
        )


def _traced_for_runtime() -> bool:
    """Whether ops go into a function that TensorFlow's runtime will run, and not XLA."""
    return (
        not tf.executing_eagerly()
        and tf.inside_function()
        and not internals.in_xla(tf.compat.v1.get_default_graph())
    )
