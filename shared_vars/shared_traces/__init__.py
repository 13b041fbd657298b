"""Traces a step once for all replicas, if the strategy has `trace_once=True`.

With that option the user promises that it does not matter how often the step's Python runs. So a
trace that turns out not to suit every replica is dropped, and each replica then traces the step.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf import (
    autograph,
    collective_internals,
    distribute,
    func_graphs,
    keras_trainer,
)
from shared_vars.settings import settings_of
from shared_vars.shared_traces.arguments import Arguments
from shared_vars.shared_traces.refusal import CannotShare
from shared_vars.shared_traces.shared_trace import SharedTrace
from shared_vars.tracing_report import TracedRun, record


def run(
    strategy: Any,
    each_replica: Any,
    fn: Any,
    args: Any,
    kwargs: Any,
    keras_step: Any = None,
    *,
    original: Any = None,
) -> Any:
    """Returns what `strategy.run(fn, args, kwargs)` does.

    Args:
        strategy: One of ours.
        each_replica: Takes `fn`, `args` and `kwargs`, and calls `fn` once for each replica.
        fn: The step.
        args: Its arguments, which may be distributed.
        kwargs: Likewise.
        keras_step: If `fn` stands for a step of a Keras model, the model and the method's name.
        original: If `fn` wraps the user's step, that step. The report shows its name.
    """
    if tf.executing_eagerly():
        return each_replica(fn, args, kwargs)
    replicas = len(strategy.extended.worker_devices)
    name = keras_step[1] if keras_step else _name_of(fn if original is None else original)
    try:
        _check_setting(strategy)
        arguments = Arguments(args, kwargs, replicas)
        first_alike = [arguments.first_with_same_types(index) for index in range(replicas)]
        if len(set(first_alike)) == replicas:
            raise CannotShare("no two replicas have arguments of the same shapes")
    except CannotShare as refusal:
        record(strategy, TracedRun(name, replicas, replicas, str(refusal)))
        first_alike = []
    if not first_alike:
        return each_replica(fn, args, kwargs)

    step = autograph.converted(fn)
    xla = keras_step is not None and keras_trainer.wants_xla(keras_step[0])
    traces: dict[int, SharedTrace] = {}

    @autograph.unconverted
    def replica(*args: Any, **kwargs: Any) -> Any:
        index = distribute.replica_index()
        if index == 0:  # The replicas' threads take turns, in order.
            try:
                made = {
                    x: SharedTrace(strategy, step, arguments, x, xla=xla)
                    for x in sorted(set(first_alike))
                }
                traces.update(made)
                compiled = all(trace.compiled for trace in made.values())
                record(strategy, TracedRun(name, replicas, len(traces), compiled=compiled))
            except CannotShare as refusal:
                func_graphs.abandon_trace(refusal)
                record(strategy, TracedRun(name, replicas, replicas, str(refusal)))
        return traces[first_alike[index]].call(index) if traces else step(*args, **kwargs)

    return each_replica(replica, args, kwargs)


def _name_of(fn: Any) -> str:
    step = func_graphs.without_autograph(fn)
    return getattr(step, "__name__", type(step).__name__)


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
