"""Works a call's `Batch` out from the shapes of all workers' arguments, or refuses the call.

The shapes are an array where they are known, and then a refusal is a ValueError. In a trace that
does not know them they are a tensor, and a refusal is an assertion that runs with the step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf.distributed_input import PerReplica
from shared_vars.partition import batches
from shared_vars.partition.batches import Batch, Role, rank_of, shares_of, with_rows

UNJOINABLE = (
    "The replicas' shares differ in more than their rows, as when each is padded to its own length "
    "or joins its own graphs. So they may be pieces of one batch, or be meant to be run apart. For "
    "one batch, pad all shares alike, or distribute whole batches with "
    "`experimental_distribute_dataset`. To run them apart, make the strategy with "
    'step_written_for="replicas" for Keras\'s steps, or use `strategy.run` in a loop of your own.'
)
UNCLEAR_OWNERS = (
    "Some of the tensors that the workers passed are the same on all of them, and some differ. So "
    "it is not certain whether they passed one batch in common, or each passed rows of its own. "
    "For one batch, make every argument equal on all workers, and seed any that is random. For "
    "rows of their own, pass those as an element of `distribute_datasets_from_function`, and only "
    "what is common as plain tensors."
)


def observe(mesh: Any, arguments: Sequence[Any], all_have_rows: bool = False) -> Batch:
    """The batch of these arguments. With several workers this takes an exchange.

    Args:
        mesh: The replicas.
        arguments: The call's tensors, whole or for each replica.
        all_have_rows: Whether a tensor that is as long as the first is known to have rows, even
            if it happens to be the same on all workers. In a trace, so is one of unknown length.
    """
    return from_table(mesh, arguments, table_of(mesh, arguments), all_have_rows)


def table_of(mesh: Any, arguments: Sequence[Any]) -> Any:
    """A line for each worker: its `share_sizes`, and whether each argument is not the chief's."""
    sizes = batches.share_sizes(arguments)
    is_known = tf.executing_eagerly() or all(isinstance(x, int) for x in sizes)
    if mesh.workers == 1 and is_known:
        return np.array([[*map(int, sizes), *[0] * len(arguments)]], np.int64)
    is_compared = [mesh.workers > 1 and not isinstance(x, PerReplica) for x in arguments]
    line = [*sizes, *(fingerprint([x]) if y else 0 for x, y in zip(arguments, is_compared)), 0]
    if tf.executing_eagerly():
        table = mesh.eager_table(list(map(int, line)))[:, :-1].copy()
        table[:, len(sizes) :] = table[:, len(sizes) :] != table[:1, len(sizes) :]
        return table
    table = mesh.table(tf.stack([tf.cast(x, tf.int64) for x in line]))[:, :-1]
    differs = tf.not_equal(table[:, len(sizes) :], table[:1, len(sizes) :])
    return tf.concat([table[:, : len(sizes)], tf.cast(differs, tf.int64)], 1)


def fingerprint(arguments: Sequence[Any]) -> Any:
    """A number that tells these arguments' values apart."""
    tensors = tf.nest.flatten(list(arguments), expand_composites=True)
    tensors = [x for x in tensors if x.dtype not in (tf.resource, tf.variant)]
    return digest_of_values(tensors) if tensors else 0


def digest_of_values(tensors: Sequence[Any]) -> Any:
    """An int64 tensor that depends on the values of dense tensors, and not on their shapes."""
    with tf.device("CPU:0"):
        prints = tf.concat([tf.fingerprint(tf.reshape(x, [1, -1])) for x in tensors], 1)
        return tf.bitcast(tf.fingerprint(prints)[0], tf.int64)


def from_table(
    mesh: Any, arguments: Sequence[Any], table: Any, all_have_rows: bool = False
) -> Batch:
    """`observe`, given the result of `table_of`. Its last columns may be left out if all zero."""
    is_known = isinstance(table, np.ndarray)
    width = len(batches.share_sizes(arguments))
    with tf.init_scope() if is_known else contextlib.nullcontext():
        sizes = tf.convert_to_tensor(table[:, :width], tf.int64)
        differs = tf.reduce_any(tf.not_equal(table[:, width:], 0), 0)
        checks = _Checks(is_known)
        if any(isinstance(x, PerReplica) for x in arguments):
            checks.require(~tf.reduce_any(differs), UNCLEAR_OWNERS)
            batch = _of_shares(arguments, sizes, len(mesh.devices), checks)
        else:
            batch = _of_wholes(arguments, sizes, differs, len(mesh.devices), all_have_rows, checks)
    if is_known:
        counts = tuple(np.asarray(batch.counts).tolist())
        return Batch(batch.roles, batch.specs, counts, bool(batch.repeated))
    with tf.control_dependencies(checks.assertions):
        counts = tf.identity(tf.cast(batch.counts, tf.int32))
    return Batch(batch.roles, batch.specs, counts, batch.repeated if mesh.workers > 1 else True)


class _Checks:
    def __init__(self, is_known: bool) -> None:
        self.is_known = is_known
        self.assertions: list[Any] = []

    def require(self, condition: Any, message: str) -> None:
        if not self.is_known:
            self.assertions.append(tf.raw_ops.Assert(condition=condition, data=[message]))
        elif not condition:
            raise ValueError(message)


