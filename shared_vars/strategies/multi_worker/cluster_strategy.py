"""The strategy for several machines."""

from __future__ import annotations

import atexit
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import cluster
from shared_vars.rewrite.options import Mode
from shared_vars.strategies import devices
from shared_vars.strategies.mixin import StrategyMixin
from shared_vars.strategies.multi_worker import cluster_overrides
from shared_vars.workers import loopback, tf_config, watchdog
from shared_vars.workers.peers import DEFAULT_TIMEOUT, Peers, peers_of
from shared_vars.workers.roster import Roster

_LONGEST_TIMEOUT = 30 * 24 * 3600
_LONGEST_WAIT_AT_EXIT = 5.0
_NARROW_DTYPES = (tf.bool, tf.int8, tf.int16, tf.uint8, tf.uint16)


class MultiWorkerMirroredStrategy(StrategyMixin, cluster_overrides.OneServerStrategy):
    """TensorFlow's class of this name, with checked sharing, the merged path and checked workers.

    Workers that build different models all get a `VariableMismatchError`. A worker that never
    arrives, fails to make a variable, is stuck, exits or dies gives the others a
    `tf.errors.OpError`. Without `TF_CONFIG`, the process is the only worker.

    >>> strategy = MultiWorkerMirroredStrategy(timeout=60)
    >>> strategy.num_replicas_in_sync >= 1
    True

    Args:
        cluster_resolver: As for TensorFlow's class. The default reads `TF_CONFIG`.
        communication_options: As for TensorFlow's class.
        merge: "auto", "all" or "off".
        timeout: How many seconds to wait for the other workers to arrive, to make a variable, or
            to call `check_replicas`. A step that waits this long logs a warning, which names the
            worker that it waits for. A death is noticed sooner.
        give_up_after: How many seconds a step may wait before it fails. It is at least `timeout`.
        **switches: The other arguments of `StrategyMixin`.
    """

    def __init__(
        self,
        cluster_resolver: Any = None,
        communication_options: Any = None,
        *,
        merge: Mode = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        give_up_after: float = watchdog.DEFAULT_LIMIT,
        **switches: Any,
    ) -> None:
        timeout = _checked_seconds("timeout", timeout)
        give_up_after = max(_checked_seconds("give_up_after", give_up_after), timeout)
        from_environment = tf.distribute.cluster_resolver.TFConfigClusterResolver
        resolver = cluster_resolver or from_environment()
        if type(resolver) is from_environment:
            tf_config.check(*cluster.task_given_to(resolver))
        roster = Roster.of(resolver) if tf.executing_eagerly() else None
        super().__init__(resolver, communication_options, roster, timeout, merge=merge, **switches)
        devices.warn_if_one_cpu(self, "For more workers, list them in `TF_CONFIG`.")
        if cluster.running_server() is not None:
            loopback.confine(cluster.running_server())
        peers = None if roster is None else peers_of(self, timeout)
        if peers is not None:
            watchdog.watchdog_of(peers.roster).set_times(timeout, give_up_after)
            cluster_overrides.agree_on_variables(self.extended, peers)
            atexit.register(peers.leave, min(timeout / 2, _LONGEST_WAIT_AT_EXIT))
            _require_equal_devices(peers, self.extended.worker_devices)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """As TensorFlow's, but also takes two things that it refuses and Keras 3's `fit` passes.

        They are a nest of values, reduced one by one, and a scalar with `axis=0`, taken as one row.
        """
        if tf.nest.is_nested(value) and any(map(_is_distributed, tf.nest.flatten(value))):
            return tf.nest.map_structure(
                lambda leaf: self.reduce(reduce_op, _widened(leaf), axis), value
            )
        first = self.experimental_local_results(value)[0]
        scalar = tf.is_tensor(first) and first.shape.rank == 0
        return super().reduce(reduce_op, value, None if scalar and axis == 0 else axis)


def _require_equal_devices(peers: Peers, devices: Sequence[str]) -> None:
    """TensorFlow takes each worker to have as many devices as this one, and would wait for ever."""
    kind = tf.DeviceSpec.from_string(devices[0]).device_type
    mine = f"{len(devices)} {kind}{'s' * (len(devices) > 1)}"
    everyone = peers.exchange("devices", mine, "making the strategy")
    if len(set(everyone)) > 1:
        counts = (f"{peers.roster.name(rank)} has {each}" for rank, each in enumerate(everyone))
        raise ValueError(
            f"Every worker needs the same number and type of devices, but {', '.join(counts)}. "
            "Hide the extra ones with CUDA_VISIBLE_DEVICES or tf.config.set_visible_devices."
        )


def _is_distributed(value: Any) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)


def _widened(value: Any) -> Any:
    """Booleans have no sum, and that of short integers, such as pixels, would overflow."""

    def widen(leaf: Any) -> Any:
        narrow = tf.is_tensor(leaf) and leaf.dtype in _NARROW_DTYPES
        return tf.cast(leaf, tf.int32) if narrow else leaf

    return tf.nest.map_structure(widen, value, expand_composites=True)


def _checked_seconds(name: str, seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}.")
    if not 0 < float(seconds) <= _LONGEST_TIMEOUT:
        raise ValueError(f"{name} must be over 0 seconds and at most 30 days, not {seconds!r}.")
    return float(seconds)
