"""Runs a function that is written for one device from inside `strategy.run`.

Each replica passes its own rows, and builds its own side of the partitioned graph, as if it were a
worker with one device. All replicas must make the same calls in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, func_graphs
from shared_vars.partition import propagation, tracing
from shared_vars.partition.batches import Batch, Role, with_rows
from shared_vars.partition.dealing import Dealer
from shared_vars.partition.mesh import Mesh
from shared_vars.partition.programs.layouts import WHOLE, CannotConvert, Split
from shared_vars.partition.programs.lowering import Schedule
from shared_vars.partition.programs.program import Program, ProgramOptions
from shared_vars.partition.programs.values import Need
from shared_vars.variables import one_device


class _ReplicaMesh(Mesh):
    """The running replica, with each other replica for a worker."""

    def __init__(self) -> None:
        self.context = tf.distribute.get_replica_context()
        self.strategy = self.context.strategy
        super().__init__(self.strategy)
        self.device_type = self.device_type  # Read while `devices` still names one.
        self.devices = [""]  # The ops stay on the replica's device.
        self.workers = distribute.replica_count(self.strategy)
        self.worker = tf.cast(self.context.replica_id_in_sync_group, tf.int32)
        self.copies = [distribute.index_of_own_parts()]

    def all_reduce(self, vector: Any) -> Any:
        return tf.ensure_shape(self.context.all_reduce("SUM", vector), vector.shape)


class _ReplicaDealer(Dealer):
    def _never_empty(self, parts: list[Any]) -> list[Any]:
        """An empty share computes on a row of zeros. Borrowing one would take an exchange."""
        if isinstance(self._batch.counts, tuple):
            return parts
        (part,), (rows,) = parts, self._rows
        rest = tf.shape(part)[1:]
        part = tf.reshape(part, tf.concat([[rows], rest], 0))  # This fails if it has other rows.
        spare = tf.zeros(tf.concat([[tf.maximum(1 - rows, 0)], rest], 0), part.dtype)
        return [tf.concat([part, spare], 0)]


def runs_over_rows(shape: tf.TensorShape, total: int | None) -> bool:
    """Whether a result's first axis has entries for each of a batch's `total` rows."""
    if not shape.rank:
        return False
    return shape[0] is None or bool(total and shape[0] % total == 0)


class OverAllRows:
    """`fn`, traced for the batch of which `shares` are the running replica's rows.

    Args:
        fn: Takes a tensor for each of `shares`, and returns a list of tensors.
        shares: Dense tensors with equally many rows.
        is_even: Whether all replicas are known to pass the same static shapes.
        on_question: Is told when `fn` asks about the replicas, and may raise an error.

    Attributes:
        has_rows: For each result, whether it runs over the batch's rows. A replica gets its own
            rows of such a result, and all of any other.
    """

    def __init__(
        self,
        fn: Callable[..., Sequence[Any]],
        shares: Sequence[Any],
        is_even: bool,
        on_question: Callable[[str], None] | None = None,
    ) -> None:
        self._fn, self._shares, self._mesh = fn, list(shares), _ReplicaMesh()
        rows = shares[0].shape[0]
        self._is_even = bool(is_even and rows)
        self._counts: Any = (rows,) * self._mesh.workers if self._is_even else None
        total = rows * self._mesh.workers if self._is_even else None
        self._specs = tuple(with_rows(tf.TensorSpec(x.shape, x.dtype), total) for x in shares)
        self._graph = tracing.one_devices_graph(
            self._mesh.strategy, "whole_batch", fn, self._specs, on_question
        )
        self.has_rows = [runs_over_rows(x.shape, total) for x in self._graph.outputs]
        self._row_sizes: list[Any] = []

    def works_row_by_row(self) -> bool:
        """Whether `fn` is known to give a replica its rows of the results from its own alone.

        It is not known for even shares, where the batch's size is a constant like any other.
        """
        if self._is_even or not all(self.has_rows):
            return False
        found = []

        def try_out() -> list[Any]:  # In a graph that never runs.
            counts = tf.compat.v1.placeholder(tf.int32, [self._mesh.workers])
            schedule, _ = self._schedule(counts)
            share = schedule.program.share
            used = {id(x) for node in schedule.program.live() for x in node.inputs}
            needs_place = used & {id(share.total), id(share.start), id(share.index)}
            found.append(schedule.is_local and not needs_place)
            return []

        func_graphs.trace("trial", try_out)
        return found[0]

    def results(self, changes_state: bool = False) -> list[Any]:
        """Builds the function in the replica's graph. Tapes can differentiate the results."""
        if not changes_state:
            self._graph.control_outputs = []
        with one_device.stop_recording():
            rows = tf.shape(self._shares[0])[0]
            if self._counts is None:
                self._counts = self._mesh.table(rows[None])[:, 0]
            schedule, given = self._schedule(self._counts)
            values = [parts[0] for parts in schedule.run(self._mesh, given)]
            self._row_sizes = [tf.size(x) // tf.maximum(rows, 1) for x in values]
            if not self._is_even:
                values = [
                    x[: tf.shape(x)[0] * tf.minimum(rows, 1)] if has_rows else x
                    for x, has_rows in zip(values, self.has_rows)
                ]
        return self._differentiable(values) if values else []

    def _schedule(self, counts: Any, split_containers: bool = True) -> tuple[Schedule, Any]:
        mesh, graph = self._mesh, self._graph
        program = Program(ProgramOptions(mesh.device_type, mesh.workers, False, split_containers))
        batch = Batch((Role.SHARES,) * len(self._specs), self._specs, counts)
        dealer = _ReplicaDealer(program, mesh, batch)
        inputs = dealer.arguments([distribute.per_replica([x]) for x in self._shares])
        for outer in one_device.captures(graph):
            inputs.append(tracing.captured_value(mesh.strategy, mesh, dealer, outer, False))
        try:
            results = propagation.walk(program, graph, inputs, range(len(graph.outputs)))
            with program.building():
                program.outputs = [
                    x.get(Split(0) if has_rows else WHOLE, Need(y.op))
                    for x, y, has_rows in zip(results, graph.outputs, self.has_rows)
                ]
        except CannotConvert:
            if not split_containers:
                raise
            return self._schedule(counts, split_containers=False)
        return Schedule(program), dealer.given

    def _differentiable(self, values: list[Any]) -> list[Any]:
        """The graph's stages have no gradient, so its product with the upstream one is partitioned.

        The variables and tensors that `fn` captures count as the same on all replicas.
        """
        tensors = [x for x in self._graph.external_captures if x.dtype.is_floating]
        variables = [func_graphs.container_of(x) for x in self._graph.trainable_variables]
        common = [*tensors, *{id(x): x for x in variables if x.dtype.is_floating}.values()]
        moving = [at for at, x in enumerate(self._shares) if x.dtype.is_floating]

        @tf.custom_gradient
        def attach(*_: Any) -> Any:
            def gradient(*upstream: Any) -> list[Any]:
                return self._gradients(upstream, values, moving, common)

            return [tf.identity(x) for x in values], gradient

        sources = [*(self._shares[at] for at in moving), *map(tf.convert_to_tensor, common)]
        return list(attach(*sources)) if sources else values

    def _gradients(
        self, upstream: Sequence[Any], values: list[Any], moving: list[int], common: list[Any]
    ) -> list[Any]:
        used = [at for at, x in enumerate(values) if x.dtype.is_floating]
        by_row = [at for at in used if self.has_rows[at]]
        weights = {at: tf.convert_to_tensor(upstream[at]) for at in used}
        # Every replica has a whole result, so its gradient is the sum of theirs.
        wholes = [at for at in used if at not in by_row]
        if wholes:
            sums = self._mesh.context.all_reduce("SUM", [weights[at] for at in wholes])
            weights.update(zip(wholes, sums))
        rows, count = tf.shape(self._shares[0])[0], len(self._shares)
        for at in by_row:  # A result may have several entries for each row.
            weights[at] = tf.reshape(weights[at], [rows, self._row_sizes[at]])

        def products(*inputs: Any) -> list[Any]:
            sources = [*(inputs[at] for at in moving), *common]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                results = self._fn(*inputs[:count])
            given = {**weights, **dict(zip(by_row, inputs[count:]))}
            gradients = tape.gradient(
                [results[at] for at in used],
                sources,
                [tf.reshape(given[at], tf.shape(results[at])) for at in used],
            )
            return [
                tf.zeros_like(x) if g is None else tf.ensure_shape(g, x.shape)
                for g, x in zip(gradients, sources)
            ]

        shares = [*self._shares, *(weights[at] for at in by_row)]
        backward = OverAllRows(products, shares, self._is_even)
        backward.has_rows = [True] * len(moving) + [False] * len(common)
        backward._counts = self._counts
        found = backward.results()
        return [*found[: len(moving)], *(x / self._mesh.workers for x in found[len(moving) :])]
