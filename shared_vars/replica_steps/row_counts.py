"""Finds the whole batch's counts for a graph that measures a replica's rows.

Where the number of rows is static, the graph holds a constant; elsewhere it asks for a shape.
Replicas may differ in that, and must still send each other tensors of one size.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.replica_steps import batches, row_flow
from shared_vars.replica_steps.row_flow import Kind

_SLOTS = 16  # Every replica sends a multiple of this many counts, however few it needs.


class RowCounts:
    """The counts that some targets depend on.

    Attributes:
        constants: For each constant that counts rows, by its `id`, how much a row adds to it.
    """

    def __init__(self, flow: row_flow.RowFlow, sources: list[Any]) -> None:
        self._flow = flow
        self._source = next((x for x in sources if x.shape.rank), None)
        self.constants: dict[int, int] = {}

    def note_divisor(self, division: Any) -> bool:
        """Notes a divisor that is a static number of rows. True if it may be something else."""
        numerator, divisor = division.inputs
        rows = None if self._source is None else self._source.shape[0]
        if rows is None or self._flow.kind(numerator) is not Kind.REDUCED:
            return False
        value = tf.get_static_value(divisor) if divisor.shape.rank == 0 else None
        ops = row_flow.ancestors([numerator], lambda _, x: self._flow.kind(x) is Kind.REDUCED)
        shapes = [op.inputs[0].shape for op in ops if op.type in ("Sum", "L2Loss")]
        if value is None or not shapes:
            return False
        steps = (1, *(x[1:].num_elements() for x in shapes))
        per_row = next((x for x in steps if x is not None and x * rows == value), None)
        if per_row is None:
            return False
        self.constants[id(divisor)] = per_row
        if divisor.op.type != "Cast":  # A number in the source, or `x.shape[0]`.
            return True
        is_activity_penalty = division.type == "DivNoNan"
        return not is_activity_penalty and any(value in x[1:].as_list() for x in shapes if x.rank)

    def request(self, measures: list[Any]) -> Any:
        """The counts to sum over replicas, and a function from their sums to new tensors by `id`.

        `measures` are outputs of Shape and Size ops. Each is sent as its excess over what the
        replica's rows account for, so a replica that has a constant in its place need send nothing.
        """
        rows = 1 if self._source is None else batches.rows_of(self._source)
        steps = [_per_row(x.op) for x in measures]
        excesses = [
            tf.cast(x[0] if x.op.type == "Shape" else x, tf.int32) - step * rows
            for x, step in zip(measures, steps)
        ]
        counts = [rows, *excesses, *[0] * (-(len(measures) + 1) % _SLOTS)]

        def finish(sums: Any) -> dict[int, Any]:
            new = {key: step * sums[0] for key, step in self.constants.items()}
            for slot, (measure, step) in enumerate(zip(measures, steps), 1):
                total = tf.cast(step * sums[0] + sums[slot], measure.dtype)
                is_shape = measure.op.type == "Shape"
                new[id(measure)] = tf.concat([[total], measure[1:]], 0) if is_shape else total
            return new

        return [tf.stack(counts)], finish


def _per_row(op: Any) -> int:
    return 1 if op.type == "Shape" else op.inputs[0].shape[1:].num_elements() or 0
