"""A tensor of the one-device graph, and every change from one layout to another."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import (
    OPAQUE,
    PARTIAL,
    WHOLE,
    Blocks,
    CannotConvert,
    Layout,
    Split,
)
from shared_vars.partition.programs.program import Exchange, Program

_MOST_SLICED_AXES = 7
# The longest chain of ops that is recomputed on shares. The result of a longer one is sliced.
_DEEPEST_REQUEST = 100


@dataclasses.dataclass(frozen=True)
class Need:
    """Why a value is wanted in another layout. `Exchange` describes the fields."""

    cause: Any
    device: int | None = None
    lacks_rule: bool = False
    depth: int = 0


class Value:
    """One tensor of the one-device graph.

    Attributes:
        program: The program that computes it.
        layout: The layout in which it is computed.
        forms: The replica's tensor in each layout that has been asked for.
        remake: Computes the value in a layout from its op's inputs, or returns None. With this, a
            replica fills or draws only its own rows of a tensor that no row of the batch went into.
        gathered: Whether it is whole and comes of a gather. Work on it is left to one device.
        origin: The `Node` that made it.
        output_index: Which of that node's outputs it is.
        with_axes_kept: For a sum whose rank is not known, the same elements with a known one.
        by_branch: For a container that a cond returns, the value that chose the branch, and the
            container's layout and facts in each branch.
        copies: For a resource, how the replicas' copies relate. See `rules.state`.
    """

    def __init__(
        self, program: Program, dtype: tf.DType, facts: Facts, layout: Layout, tensor: Any = None
    ) -> None:
        self.program, self.dtype, self.layout = program, dtype, layout
        self.facts = _completed(facts, None if tensor is None else tensor.shape, layout, program)
        self.forms: dict[Layout, Any] = {}
        self.remake: Callable[[Layout, Need], Any] | None = None
        self.gathered = False
        self.origin: Any = None
        self.output_index = 0
        self.with_axes_kept: Value | None = None
        self.by_branch: tuple[Value, list[tuple[Layout, Facts]]] | None = None
        self.copies: Any = None
        self._constants: dict[Any, Any] = {}
        if tensor is not None:
            self.keep(layout, tensor)

    @property
    def dims(self) -> tuple[sizes.Dim, ...] | None:
        return self.facts.dims

    @property
    def is_constant(self) -> bool:
        entries = self.facts.entries
        return entries is not None and all(isinstance(x, int) for x in entries.flat)

    def likely_size(self) -> int:
        return math.prod(map(sizes.guess, (None,) * 3 if self.dims is None else self.dims))

    def shape_in(self, layout: Layout) -> tf.TensorShape:
        """What is known of the shape of a replica's tensor."""
        if self.dims is None or layout is OPAQUE:
            return tf.TensorShape(None)
        shape = [x if isinstance(x, int) else None for x in self.dims]
        if isinstance(layout, (Split, Blocks)) and self.dtype != tf.variant:
            shape[layout.axis] = self.program.share.static_length(self.dims[layout.axis])
        return tf.TensorShape(shape)

    def keep(self, layout: Layout, tensor: Any) -> Any:
        if not tensor.shape.is_fully_defined():
            tensor.set_shape(self.shape_in(layout))
            lengths = (sizes.divided(x, sizes.ROWS) or x for x in self.dims or [None])
            if all(isinstance(x, int) for x in lengths):
                self.program.shaped_by_rows.add(tensor.ref())
        self.forms[layout] = tensor
        return tensor

    def get(self, layout: Layout, need: Need) -> Any:
        """The replica's tensor in `layout`.

        An axis of length 1 is left as it is when it is asked to be split, since it broadcasts.

        Raises:
            CannotConvert: It is a container, which cannot be cut or joined.
        """
        if layout is WHOLE and self.is_constant:
            graph = tf.compat.v1.get_default_graph()
            if graph not in self._constants:
                entries = self.facts.entries
                self._constants[graph] = tf.constant(entries.tolist(), self.dtype, entries.shape)
            return self._constants[graph]
        if layout in self.forms:
            return self.forms[layout]
        if isinstance(layout, Split) and self._is_cut_by_asker(layout.axis):
            return self._own_rows(self.get(WHOLE, need), layout.axis)
        with self.program.building():
            tensor = None
            if self.remake and (layout is WHOLE or need.depth < _DEEPEST_REQUEST):
                tensor = self.remake(layout, Need(need.cause, depth=need.depth + 1))
            if tensor is None:
                tensor = self._converted(layout, need)
        is_for_one_device = need.device is not None and self.layout is not WHOLE
        return tensor if is_for_one_device else self.keep(layout, tensor)

    def _is_cut_by_asker(self, axis: int) -> bool:
        """A cut that can fail stays in the branch or the body that asks, which may never run."""
        if self.dtype == tf.variant or tf.compat.v1.get_default_graph() is self.program.graph:
            return False
        return self.dims is None or not self.program.share.divides(self.dims[axis])

    def _converted(self, layout: Layout, need: Need) -> Any:
        if self.dtype == tf.variant or OPAQUE in (layout, self.layout):
            raise CannotConvert
        if layout is PARTIAL:
            return self.program.share.on_first(self.get(WHOLE, need))
        if isinstance(layout, Split):
            return self._own_rows(self.get(WHOLE, need), layout.axis)
        if isinstance(layout, Blocks):
            return self._through_blocks(layout, WHOLE, Split(layout.axis + 1), need)
        if isinstance(self.layout, Blocks):
            return self._through_blocks(self.layout, Split(self.layout.axis + 1), WHOLE, need)
        tensor = self.forms[self.layout]
        exchange = Exchange("sum", [tensor], need.cause, None, need.device, need.lacks_rule)
        if isinstance(self.layout, Split):
            exchange.kind = "gather" if need.device is None else "sparse gradient"
            exchange.inputs = [self._real_rows(tensor, self.layout.axis)]
            exchange.axis = self.layout.axis
            if self.program.options.workers > 1:
                # Among zeros, the rows can travel in the same all-reduce as the sums.
                exchange.inputs = [self._among_zeros(exchange.inputs[0], tensor, self.layout.axis)]
                exchange.axis = None
        return self.program.add(exchange, [(self.dtype, self.shape_in(WHOLE))])[0]

    def _through_blocks(self, blocks: Blocks, old: Layout, new: Layout, need: Need) -> Any:
        """Gives the blocks an axis of their own, converts that tensor, and joins them again."""
        axis, dims = blocks.axis, self.dims or ()
        tensor = self.get(WHOLE if old is WHOLE else blocks, need)
        lengths = (blocks.count, sizes.divided(dims[axis], blocks.count))
        facts = Facts((*dims[:axis], *lengths, *dims[axis + 1 :]))
        stacked = tf.stack(tf.split(tensor, blocks.count, axis), axis)
        converted = Value(self.program, self.dtype, facts, old, stacked).get(new, need)
        parts = tf.unstack(converted, blocks.count, axis)
        joined = tf.concat(parts, axis)
        if new is WHOLE:  # Then the rows are sent to one device only, unless the others need them.
            self.program.run_once(parts[0].op)
            self.program.run_once(joined.op)
        return joined

    def _own_rows(self, whole: Any, axis: int) -> Any:
        share = self.program.share
        dim = None if self.dims is None else self.dims[axis]
        each: Any = sizes.divided(dim, share.batch_dim)
        held = share.held if isinstance(share.total, int) else tf.minimum(share.held, share.total)
        if isinstance(each, int):
            return _cut(whole, axis, _times(share.start, each), _times(held, each))
        length = tf.shape(whole)[axis]
        broadcasts = tf.equal(length, 1)
        rows = tf.where(broadcasts, 1, share.total)
        # This fails as one device would, if the length fits neither the batch nor broadcasting.
        each = tf.shape(tf.reshape(tf.zeros([length], tf.bool), [rows, -1]))[1]
        start = tf.where(broadcasts, 0, share.start * each)
        return _cut(whole, axis, start, tf.where(broadcasts, 1, held * each))

    def _real_rows(self, tensor: Any, axis: int) -> Any:
        share = self.program.share
        if share.rows is share.held:
            return tensor
        each = sizes.divided(None if self.dims is None else self.dims[axis], share.batch_dim)
        each = each if isinstance(each, int) else tf.shape(tensor)[axis] // share.held
        return _cut(tensor, axis, 0, _times(share.rows, each))

    def _among_zeros(self, real: Any, held: Any, axis: int) -> Any:
        share = self.program.share
        each = tf.shape(held)[axis] // share.held
        around = [share.start * each, (share.total - share.start - share.rows) * each]
        shape = tf.unstack(tf.shape(real))
        before, after = (
            tf.zeros([*shape[:axis], x, *shape[axis + 1 :]], real.dtype) for x in around
        )
        padded = tf.concat([before, real, after], axis)
        padded.set_shape(self.shape_in(WHOLE))
        return padded