def _shapes(sizes: Any, arguments: Sequence[Any]) -> list[Any]:
    """For each argument, its columns of a table with a line for each replica or worker."""
    widths = [len(batches.lengths_of(shares_of(x)[0])) for x in arguments]
    ends = np.cumsum(widths).tolist()
    return [sizes[:, end - width : end] for end, width in zip(ends, widths)]


def _joined_spec(spec: Any, shapes: Any, checks: _Checks) -> Any:
    """The type of the tensor whose pieces have these shapes. One with no rows may have any."""
    has_rows = shapes[:, :1] > 0
    longest = tf.reduce_max(tf.where(has_rows, shapes[:, 1:], 0), 0)
    checks.require(tf.reduce_all(tf.equal(shapes[:, 1:], longest) | ~has_rows), UNJOINABLE)
    if not checks.is_known:
        return with_rows(spec, None)
    rows = int(tf.reduce_sum(shapes[:, 0]))
    is_measured = rows and isinstance(spec, tf.TensorSpec)
    return with_rows(spec, rows, longest.numpy().tolist() if is_measured else None)


def _of_shares(arguments: Sequence[Any], sizes: Any, local: int, checks: _Checks) -> Batch:
    roles = [Role.WHOLE] * len(arguments)
    specs = [tf.type_spec_from_value(shares_of(x)[0]) for x in arguments]
    distributed = [at for at, x in enumerate(arguments) if isinstance(x, PerReplica)]
    if not all(rank_of(specs[at]) for at in distributed):
        raise ValueError(f"A distributed value has no rows. {UNJOINABLE}")
    workers = sizes.shape[0]
    by_replica = tf.transpose(tf.reshape(sizes, [workers, local, -1]), [1, 0, 2])
    by_replica = tf.reshape(by_replica, [workers * local, -1])
    all_shapes = _shapes(by_replica, [arguments[at] for at in distributed])
    counts = all_shapes[0][:, 0]
    for at, shapes in zip(distributed, all_shapes):
        if not (checks.is_known and isinstance(specs[at], tf.TensorSpec)):
            each = [with_rows(tf.type_spec_from_value(x), None) for x in arguments[at].values]
            specs[at] = each[0].most_specific_common_supertype(each)
        specs[at], lengths = _joined_spec(specs[at], shapes, checks), shapes[:, 0]
        fits = tf.reduce_all(lengths == counts)
        if checks.is_known and not fits and isinstance(arguments[at], batches.Pieces):
            roles[at] = Role.JOINED
        else:
            roles[at] = Role.SHARES
            checks.require(fits, UNJOINABLE)
    return Batch(tuple(roles), tuple(specs), counts)


def _of_wholes(
    arguments: Sequence[Any],
    sizes: Any,
    differs: Any,
    local: int,
    all_have_rows: bool,
    checks: _Checks,
) -> Batch:
    roles = [Role.WHOLE] * len(arguments)
    specs = list(map(tf.type_spec_from_value, arguments))
    workers, shapes = sizes.shape[0], _shapes(sizes, arguments)
    with_axes = [at for at, x in enumerate(specs) if rank_of(x)]
    if not with_axes:
        checks.require(~tf.reduce_any(differs), UNCLEAR_OWNERS)
        return Batch(tuple(roles), tuple(specs), tf.zeros([workers * local], tf.int64))
    first = with_axes[0]
    rows, are_own = shapes[first][:, 0], differs[first]
    for at in with_axes:
        is_as_long = tf.reduce_all(shapes[at][:, 0] == rows)
        if not checks.is_known:
            lengths = {specs[first].shape[0], specs[at].shape[0]}
            is_assumed = all_have_rows and None in lengths
            if is_assumed:
                checks.require(is_as_long, "The batch's tensors must have equally many rows.")
            is_as_long = at == first or is_assumed or (len(lengths) == 1 and None not in lengths)
        if is_as_long:
            roles[at] = Role.DEALT
    for at, role in enumerate(roles if workers > 1 else ()):
        if role is Role.WHOLE:
            checks.require(~differs[at], UNCLEAR_OWNERS)
        else:
            fits = are_own | ~differs[at] if all_have_rows else differs[at] == are_own
            checks.require(fits, UNCLEAR_OWNERS)
    for at in (at for at, role in enumerate(roles) if role is Role.DEALT):
        is_one_batch = checks.is_known and not are_own
        specs[at] = _joined_spec(specs[at], shapes[at][: 1 if is_one_batch else None], checks)
    counts = tf.where(are_own, _dealt(rows, local), _dealt(rows[:1], workers * local))
    return Batch(tuple(roles), tuple(specs), counts, ~are_own)


def _dealt(totals: Any, replicas: int) -> Any:
    """As TensorFlow deals rows out, so that the last replicas may have none."""
    most = -(-totals[:, None] // replicas)
    left = totals[:, None] - most * tf.range(replicas, dtype=totals.dtype)
    return tf.reshape(tf.clip_by_value(left, 0, most), [-1])
