# ruff: noqa: SLF001
"""What our multi-worker strategy overrides in TensorFlow's: its server, variables and scope."""

from __future__ import annotations

import contextvars
from typing import Any

import tensorflow as tf

from shared_vars._tf import cluster, runtime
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

    def _get_variable_creator_initial_value(
        self, replica_id: int, device: str, primary_var: Any, **kwargs: Any
    ) -> Any:
        """A copy's initializer. An eager one is this worker's own, until it is settled."""
        stock = super()._get_variable_creator_initial_value  # type: ignore[misc]
        if replica_id > 0:
            return stock(replica_id, device, primary_var, **kwargs)
        stated, eager_value = stated_by(kwargs), _eager_value.get()

        def broadcast(value: tf.Tensor) -> tf.Tensor:
            arguments = {**kwargs, "initial_value": value, "dtype": value.dtype}
            return stock(replica_id, device, primary_var, **arguments)()

        def initializer() -> tf.Tensor:
            with tf.device(device):
                value = _initial_tensor(kwargs, stated["path"])
                if tf.executing_eagerly():
                    eager_value.append((stated, value))
                    return value
                self._agreement.check_now(stated, value)
                return through_collective(broadcast, value, device)

        return initializer

    def _scope(self, strategy: Any) -> Any:
        return _SettlingScope(super()._scope(strategy), self._agreement)  # type: ignore[misc]


def _initial_tensor(arguments: dict[str, Any], path: str) -> tf.Tensor:
    value = runtime.initial_tensor(arguments)
    if not value.dtype.is_numeric and not value.dtype.is_bool:
        raise TypeError(
            f"Workers can share only numbers and booleans, but '{path}' has "
            f"dtype {value.dtype.name}. Make it outside the strategy's scope."
        )
    return value


class _SettlingScope:
    """At its end, the workers settle their new variables."""

    def __init__(self, scope: Any, agreement: Agreement) -> None:
        self._scope, self._agreement = scope, agreement

    def __enter__(self) -> Any:
        return self._scope.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._scope.__exit__(kind, error, traceback)
        if kind is None and not tf.distribute.has_strategy():
            self._agreement.settle()
