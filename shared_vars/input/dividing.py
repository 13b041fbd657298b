"""Builds the pipeline that gives a worker each batch's digest, and its own shares of the batch.

Where a dataset ends in maps and a `batch`, the rows are divided before those maps, so that a worker
decodes only its own. The digest is then that of the rows as they come to the maps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import dataset_graphs, distributed_input
from shared_vars._tf.dataset_graphs import Stage
from shared_vars._tf.protos import NodeDef
from shared_vars.input import comparing, survey

_unconverted = tf.autograph.experimental.do_not_convert
_READS_FIXED_STATE = ("ReadFile", "LookupTableFindV2", "LookupTableSizeV2")


@dataclasses.dataclass(frozen=True)
class Cutter:
    """Cuts a batch as TensorFlow does: a share for each worker's first replica, then each second.

    Attributes:
        workers: How many there are.
        local: How many replicas each has.
    """

    workers: int
    local: int

    def bounds(self, rows: Any, rank: int) -> list[tuple[Any, Any]]:
        """Where each of a worker's shares starts and stops. The last replicas may get no rows."""
        most = -(-rows // (self.workers * self.local))
        starts = [(at * self.workers + rank) * most for at in range(self.local)]
        return [(tf.minimum(start, rows), tf.minimum(start + most, rows)) for start in starts]

    def shares(self, batch: Any, rank: int) -> tuple[Any, ...]:
        """In a trace, one worker's shares."""
        cuts = [
            distributed_input.cut(x, lambda rows: self.bounds(rows, rank))
            for x in tf.nest.flatten(batch)
        ]
        return tuple(tf.nest.pack_sequence_as(batch, leaves) for leaves in zip(*cuts))

    def pipeline(self, batches: Any, rank: int) -> Any:
        """A dataset of (digest, whole batch, this worker's shares)."""

        def divide(*args: Any) -> Any:
            batch = args if type(batches.element_spec) is tuple else args[0]
            return comparing.digest(batch), batch, self.shares(batch, rank)

        return batches.map(_unconverted(divide), num_parallel_calls=1)  # It works one batch ahead.


@dataclasses.dataclass(frozen=True)
class TrailingMaps:
    """The end of a pipeline: maps that work on each row alone, and then a `batch`.

    Attributes:
        rows: The dataset that the first map reads.
        maps: In the order in which they run.
        batch: The stage after them.
        repeats: The counts of the `repeat`s after that.
        buffer_size: That of the last `prefetch`, or 1.
        spec: The type of a batch.
    """

    rows: Any
    maps: list[Stage]
    batch: Stage
    repeats: list[Any]
    buffer_size: Any
    spec: Any

    @classmethod
    def of(cls, dataset: Any) -> TrailingMaps | None:
        """The longest such end, if there is one."""
        stages = (x for x in survey.stages_of(dataset) if x.kind not in ("Options", "Prefetch"))
        last = next(x for x in survey.stages_of(dataset) if x.kind != "Options")
        buffer_size = last.settings["buffer_size"] if last.kind == "Prefetch" else 1
        repeats, found = [], None
        while (batch := next(stages)).kind == "Repeat":
            repeats.append(batch.settings["count"])
        if batch.kind not in ("Batch", "ParallelBatch") or not _is_dense(dataset.element_spec):
            return None
        maps: list[Stage] = []
        while _works_on_each_row_alone(stage := next(stages)):
            maps, (rows,) = [stage, *maps], stage.inputs
            specs = tf.nest.flatten(rows.element_spec)
            if _is_dense(specs) and all(x.shape.is_fully_defined() for x in specs):
                found = cls(rows, maps, batch, repeats, buffer_size, dataset.element_spec)
        return found

    def pipeline(self, cutter: Cutter, rank: int) -> Any:
        """As `Cutter.pipeline`, but the whole batch is a flat tuple that no map has run on."""
        size = int(self.batch.settings["batch_size"])
        most = -(-size // (cutter.workers * cutter.local))
        count = most * cutter.local

        def spread(*batch: Any) -> Any:
            """Always `count` rows for the maps. Each carries some of the whole batch past them."""
            columns = tuple(tf.nest.flatten(batch))
            rows = tf.shape(columns[0])[0]
            own = tf.concat([x + tf.range(most) for x, _ in cutter.bounds(rows, rank)], 0)
            carried = tf.reshape(tf.range(count * cutter.workers), [count, -1])
            taken = (
                tuple(tf.gather(x, tf.minimum(at, rows - 1)) for x in columns)
                for at in (carried, own)
            )
            return tf.fill([count], rows), *taken

        def collect(sizes: Any, carried: Any, own: Any) -> Any:
            rows = sizes[0]
            whole = tuple(tf.reshape(x, [-1, *x.shape[2:]])[:rows] for x in carried)
            shares = tuple(
                tf.nest.pack_sequence_as(self.spec, [x[at * most :][: stop - start] for x in own])
                for at, (start, stop) in enumerate(cutter.bounds(rows, rank))
            )
            return comparing.digest(whole), whole, shares

        batches = self.rows.batch(size, bool(self.batch.settings["drop_remainder"]))
        for repeat in self.repeats:
            batches = batches.repeat(repeat)
        calls = (x.settings["num_parallel_calls"] for x in self.maps if x.kind == "ParallelMap")
        rows = batches.map(_unconverted(spread)).unbatch()
        rows = rows.map(
            _unconverted(lambda size, carried, row: (size, carried, self._mapped(row))),
            num_parallel_calls=next(calls, None),
        )
        batches = rows.batch(count, drop_remainder=True).map(_unconverted(collect))
        return batches.prefetch(self.buffer_size)

    def finish(self, whole: Sequence[Any]) -> Any:
        """In a trace, the batch that the maps make of all rows."""
        dtypes = tuple(x.dtype for x in tf.nest.flatten(self.spec))
        columns = tf.map_fn(self._mapped, whole, fn_output_signature=dtypes)
        return tf.nest.pack_sequence_as(self.spec, columns)

    def _mapped(self, row: Sequence[Any]) -> tuple[Any, ...]:
        for stage in self.maps:
            row = stage.map_function(*row)
        return tuple(row)


def _is_dense(spec: Any) -> bool:
    return all(type(x) is tf.TensorSpec and x.dtype != tf.variant for x in tf.nest.flatten(spec))


def _works_on_each_row_alone(stage: Stage) -> bool:
    """Whether it is a map whose result for a row does not depend on which other rows it is given.

    Seeded draws do depend on that, unless calls run in parallel and so draw in no fixed order.
    """

    def is_harmless(node: NodeDef) -> bool:
        if "seed2" in node.attr:
            return stage.kind == "ParallelMap" or not (node.attr["seed"].i or node.attr["seed2"].i)
        return node.op in _READS_FIXED_STATE or not dataset_graphs.reads_state(node)

    return (
        stage.kind in ("Map", "ParallelMap")
        and not survey.calls_python(stage)
        and all(map(is_harmless, stage.nodes))
        and all(x.dtype != tf.variant for x in stage.captured)
        and dataset_graphs.tables_of(stage) is not None
    )