def _times(rows: Any, each: Any) -> Any:
    return rows if isinstance(each, int) and each == 1 else rows * each


def _cut(tensor: Any, axis: int, start: Any, length: Any) -> Any:
    rank = tensor.shape.rank
    if rank is None or rank > _MOST_SLICED_AXES:
        return tf.gather(tensor, tf.range(start, start + length), axis=axis)
    begin = [start if at == axis else 0 for at in range(rank)]
    return tf.slice(tensor, begin, [length if at == axis else -1 for at in range(rank)])


def _completed(facts: Facts, shape: Any, layout: Layout, program: Program) -> Facts:
    """Adds what the replica's tensor shows, and gives each unknown length a symbol."""
    dims = facts.dims
    if shape is not None and shape.rank is not None and layout is not OPAQUE:
        own = shape.as_list()
        if isinstance(layout, (Split, Blocks)) and own:
            length, held = own[layout.axis], program.share.held
            is_known = length is not None and isinstance(held, int)
            own[layout.axis] = length // held * program.share.total if is_known else None
        dims = tuple(own if dims is None else (a if b is None else b for a, b in zip(dims, own)))
    if dims is None:
        return facts
    if not all(isinstance(x, int) for x in dims):
        completed = [sizes.unknown() if x is None else sizes.named(x) for x in dims]
        if isinstance(layout, (Split, Blocks)) and dims[layout.axis] is None:
            completed[layout.axis] = sizes.times(program.share.batch_dim, sizes.unknown())
        dims = tuple(completed)
    if facts.entries is None:
        return Facts(dims, None, facts.item)
    return Facts(dims, facts.entries, facts.item).mapped(sizes.named, items=False)
