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
from shared_vars.partition import assembly, dealing, observing, recovery, reporting, tracing
from shared_vars.partition.arguments import Arguments
from shared_vars.partition.batches import Batch, Role
from shared_vars.partition.input_signature import InputSignature
from shared_vars.partition.mesh import Mesh
from shared_vars.variables import one_device

_MOST_SHAPES = 1024
_HEADER = 2  # Before a message go digests of the step, and of the arguments that must be common.


class Message(Protocol):
    """Integers that this worker sends to the others with a step's exchange.

    Attributes:
        share_sizes: A line for each worker, with its `batches.share_sizes` of this batch.
        length: How many integers there are.
    """

    share_sizes: Any
    length: int

    def outgoing(self) -> Sequence[int]:
        """This worker's integers. It is called just before the step runs."""

    def receive(self, table: Any) -> None:
        """Takes a line for each worker, with its integers, once the step has run."""


class _Traced(NamedTuple):
    concrete: Any
    digest: int  # Of the step's name and its exchanges.


class Partitioned:
    """What `strategy.partition` returns.

    Args:
        strategy: The strategy.
        fn: The function.
        message_for: Gives the message, if any, that goes with a call on these tensors.
        compiled: Whether XLA compiles the replicas' ops.
        signature: As `input_signature` of a tf.function.
        relaxes: Whether a second shape gives a trace that serves many, as `reduce_retracing` does.
            If None, it does so only for a second length of a distributed value's rows.
        all_have_rows: As for `observing.observe`.
        hides_from_tapes: Whether a tape around a call ignores it. If not, that is an error.
        name: What reports call it.
        inspect: Is shown each of `fn`'s graphs, and may raise an error.
    """

    autograph_info__ = None  # Tells AutoGraph to call it as it is.

    def __init__(
        self,
        strategy: Any,
        fn: Callable[..., Any],
        message_for: Callable[[Sequence[Any]], Message | None],
        *,
        compiled: bool = False,
        signature: Sequence[Any] | None = None,
        relaxes: bool | None = None,
        all_have_rows: bool = False,
        hides_from_tapes: bool = False,
        name: str | None = None,
        inspect: Callable[[Any], None] | None = None,
    ) -> None:
        self.strategy, self._fn, self._mesh = strategy, fn, Mesh(strategy)
        self._message_for, self._inspect = message_for, inspect
        self._compiled, self._all_have_rows = compiled, all_have_rows
        self._relaxes = relaxes if signature is None else True
        self._signature = None if signature is None else InputSignature(fn, signature)
        self._name = name or getattr(fn, "__name__", type(fn).__name__)
        self._recording = one_device.stop_recording if hides_from_tapes else contextlib.nullcontext
        self._traces: dict[Hashable, dict[Batch, _Traced]] = {}
        self._chosen: dict[Hashable, tuple[_Traced, Batch, list[Any]]] = {}

    @autograph.unconverted
    @functions.filter_traceback
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    @autograph.unconverted
    def call(self, args: Any, kwargs: Any, open_rows: bool = False) -> Any:
        """With `open_rows`, even the first trace is made for any number of rows."""
        if one_device.current() is not None:  # The caller is being partitioned itself.
            return autograph.converted(self._fn)(*args, **kwargs)
        if distribute.in_replica_of(self.strategy):
            raise RuntimeError(
                f"{self._name} runs all replicas itself. Call it outside `strategy.run`."
            )
        if tf.executing_eagerly() and tf.config.functions_run_eagerly():
            return self.run_eagerly(*args, **kwargs)
        arguments = self._arguments(args, kwargs)
        if not tf.executing_eagerly():
            return self._build(arguments, self._observe(arguments))[0]
        message = self._message_for(arguments.shares)
        trace, inputs = self._choose(arguments, message, open_rows)
        if message is None:
            with self._recording():
                return function_calls.call_flat(trace.concrete, inputs)[0]
        common = int(observing.fingerprint(arguments.wholes))
        inputs.append(tf.constant([trace.digest, common, *message.outgoing()], tf.int64))
        with self._recording():
            results, table = function_calls.call_flat(trace.concrete, inputs)
        table = table.numpy()
        _require_same_step(table[:, 0])
        message.receive(table[:, _HEADER:])
        if (table[:, 1] != common).any():
            raise ValueError(observing.UNCLEAR_OWNERS)
        return results

    def concrete_function(self, /, *args: Any, **kwargs: Any) -> Any:
        """The trace that a call with these arguments would run."""
        arguments = self._arguments(args, kwargs)
        return self._choose(arguments, self._message_for(arguments.shares))[0].concrete

    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function's Python on the whole batch, on the first device."""
        arguments, mesh = self._arguments(args, kwargs), self._mesh
        batch = self._observe(arguments)

        def join() -> list[Any]:
            pairs = zip(arguments.tensors, batch.roles)
            return [dealing.joined(mesh, batch, x, role) for x, role in pairs]

        with tf.device(mesh.devices[0]), recovery.guard_eager_step(self.strategy):
            args, kwargs = arguments.filled(
                join() if mesh.workers == 1 else function_calls.run_traced(join)
            )
            with one_device.OneDevice(self.strategy).scope():
                return tf.nest.map_structure(one_device.read, self._fn(*args, **kwargs))

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        if self._signature is None:
            return Arguments(args, kwargs)
        return Arguments(self._signature.bind(args, kwargs), {})

    def _observe(self, arguments: Arguments) -> Batch:
        all_have_rows = self._all_have_rows and tf.executing_eagerly()
        return observing.observe(self._mesh, arguments.tensors, all_have_rows)

    def _choose(
        self,
        arguments: Arguments,
        message: Message | None,
        open_rows: bool = False,
    ) -> tuple[_Traced, list[Any]]:
        """The trace for these arguments, and its inputs apart from the worker's message."""
        mesh, table = self._mesh, None
        if message is not None:
            table = message.share_sizes
        elif mesh.workers > 1 or not arguments.are_dense:
            table = observing.table_of(mesh, arguments.tensors)
        kind = arguments.structure, 0 if message is None else _HEADER + message.length
        key = kind, arguments.types, None if table is None else table.tobytes()
        if key not in self._chosen:
            table = observing.table_of(mesh, arguments.tensors) if table is None else table
            batch = observing.from_table(mesh, arguments.tensors, table, self._all_have_rows)
            traces = self._traces.setdefault(kind, {})
            general = self._generalized(batch, list(traces), open_rows)
            if general not in traces:
                traces[general] = self._trace(arguments, general, kind[1])
            if len(self._chosen) >= _MOST_SHAPES:
                self._chosen.clear()
            counts = [tf.constant(batch.counts)] if general.counts is None else []
            self._chosen[key] = traces[general], batch, counts
        trace, batch, counts = self._chosen[key]
        return trace, [*arguments.flat(batch), *counts]

    def _generalized(self, batch: Batch, traced: list[Batch], open_rows: bool) -> Batch:
        """What to trace for. It depends only on the batches so far, so all workers choose alike."""
        if self._signature is not None and self._signature.specs is not None:
            described = batch.described_by(self._signature.specs)
            return described if any(batch.counts) else batch
        if not any(batch.counts):
            return batch
        batch = batch.with_open_rows() if open_rows else batch
        if self._relaxes is None:  # Rows stay known, since the function may count on that.
            is_distributed = Role.SHARES in batch.roles
            traced = [x for x in traced if is_distributed and x.counts == batch.counts]
        if batch in traced or self._relaxes is False:
            return batch
        suitable = next((x for x in traced if x.relaxed(batch) == x), None)
        for other in () if suitable else traced:
            batch = other.relaxed(batch) or batch
        return suitable or batch

    def _trace(self, arguments: Arguments, batch: Batch, message_length: int) -> _Traced:
        mesh, digests = self._mesh, []

        def step(tensors: list[Any], counts: Any, message: Any) -> Any:
            known = batch if counts is None else dataclasses.replace(batch, counts=counts)
            results, built = self._build(arguments.with_tensors(tensors), known, message)
            digests.append(zlib.crc32(f"{self._name} {built.summary()}".encode()))
            return results, built.messages

        counts = tf.TensorSpec([mesh.replicas], tf.int32) if batch.counts is None else None
        message = tf.TensorSpec([message_length], tf.int64) if message_length else None
        concrete = function_calls.traced_once(step, arguments.specs(batch, mesh), counts, message)
        if mesh.workers > 1:  # Or they would wait for ever, each in an exchange of its own.
            _require_same_step(mesh.eager_table(digests[-1:])[:, 0])
        return _Traced(concrete, digests[-1])

    def _build(
        self, arguments: Arguments, batch: Batch, message: Any = None
    ) -> tuple[Any, assembly.Built]:
        """Builds the partitioned function in the current graph, and returns its results."""
        strategy, step = self.strategy, autograph.always_converted(self._fn)

        def fn(*tensors: Any) -> Any:
            args, kwargs = arguments.filled(tensors)
            return step(*args, **kwargs)

        graph = tracing.one_devices_graph(strategy, self._name, fn, batch.specs)
        if self._inspect is not None:
            self._inspect(graph)
        with one_device.across_replicas(strategy):
            built = assembly.build(
                strategy, self._mesh, graph, batch, arguments.tensors, self._compiled, message
            )
        reporting.record(strategy, self._name, self._mesh, built.schedule, self._compiled)
        return one_device.results(graph, built.outputs), built


def into_shares(strategy: Any, data: Any) -> Any:
    """A whole batch, with a distributed value in place of each tensor that has its rows."""
    mesh, arguments = Mesh(strategy), Arguments((data,), {})
    batch = observing.observe(mesh, arguments.tensors, all_have_rows=True)
    shares = [
        distribute.per_replica(dealing.dealt(mesh, batch, x)) if role is Role.DEALT else x
        for x, role in zip(arguments.tensors, batch.roles)
    ]
    return arguments.filled(shares)[0][0]


def _require_same_step(digests: Any) -> None:
    others = np.flatnonzero(digests != digests[0]).tolist()
    if others:
        raise RuntimeError(
            f"Worker {others[0]} is running another step than the chief, or one that exchanges "
            "other tensors. Every worker must run the same steps of the same model, in one order."
        )
