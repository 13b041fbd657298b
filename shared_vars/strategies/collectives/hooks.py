"""Collective keys that survive control flow, threads and several strategies in a process.

All members of a collective must name it by one group key and one instance key, and no two
collectives in flight, or of different shapes, may share both. TensorFlow feeds instance keys to a
traced function from Python, one per device and call. Conds and loops cannot pass them on to a
nested function, a loop reuses one key for every shape, and two threads can interleave their draws.
Here a counter in the graph hands out a key each time a collective runs.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from shared_vars._tf import collective_internals as internals
from shared_vars._tf.classes import added, mix_in

_GROUPS_PER_STRATEGY = 64
# Every worker makes the same multi-worker strategies, but may make local ones of its own.
_group_bases = {
    False: itertools.count(1 << 20, _GROUPS_PER_STRATEGY),
    True: itertools.count(1 << 30, _GROUPS_PER_STRATEGY),
}
# Eager collectives keep TensorFlow's instance keys, which count up from 100.
_JOINT_KEYS = range(1 << 29, 3 << 29)
_SOLO_KEYS = range(3 << 29, (1 << 31) - 1)


def reserve_group_keys(strategy: Any) -> None:
    """Call before the strategy's own `__init__`."""
    strategy._collective_key_base = _new_base(strategy)


def reserve_group_keys_for_copy(strategy: Any, memo: dict[int, Any]) -> None:
    """Call before `copy.deepcopy`, under which all copies would use the same keys."""
    keys = getattr(strategy.extended, "_collective_keys", None)
    if keys is not None and tf.compat.v1.executing_eagerly_outside_functions():
        memo[id(keys)] = type(keys)(group_key_start=1 + _new_base(strategy))


def _new_base(strategy: Any) -> int:
    return next(_group_bases[isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)])


def set_up(extended: Any) -> None:
    """Call after the strategy's own `__init__`."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return  # TF1 graphs use static keys.
    counters: dict[object, _Counter] = {}

    def counter(name: object, keys: range, device: str) -> _Counter:
        if name not in counters:
            counters[name] = _Counter(keys, device)
        return counters[name]

    for ops in vars(extended).values():
        if isinstance(ops, internals.CollectiveAllReduce):
            _form_local_group(ops)
            mix_in(ops, _JointLaunches)
            ops._tracing = threading.local()
            for launcher in ops._launchers:
                mix_in(launcher, _GraphKeys)
                group, device = launcher._group_key, launcher._device
                launcher._tracing = ops._tracing
                launcher._joint = counter(group, _JOINT_KEYS, device)
                launcher._solo = counter((group, device), _SOLO_KEYS, device)


def _form_local_group(ops: Any) -> None:
    """Runs a group's first collective, so that no step has to.

    If a replica fails while the others wait for their group to form, TensorFlow aborts every
    collective in the process for good. Once the group has formed, only that step fails.
    """
    if not 1 < len(ops._launchers) == ops._group_size:
        return
    ring = tf.distribute.experimental.CommunicationOptions(implementation="RING")  # Not NCCL.
    zeros = []
    for launcher in ops._launchers:  # A device that cannot start fails here, before any waits.
        with tf.init_scope(), tf.device(launcher._device):
            zeros.append(tf.zeros([]))

    def join(launcher: Any, zero: tf.Tensor) -> None:
        with internals.eager_mode():
            launcher.all_reduce(zero, options=ring)

    with ThreadPoolExecutor(ops._group_size) as pool:
        list(pool.map(join, ops._launchers, zeros))


class _Counter:
    """Hands out each key once, atomically, from the host of `device`."""

    def __init__(self, keys: range, device: str) -> None:
        self._limit = keys.stop
        self._device = internals.get_host_for_device(device)
        with tf.init_scope(), tf.device(self._device):
            self._next = internals.ResourceVariable(
                keys.start, trainable=False, dtype=tf.int32, name="collective_key"
            )

    def draw(self) -> Any:
        with internals.stop_recording(), tf.device(self._device):
            return tf.raw_ops.ResourceCountUpTo(
                resource=self._next.handle, limit=self._limit, T=tf.int32
            )


class _Launch:
    """A reduction being traced for all local devices: each one's nth collective gets key n."""

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._keys: list[Any] = []
        self._used: collections.Counter[str] = collections.Counter()

    def key(self, device: str, counter: _Counter) -> Any:
        if self._used[device] == len(self._keys):
            # Sparse reductions open a cond per device; the key must be visible in all of them.
            with self._graph.as_default():
                self._keys.append(counter.draw())
        self._used[device] += 1
        return self._keys[self._used[device] - 1]


class _JointLaunches:
    """For a CollectiveAllReduce."""

    _tracing: threading.local

    def _all_reduce_per_replica_values(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._launch():
            return super()._all_reduce_per_replica_values(*args, **kwargs)  # type: ignore[misc]

    def _batch_all_gather(self: Any, *args: Any, **kwargs: Any) -> Any:
        gather = super()._batch_all_gather  # type: ignore[misc]

        def launch() -> Any:
            with self._launch():
                return gather(*args, **kwargs)

        # An eager gather is traced in any case. Doing it here puts the launch in that trace.
        return tf.function(launch, autograph=False)() if tf.executing_eagerly() else launch()

    @added
    @contextlib.contextmanager
    def _launch(self) -> Iterator[None]:
        self._tracing.launch = None if tf.executing_eagerly() else _Launch()
        try:
            yield
        finally:
            self._tracing.launch = None


class _GraphKeys:
    """For a CollectiveReplicaLauncher."""

    _tracing: threading.local
    _joint: _Counter
    _solo: _Counter
    _device: str

    def _next_instance_key(self) -> Any:
        if not tf.inside_function():
            return super()._next_instance_key()  # type: ignore[misc]
        graph = tf.compat.v1.get_default_graph()
        if internals.in_xla(graph):
            return self._key_from_caller(graph)
        launch = getattr(self._tracing, "launch", None)
        return self._solo.draw() if launch is None else launch.key(self._device, self._joint)

    @added
    def _key_from_caller(self, graph: Any) -> Any:
        """XLA cannot run the counter, so the compiled function takes the key as an argument."""
        while graph.is_control_flow_graph:
            graph = graph.outer_graph
        spec = tf.TensorSpec([], tf.int32)
        with graph.as_default(), tf.control_dependencies(None):
            key = tf.compat.v1.placeholder(spec.dtype, spec.shape)
        graph._function_captures.add_or_replace(
            object(), lambda: [self._next_instance_key()], key, tracetype=spec, is_by_ref=True
        )
        return key
