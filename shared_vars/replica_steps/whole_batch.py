"""Turns values that a replica computed from its own rows into those of the whole batch.

The traced graph shows where a value sums or averages over rows. Those reductions are completed
across replicas, and the ops that follow them are repeated on the results. That makes a mean, a sum
and a ratio of sums exact alike, and exchanges only a few numbers.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_ops
from shared_vars.replica_steps import row_flow, shares
from shared_vars.replica_steps.row_counts import RowCounts
from shared_vars.replica_steps.row_flow import Kind

_MEASURES = ("Shape", "Size")


class Completion:
    """A plan to compute `targets` over the whole batch.

    Args:
        share: The replica's share.
        targets: Tensors that the replica has computed.
        sources: The tensors that hold its rows, if not those that the step was given.

    Attributes:
        doubtful: The positions of the targets that may not come out exact.
    """

    def __init__(self, share: shares.Share, targets: Sequence[Any], sources: Any = None) -> None:
        self._share, self._targets = share, list(targets)
        self._traced = tf.inside_function() and (sources is not None or share.in_own_graph())
        self._ops: list[Any] = []
        self.doubtful: set[int] = set()
        if not self._traced:
            self.doubtful = {i for i, x in enumerate(targets) if id(x) not in share.wholes}
            return
        sources = [x for x in (sources or share.data) if isinstance(x, tf.Tensor)]
        self.flow = row_flow.RowFlow(targets, sources, share.wholes)
        self._counts = RowCounts(self.flow, sources)
        self._between = set(self.flow.ops)
        for position, target in enumerate(targets):
            ops = row_flow.ancestors([target], self._follows)
            guesses = [self._counts.note_divisor(op) for op in ops if op.type in row_flow.DIVISIONS]
            if any(guesses) or any(map(self.flow.mixes_rows, ops)):
                self.doubtful.add(position)
        self._ops = row_flow.ancestors(targets, self._follows)

    def kind(self, target: Any) -> Kind:
        """How a target depends on the batch. Without a graph, a scalar is taken for a mean."""
        if self._traced:
            return self.flow.kind(target)
        if id(target) in self._share.wholes:
            return Kind.SHARED
        return Kind.ROWS if target.shape.rank else Kind.REDUCED

    def values(self) -> list[Any]:
        """The targets over the whole batch. Those that still have rows keep the replica's own."""
        if not self._traced:
            open_ = [x for x in self._targets if self.kind(x) is Kind.REDUCED]
            new = dict(zip(map(id, open_), self._complete([self._row_mean(x) for x in open_])))
        else:
            new = self._repeat()
            self._share.corrected_ops.update(self._ops)
        results = [new.get(id(x), x) for x in self._targets]
        for target, result in zip(self._targets, results):
            if self.kind(target) is not Kind.ROWS or result.shape.rank == 0:
                self._share.wholes[id(result)] = result
        return results

    def _follows(self, consumer: Any, tensor: Any) -> bool:
        kind = self.flow.kind(tensor)
        if tensor.op not in self._between or kind is Kind.SHARED:
            return False
        if kind is Kind.COUNT:  # A count that shapes the replica's rows must stay the replica's.
            return consumer is None or not self._makes_rows(consumer)
        if kind is Kind.ROWS:  # Keras's own layers are left as they ran.
            measured = consumer is not None and consumer.type in _MEASURES
            return not measured and not row_flow.is_inside(tensor.op, self._share.step.built_in)
        return True

    def _makes_rows(self, op: Any) -> bool:
        return any(self.flow.kind(x) is Kind.ROWS for x in op.outputs)

    def _repeat(self) -> dict[int, Any]:
        """New tensors by the `id` of the old. Reductions that can share a collective do so."""
        depth: dict[int, int] = {}
        rounds = collections.defaultdict(list)
        for op in self._ops:
            own = max((depth.get(id(x), 0) for x in op.inputs), default=0)
            rounds[own].append(op)
            depth.update({id(x): own + self._is_local(x) for x in op.outputs})
        feeds_rows = any(self._makes_rows(op) for own in rounds if own for op in rounds[own])
        new: dict[int, Any] = {}
        for own in sorted(rounds):
            waiting, counts = {}, []
            for op in rounds[own]:
                inputs = [self._input(op, x, new) for x in op.inputs]
                changed = any(x is not y for x, y in zip(inputs, op.inputs))
                outputs = graph_ops.repeat(op, inputs) if changed else op.outputs
                for old, output in zip(op.outputs, outputs):
                    if op.type in _MEASURES:
                        counts.append(old)
                    elif self._is_local(old):
                        waiting[id(old)] = self._request(op, inputs, output)
                    elif changed:
                        new[id(old)] = output
            requests = list(waiting.values())
            if requests or counts:
                request = self._counts.request(counts)
                *results, totals = self._complete([*requests, request], feeds_rows)
                new.update({**dict(zip(waiting, results)), **totals})
        return new

    def _input(self, op: Any, tensor: Any, new: dict[int, Any]) -> Any:
        if self.flow.kind(tensor) is Kind.COUNT and self._makes_rows(op):
            return tensor
        if id(tensor) in self._counts.constants:
            is_divisor = op.type in row_flow.DIVISIONS and not self._makes_rows(op)
            return tf.cast(new.get(id(tensor), tensor), tensor.dtype) if is_divisor else tensor
        return new.get(id(tensor), tensor)

    def _is_local(self, tensor: Any) -> bool:
        """Whether this is where a value of the replica's own must be combined with the others'."""
        op, kind = tensor.op, self.flow.kind(tensor)
        if op.type in _MEASURES or self.flow.reduces_rows(op):
            return True
        is_number = tensor.shape.rank == 0 and tensor.dtype.is_floating
        return kind is Kind.ROWS and is_number and (len(op.outputs) == 1 or self._is_used(tensor))

    def _is_used(self, tensor: Any) -> bool:
        is_target = any(tensor is x for x in self._targets)
        return is_target or any(op in self._between for op in tensor.consumers())

    def _request(self, op: Any, inputs: list[Any], local: Any) -> Any:
        """The values to sum over replicas, and a function from their sums to the result."""
        if not self.flow.reduces_rows(op):
            return self._row_mean(local)
        if op.type in ("Max", "Min"):
            extreme = tf.reduce_max if op.type == "Max" else tf.reduce_min
            return [shares.in_own_slot(local)], lambda table: extreme(table, 0)
        if op.type != "Mean":
            return [local], lambda total: total
        wide = tf.float64 if local.dtype == tf.float64 else tf.float32
        total = tf.reduce_sum(tf.cast(inputs[0], wide), inputs[1], op.get_attr("keep_dims"))
        count = tf.cast(tf.size(inputs[0]) // tf.maximum(tf.size(total), 1), wide)
        return [total, count], lambda x, n: tf.cast(tf.math.divide_no_nan(x, n), local.dtype)

    def _row_mean(self, local: Any) -> Any:
        """The request for a scalar of unknown make, which is taken for a mean over rows."""
        wide = tf.float64 if local.dtype == tf.float64 else tf.float32
        rows = tf.cast(self._share.rows, wide)
        total = tf.math.multiply_no_nan(tf.cast(local, wide), rows)
        return [total, rows], lambda x, n: tf.cast(tf.math.divide_no_nan(x, n), local.dtype)

    def _complete(self, requests: list[Any], feeds_rows: bool = False) -> list[Any]:
        if not requests:
            return []
        sums = iter(self._share.summed([x for values, _ in requests for x in values], feeds_rows))
        return [finish(*(next(sums) for _ in values)) for values, finish in requests]
