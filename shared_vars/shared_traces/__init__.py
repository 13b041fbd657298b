"""Traces a step once for all replicas, where that cannot change what it computes.

`python_checks` first shows that the step's Python does the same each time and leaves nothing
behind. So a trace that later turns out to be unfit can be dropped, and each replica then traces.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import (
    autograph,
    collective_internals,
    distribute,
    func_graphs,
    keras_compiling,
)
from shared_vars.settings import settings_of
from shared_vars.shared_traces import python_checks
from shared_vars.shared_traces.arguments import Arguments
from shared_vars.shared_traces.refusal import CannotShare
from shared_vars.shared_traces.shared_trace import SharedTrace
from shared_vars.shared_traces.tracing_report import TracedRun, TracingReport

_RUNS_KEPT = 32
_history: weakref.WeakKeyDictionary[Any, collections.deque[TracedRun]] = weakref.WeakKeyDictionary()


def run(
    strategy: Any, each_replica: Any, fn: Any, args: Any, kwargs: Any, keras_step: Any = None
) -> Any:
    """Returns what `strategy.run(fn, args, kwargs)` does.

    Args:
        strategy: One of ours.
        each_replica: Takes `fn`, `args` and `kwargs`, and calls `fn` once for each replica.
        fn: The step.
        args: Its arguments, which may be distributed.
        kwargs: Likewise.
        keras_step: If `fn` stands for a step of a Keras model, the model and the method's name.
    """
    if tf.executing_eagerly():
        return each_replica(fn, args, kwargs)
    replicas = len(strategy.extended.worker_devices)
    history = _history.setdefault(strategy, collections.deque(maxlen=_RUNS_KEPT))
    name = keras_step[1] if keras_step else python_checks.name_of(fn)
    try:
        _check_setting(strategy)
        arguments = Arguments(args, kwargs, replicas)
        likes = [arguments.first_like(index) for index in range(replicas)]
        if len(set(likes)) == replicas:
            raise CannotShare("no two replicas have arguments of the same shapes")
        guard = python_checks.check(fn, arguments.examples(), keras_step)
    except CannotShare as refusal:
        history.append(TracedRun(name, replicas, replicas, str(refusal)))
        likes = []
    if not likes:
        return each_replica(fn, args, kwargs)

    step = autograph.converted(fn)
    xla = keras_step is not None and keras_compiling.was_denied_xla(keras_step[0])
    traces: dict[int, SharedTrace] = {}

    @autograph.unconverted
    def replica(*args: Any, **kwargs: Any) -> Any:
        index = distribute.replica_index()
        if index == 0:  # The replicas' threads take turns, in order.
            try:
                with guard:
                    made = {
                        x: SharedTrace(strategy, step, arguments, x, xla=xla)
                        for x in sorted({*likes})
                    }
                traces.update(made)
                compiled = all(trace.compiled for trace in made.values())
                history.append(TracedRun(name, replicas, len(traces), compiled=compiled))
            except CannotShare as refusal:
                func_graphs.forget_first_traces(refusal)
                history.append(TracedRun(name, replicas, replicas, str(refusal)))
        return traces[likes[index]].call(index) if traces else step(*args, **kwargs)

    return each_replica(replica, args, kwargs)


def report(strategy: Any) -> TracingReport:
    """Whether the strategy's latest traced runs shared a trace, and why not."""
    return TracingReport(tuple(_history.get(strategy, ())))


def _check_setting(strategy: Any) -> None:
    settings, devices = settings_of(strategy), strategy.extended.worker_devices
    if settings is None or not settings.trace_once:
        raise CannotShare("trace_once is off")
    if len(devices) == 1:
        raise CannotShare("there is one replica")
    if distribute.collective_ops(strategy.extended) is None:
        raise CannotShare("the strategy has no collectives")
    specs = map(tf.DeviceSpec.from_string, devices)
    kinds = {(spec.job, spec.task, spec.device_type) for spec in specs}
    if len(kinds) > 1 or kinds.pop()[2] not in ("CPU", "GPU"):
        raise CannotShare("the devices are not all CPUs or all GPUs of one machine")
    if not (tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()):
        raise CannotShare("it is in a TF1 graph")
    if collective_internals.in_xla(tf.compat.v1.get_default_graph()):
        raise CannotShare("it is in a function that XLA compiles")
    if distribute.is_exporting():
        raise CannotShare("it is being exported")
