"""A function for one device that runs on a strategy's replicas."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from shared_vars._tf import autograph, distribute, function_calls, functions
from shared_vars.partition import batches, dealing, tracing
from shared_vars.partition.arguments import Arguments
from shared_vars.partition.batches import Batch, Role
from shared_vars.partition.mesh import Mesh
from shared_vars.reports import tracing_report
from shared_vars.variables import one_device

_MOST_SHAPES = 1024


class Message(Protocol):
    """Integers that this worker sends to the others with a step's exchange.

    Attributes:
        share_sizes: A line for each worker, with what it has said of its shares of this batch.
        length: How many integers there are.
    """

    share_sizes: Any
    length: int

    def outgoing(self) -> Sequence[int]:
        """This worker's integers. It is called just before the step runs."""

    def receive(self, table: Any) -> None:
        """Takes a line for each worker, with its integers, once the step has run."""


class _Trace(NamedTuple):
    concrete: Any
    digest: int  # Of the step's name and its exchanges.


class Partitioned:
    """What `strategy.partition` returns.

    Args:
        strategy: The strategy.
        fn: The function.
        message_for: Gives the message, if any, that goes with a call on these tensors.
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

    autograph_info__ = None  # Tells AutoGraph to call it as it is.

    def __init__(
        self,
        strategy: Any,
        fn: Callable[..., Any],
        message_for: Callable[[Sequence[Any]], Message | None],
        *,
        compiled: bool = False,
        relaxes: bool = False,
        hides_from_tapes: bool = False,
        name: str | None = None,
        on_question: Callable[[str], None] | None = None,
        inspect: Callable[[Any], None] | None = None,
    ) -> None:
        self.strategy, self._fn, self._mesh = strategy, fn, Mesh.of(strategy)
        self._message_for = message_for
        self._compiled, self._relaxes = compiled, relaxes
        self._hides_from_tapes = hides_from_tapes
        self._name = name or getattr(fn, "__name__", type(fn).__name__)
        self._on_question, self._inspect = on_question, inspect
        self.leaves_rows_open = False
        self.failed_in_users_code = False
        self._traces: dict[Hashable, dict[Batch, _Trace]] = {}
        self._chosen: dict[Hashable, tuple[_Trace, Batch, list[Any]]] = {}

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
            return self._build(arguments, batch)[0]
        if tf.config.functions_run_eagerly():
            return self.run_eagerly(*args, **kwargs)
        message = self._message_for(arguments.tensors)
        trace, inputs = self._choose(arguments, message)
        if message is not None:
            inputs.append(tf.constant([trace.digest, *message.outgoing()], tf.int64))
        with one_device.stop_recording() if self._hides_from_tapes else contextlib.nullcontext():
            results, notes = function_calls.call_flat(trace.concrete, inputs)
        if message is not None:
            table = notes.numpy()
            _require_same_step(table[:, 0])
            message.receive(table[:, 1:])
        return results

    def concrete_function(self, /, *args: Any, **kwargs: Any) -> Any:
        """The trace that a call with these arguments would run."""
        arguments = Arguments(args, kwargs)
        return self._choose(arguments, self._message_for(arguments.tensors))[0].concrete

    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function's Python on the whole batch, on the first device."""
        arguments, mesh = Arguments(args, kwargs), self._mesh
        batch = batches.from_share_sizes(
            arguments.tensors, self._share_sizes(arguments), len(mesh.devices)
        )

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
                results = tf.nest.map_structure(one_device.read, self._fn(*args, **kwargs))
        self.failed_in_users_code = False
        return results

    def _share_sizes(self, arguments: Arguments) -> Any:
        """The table that `batches.from_share_sizes` takes."""
        message = self._message_for(arguments.tensors)
        if message is not None:
            return message.share_sizes
        line = batches.share_sizes(arguments.tensors)
        if self._mesh.workers == 1:
            return np.array([[*map(int, line), 0]])
        return self._mesh.eager_table(
            [*map(int, line), int(batches.fingerprint(arguments.tensors))]
        )

    def _choose(self, arguments: Arguments, message: Any) -> tuple[_Trace, list[Any]]:
        """The trace for these arguments, and its inputs apart from the worker's note."""
        table = (
            None
            if self._mesh.workers == 1 and arguments.are_dense
            else self._share_sizes(arguments)
        )
        summary = None if table is None else (table[:, :-1].tobytes(), len({*table[:, -1]}) == 1)
        kind = arguments.structure, 0 if message is None else 1 + message.length
        key = kind, arguments.types, summary
        if key not in self._chosen:
            table = self._share_sizes(arguments) if table is None else table
            batch = batches.from_share_sizes(arguments.tensors, table, len(self._mesh.devices))
            traces = self._traces.setdefault(kind, {})
            general = self._generalized(batch, list(traces))
            if general not in traces:
                traces[general] = self._trace(arguments, general, kind[1])
            if len(self._chosen) >= _MOST_SHAPES:
                self._chosen.clear()
            counts = [tf.constant(batch.counts)] if general.counts is None else []
            self._chosen[key] = traces[general], batch, counts
        trace, batch, counts = self._chosen[key]
        return trace, [*arguments.flat(batch), *counts]

    def _generalized(self, batch: Batch, traced: list[Batch]) -> Batch:
        """What to trace for. It depends only on the batches so far, so all workers choose alike."""
        if not any(batch.counts):
            return batch
        if self.leaves_rows_open:
            batch = batch.relaxed(dataclasses.replace(batch, counts=None)) or batch
        if batch in traced or not self._relaxes:
            return batch
        suitable = next((x for x in traced if x.relaxed(batch) == x), None)
        for other in () if suitable else traced:
            batch = other.relaxed(batch) or batch
        return suitable or batch

    def _trace(self, arguments: Arguments, batch: Batch, note_length: int) -> _Trace:
        mesh, digests = self._mesh, []

        def step(tensors: list[Any], counts: Any, note: Any) -> Any:
            known = batch if counts is None else dataclasses.replace(batch, counts=counts)
            results, built = self._build(arguments.with_tensors(tensors), known, note)
            digests.append(zlib.crc32(f"{self._name} {built.summary()}".encode()))
            return results, built.notes

        counts = tf.TensorSpec([mesh.replicas], tf.int32) if batch.counts is None else None
        note = tf.TensorSpec([note_length], tf.int64) if note_length else None
        concrete = function_calls.traced_once(step, arguments.specs(batch, mesh), counts, note)
        if mesh.workers > 1:  # Or they would wait for ever, each in an exchange of its own.
            _require_same_step(mesh.eager_table(digests[-1:])[:, 0])
        return _Trace(concrete, digests[-1])

    def _build(
        self, arguments: Arguments, batch: Batch, note: Any = None
    ) -> tuple[Any, tracing.Built]:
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
                strategy, self._mesh, graph, batch, arguments.tensors, self._compiled, note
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
        return one_device.results(graph, built.outputs), built


def _require_same_step(digests: Any) -> None:
    others = np.flatnonzero(digests != digests[0]).tolist()
    if others:
        raise RuntimeError(
            f"Worker {others[0]} is running another step than the chief, or one that exchanges "
            "other tensors. Every worker must run the same steps of the same model, in one order."
        )
