"""What our multi-worker strategy overrides in TensorFlow's: its server and initial values."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf import cluster
from shared_vars._tf.classes import require
from shared_vars.collectives import through_collective
from shared_vars.workers.roster import Roster


class OneServerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Leaves the process's server alone if it already serves this cluster.

    TensorFlow resets it for each new strategy, and so drops the collectives in which faster workers
    already wait for this one.
    """

    def __init__(self, cluster_resolver: Any, communication_options: Any) -> None:
        if _serves(cluster_resolver):
            require(cluster.CollectiveAllReduceExtended, "_enable_check_health")
            options = communication_options or tf.distribute.experimental.CommunicationOptions()
            extended = _OnRunningServer(self, cluster_resolver, options)
            tf.distribute.Strategy.__init__(self, extended)
        else:
            super().__init__(cluster_resolver, communication_options)


class _OnRunningServer(cluster.CollectiveAllReduceExtended):
    _std_server_started = True
    _enable_check_health = False  # The coordination service has its own heartbeat.


def _serves(resolver: Any) -> bool:
    server = cluster.running_server()
    if server is None or not tf.executing_eagerly() or Roster.of(resolver) is None:
        return False
    wanted = cluster.spec_of(resolver).as_cluster_def(), resolver.task_type, resolver.task_id
    return (server.cluster, server.job_name, server.task_index) == wanted


def initial_value(
    extended: Any, stock: Any, /, replica_id: int, device: str, primary_var: Any, **kwargs: Any
) -> Any:
    """A copy's initializer. A worker's first copy is checked, and then takes the chief's value.

    `stock` is TensorFlow's `_get_variable_creator_initial_value`, and takes the same arguments.
    """
    agreement = getattr(extended, "shared_vars_agreement", None)
    if agreement is None or replica_id > 0:
        return stock(replica_id, device, primary_var, **kwargs)
    check = agreement(kwargs)

    def broadcast(value: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly():
            return _from_chief(extended, value, device)
        arguments = {**kwargs, "initial_value": value, "dtype": value.dtype}
        return stock(replica_id, device, primary_var, **arguments)()

    def initializer() -> tf.Tensor:
        with tf.device(device):
            value = kwargs["initial_value"]
            value = value() if callable(value) else value
            if isinstance(value, tf.__internal__.tracking.CheckpointInitialValue):
                value = value.wrapped_value
            value = tf.convert_to_tensor(value, kwargs.get("dtype"))
            check(value)
            return through_collective(broadcast, value, device)

    return initializer


def _from_chief(extended: Any, value: tf.Tensor, device: str) -> tf.Tensor:
    """TensorFlow's broadcast has its key as an attribute, so it builds a kernel every time."""
    group = extended._collective_keys.get_group_key([device])
    keys = {
        "group_size": extended._num_workers,
        "group_key": group,
        "instance_key": extended._collective_keys.get_instance_key(group, device),
    }
    if extended._is_chief:
        tf.raw_ops.CollectiveBcastSendV2(input=value, **keys)
        return value
    return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(value), T=value.dtype, **keys)
