# ruff: noqa: SLF001
"""What our multi-worker strategy overrides in TensorFlow's: its server, variables and scope."""

from __future__ import annotations

import contextvars
from typing import Any

import tensorflow as tf

from shared_vars._tf import cluster, keras_owners, runtime, variable_makers
from shared_vars._tf.classes import mix_in, require
from shared_vars.collectives import through_collective
from shared_vars.workers import arrival, coordination, sigterm
from shared_vars.workers.agreement import Agreement, stated_by
from shared_vars.workers.peers import Peers
from shared_vars.workers.roster import Roster

_LONGEST_HEARTBEAT_TIMEOUT = 10.0  # TensorFlow's default, so we notice a dead worker no later.


class OneServerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Starts the process's server once all workers have arrived, or keeps the one that it has.

    TensorFlow resets it for each new strategy, and so drops the collectives in which faster workers
    already wait for this one.
    """

    def __init__(
        self,
        cluster_resolver: Any,
        communication_options: Any,
        roster: Roster | None,
        timeout: float,
    ) -> None:
        if roster is not None and not cluster.runtime_started():
            arrival.wait_for_cluster(roster, timeout, getattr(cluster_resolver, "port", None))
            coordination.set_timeouts(
                roster, arrival=timeout, heartbeat=min(timeout / 2, _LONGEST_HEARTBEAT_TIMEOUT)
            )
        if _serves(cluster_resolver):
            require(cluster.CollectiveAllReduceExtended, "_enable_check_health")
            options = communication_options or tf.distribute.experimental.CommunicationOptions()
            extended = _OnRunningServer(self, cluster_resolver, options)
            tf.distribute.Strategy.__init__(self, extended)
        else:
            with sigterm.handler_kept():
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


# Receives the description and the initial value of the variable being made, if that is eager.
_eager_value: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("eager_value")


def agree_on_variables(extended: Any, peers: Peers) -> None:
    """From now on, each variable that the strategy makes is compared among the workers."""
    mix_in(extended, _AgreeingExtended)
    extended._agreement = Agreement(peers)


class _AgreeingExtended:
    """For the StrategyExtended of a strategy that has peers."""

    _agreement: Agreement

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        values: list[Any] = []
        token = _eager_value.set(values)
        try:
            variable = super()._create_variable(next_creator, **kwargs)  # type: ignore[misc]
        finally:
            _eager_value.reset(token)
        for stated, value in values:
            if isinstance(variable, tf.distribute.DistributedValues):
                self._agreement.add(stated, value, variable._values)
            else:  # It is sharded, so the chief's value passes through the host, and at once.
                with tf.init_scope():
                    whole = runtime.plain_variable(value)
                    self._agreement.add(stated, value, [whole])
                    self._agreement.settle()
                    variable.assign(whole)
        return variable

    def _call_for_each_replica(self, fn: Any, args: Any, kwargs: Any) -> Any:
        self._agreement.settle()
        return super()._call_for_each_replica(fn, args, kwargs)  # type: ignore[misc]


def initial_value(
    extended: Any, stock: Any, /, replica_id: int, device: str, primary_var: Any, **kwargs: Any
) -> Any:
    """A copy's initializer. An eager one is this worker's own, until the variable is settled.

    `stock` is TensorFlow's `_get_variable_creator_initial_value`, and takes the same arguments.
    """
    if replica_id > 0 or not isinstance(extended, _AgreeingExtended):
        return stock(replica_id, device, primary_var, **kwargs)
    stated, eager_value = stated_by(kwargs), _eager_value.get()

    def broadcast(value: tf.Tensor) -> tf.Tensor:
        arguments = {**kwargs, "initial_value": value, "dtype": value.dtype}
        return stock(replica_id, device, primary_var, **arguments)()

    def initializer() -> tf.Tensor:
        with tf.device(device):
            value = kwargs["initial_value"]
            value = value() if callable(value) else value
            if isinstance(value, tf.__internal__.tracking.CheckpointInitialValue):
                value = value.wrapped_value
            value = tf.convert_to_tensor(value, kwargs.get("dtype"))
            if not value.dtype.is_numeric and not value.dtype.is_bool:
                raise TypeError(
                    f"Workers can share only numbers and booleans, but '{stated['path']}' has "
                    f"dtype {value.dtype.name}. Make it outside the strategy's scope."
                )
            if tf.executing_eagerly():
                eager_value.append((stated, value))
                return value
            extended._agreement.check_now(stated, value)
            return through_collective(broadcast, value, device)

    return initializer


class WithOwnScope:
    """For the StrategyExtended of a strategy with or without peers."""

    def _scope(self, strategy: Any) -> Any:
        agreement = self._agreement if isinstance(self, _AgreeingExtended) else None
        return _ClusterScope(super()._scope(strategy), agreement)  # type: ignore[misc]


class _ClusterScope:
    """Keras 3 models made in it save whole files. At its end, new variables are settled."""

    def __init__(self, scope: Any, agreement: Agreement | None) -> None:
        self._scope, self._agreement = scope, agreement

    def __enter__(self) -> Any:
        outer = variable_makers.active_creators()
        strategy = self._scope.__enter__()
        for creator in variable_makers.active_creators():
            if creator not in outer:
                keras_owners.on_new_layer(creator, _adopt_layer)
        return strategy

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._scope.__exit__(kind, error, traceback)
        if self._agreement and kind is None and not tf.distribute.has_strategy():
            self._agreement.settle()


def _adopt_layer(layer: Any) -> None:
    from shared_vars.keras_steps.cluster_fit import saving  # The program has imported Keras by now.

    saving.adopt(layer)
