"""A function for one device that runs on a strategy's replicas."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars import tracing_report
from shared_vars._tf import autograph, distribute, function_calls, functions, one_device
from shared_vars.partition import batches, dealing, tracing
from shared_vars.partition.arguments import Arguments
from shared_vars.partition.batches import Batch, Role
from shared_vars.partition.mesh import Mesh

_MOST_SHAPES = 1024


class Partitioned:
    """What `strategy.partition` returns.

    Args:
        strategy: The strategy.
        fn: The function.
        compiled: Whether XLA compiles the replicas' ops.
        relaxes: Whether a second shape gives a trace that serves many, as `reduce_retracing` does.
        hides_from_tapes: Whether a tape around a call ignores it. If not, that is an error.
        name: What reports call it.
        on_question: Is told when `fn` asks about the replicas, and may raise an error.
        inspect: Is shown each of `fn`'s graphs, and may raise an error.

    Attributes:
        leaves_rows_open: Whether even the first trace is made for any number of rows.
        failed_in_users_code: Whether the latest error came of running or tracing `fn` itself.
    """

    def __init__(
        self,
        strategy: Any,
        fn: Callable[..., Any],
        *,
        compiled: bool = False,
        relaxes: bool = False,
        hides_from_tapes: bool = False,
        name: str | None = None,
        on_question: Callable[[str], None] | None = None,
        inspect: Callable[[Any], None] | None = None,
    ) -> None:
        self.strategy, self._fn, self._mesh = strategy, fn, Mesh(strategy)
        self._compiled, self._relaxes = compiled, relaxes
        self._hides_from_tapes = hides_from_tapes
        self._name = name or getattr(fn, "__name__", type(fn).__name__)
        self._on_question, self._inspect = on_question, inspect
        self.leaves_rows_open = False
        self.failed_in_users_code = False
        self._traces: dict[Hashable, dict[Batch, Any]] = {}
        self._chosen: dict[Hashable, tuple[Any, Batch, list[Any]]] = {}

    @autograph.unconverted
    @functions.filter_traceback
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if one_device.current() is not None:  # The caller is being partitioned itself.
            return autograph.converted(self._fn)(*args, **kwargs)
        if distribute.in_replica_of(self.strategy):
            raise RuntimeError(
                f"{self._name} runs all replicas itself. Call it outside `strategy.run`."
            )
        arguments = Arguments(args, kwargs)
        if not tf.executing_eagerly():
            batch = batches.observe(self._mesh, arguments.tensors)
            return self._build(arguments, batch)
        if tf.config.functions_run_eagerly():
            return self.run_eagerly(*args, **kwargs)
        concrete, inputs = self._choose(arguments)
        with one_device.stop_recording() if self._hides_from_tapes else contextlib.nullcontext():
            return function_calls.call_flat(concrete, inputs)

    def concrete_function(self, /, *args: Any, **kwargs: Any) -> Any:
        """The trace that a call with these arguments would run."""
        return self._choose(Arguments(args, kwargs))[0]

    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function's Python on the whole batch, on the first device."""
        arguments, mesh = Arguments(args, kwargs), self._mesh
        batch = batches.from_census(arguments.tensors, self._census(arguments), len(mesh.devices))

        def join() -> list[Any]:
            pairs = zip(arguments.tensors, batch.roles)
            return [
                x if role is Role.WHOLE else dealing.joined(mesh, batch, x, role)
                for x, role in pairs
            ]

        with tf.device(mesh.devices[0]):
            args, kwargs = arguments.filled(
                join() if mesh.workers == 1 else function_calls.run_traced(join)
            )
            with one_device.OneDevice(self.strategy, self._on_question).scope():
                self.failed_in_users_code = True
                results = self._fn(*args, **kwargs)
        self.failed_in_users_code = False
        return results

    def _census(self, arguments: Arguments) -> Any:
        """The table that `batches.from_census` takes."""
        line = batches.census(arguments.tensors)
        if self._mesh.workers == 1:
            return np.array([[*map(int, line), 0]])
        return self._mesh.eager_table(
            [*map(int, line), int(batches.fingerprint(arguments.tensors))]
        )

    def _choose(self, arguments: Arguments) -> tuple[Any, list[Any]]:
        """The trace for these arguments, and its inputs."""
        table = None if self._mesh.workers == 1 and arguments.are_dense else self._census(arguments)
        summary = None if table is None else (table[:, :-1].tobytes(), len({*table[:, -1]}) == 1)
        key = arguments.structure, arguments.types, summary
        if key not in self._chosen:
            table = self._census(arguments) if table is None else table
            batch = batches.from_census(arguments.tensors, table, len(self._mesh.devices))
            concrete, traced_for = self._trace_for(arguments, batch)
            if len(self._chosen) >= _MOST_SHAPES:
                self._chosen.clear()
            counts = [tf.constant(batch.counts)] if traced_for.counts is None else []
            self._chosen[key] = concrete, batch, counts
        concrete, batch, counts = self._chosen[key]
        return concrete, [*arguments.flat(batch), *counts]

    def _trace_for(self, arguments: Arguments, batch: Batch) -> tuple[Any, Batch]:
        traces = self._traces.setdefault(arguments.structure, {})
        if self.leaves_rows_open:
            batch = batch.relaxed(dataclasses.replace(batch, counts=None)) or batch
        if batch not in traces and self._relaxes and any(batch.counts):
            suitable = [x for x in traces if x.relaxed(batch) == x]
            for other in () if suitable else traces:
                batch = other.relaxed(batch) or batch
            batch = suitable[0] if suitable else batch
        if batch not in traces:
            traces[batch] = self._trace(arguments, batch)
            self._chosen.clear()
        return traces[batch], batch

    def _trace(self, arguments: Arguments, batch: Batch) -> Any:
        specs = arguments.specs(batch, self._mesh)

        def step(tensors: list[Any], counts: Any) -> Any:
            known = batch if counts is None else dataclasses.replace(batch, counts=counts)
            return self._build(arguments.with_tensors(tensors), known)

        step.__name__ = step.__qualname__ = self._name
        counts = tf.TensorSpec([self._mesh.replicas], tf.int32) if batch.counts is None else None
        return function_calls.traced_once(step, specs, counts)

    def _build(self, arguments: Arguments, batch: Batch) -> Any:
        """Builds the partitioned function in the current graph, and returns its results."""
        strategy, step = self.strategy, autograph.always_converted(self._fn)

        def fn(*tensors: Any) -> Any:
            args, kwargs = arguments.filled(tensors)
            return step(*args, **kwargs)

        self.failed_in_users_code = True
        graph = tracing.one_devices_graph(strategy, self._name, fn, batch.specs, self._on_question)
        self.failed_in_users_code = False
        if self._inspect is not None:
            self._inspect(graph)
        with one_device.across_replicas(strategy):
            built = tracing.build(
                strategy, self._mesh, graph, batch, arguments.tensors, self._compiled
            )
        run = tracing_report.TracedRun(
            self._name,
            len(self._mesh.devices),
            traces=1,
            compiled=built.schedule.compiled,
            partitioned=True,
            exchanges=tracing.described(strategy, built.schedule),
        )
        tracing_report.record(strategy, run)
        return one_device.results(graph, built.outputs)
