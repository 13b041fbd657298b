"""Refuses code that is known to train wrongly when each replica runs it on its own rows."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import graph_ops
from shared_vars.keras_steps import guesses
from shared_vars.replica_steps import shares
from shared_vars.replica_steps.shares import Share
from shared_vars.reports import source_lines

_PARTITION = "write the step for one device and run it with `strategy.partition`"


def apply_gradients(optimizer: Any, apply: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a Keras optimizer's `apply`, which sums the replicas' gradients."""
    share = shares.current()
    if share is not None and not share.has_asked and not tf.executing_eagerly():
        tensors = tf.nest.flatten(list(grads), expand_composites=True)
        for mean in guesses.unscaled_means(
            filter(tf.is_symbolic_tensor, tensors), shares.replicas()
        ):
            if may_come_of_rows(share, mean.inputs[0]):
                raise ValueError(
                    f"The step takes the mean of a loss over one replica's rows "
                    f"({source_lines.users_line(mean)}). The optimizer sums the replicas' "
                    f"gradients, so they would be {shares.replicas()} times too large. Get the "
                    "loss from `compute_loss`, a `keras.losses.Loss` or "
                    f"`tf.nn.compute_average_loss`, or {_PARTITION}."
                )
    return shares.converted(apply)(grads, *args, **kwargs)


def check_state(share: Share, variable: Any, value: Any) -> None:
    """For a value that a layer is about to assign to one of its variables."""
    layers = [x.callee for x in share.calls if isinstance(x.callee, keras.Layer)]
    if variable.aggregation != "none" or not layers or not isinstance(value, tf.Tensor):
        return
    if share.step.repeated or share.has_asked:
        return
    if tf.executing_eagerly():
        values = tf.distribute.get_replica_context().all_gather(value[None], 0).numpy()
        differs = len({x.tobytes() for x in values}) > 1
    else:
        differs = may_come_of_rows(share, value)
    if differs:
        raise ValueError(
            f"The layer {layers[-1].name!r} assigns its variable {variable.name!r} from one "
            'replica\'s rows, so the copies would drift apart. Pass `aggregation="mean"` or '
            f'`aggregation="sum"` to its `add_weight`, or {_PARTITION}.'
        )


def check_penalty_outside_calls(share: Share, loss: Any) -> None:
    """For a penalty that no call of its layer has added, so that none can be repeated."""
    if not share.step.repeated and tf.is_symbolic_tensor(loss) and may_come_of_rows(share, loss):
        raise ValueError(
            f"A loss that comes of one replica's rows ({source_lines.users_line(loss.op)}) is "
            "passed to a layer's `add_loss` outside that layer's call, so it cannot be made to "
            f"cover the whole batch. Add it in the layer's `call`, or {_PARTITION}."
        )


def check_question(share: Share) -> None:
    """For a step that asks about the replicas. A traced one can be put right at its end."""
    if share.divided and tf.executing_eagerly() and graph_ops.is_tape_recording():
        raise ValueError(
            "The step scales for the replicas after a Loss object that spans rows has done so "
            "already. Leave that loss unscaled, or call `strategy.run` in a tf.function."
        )


def may_come_of_rows(share: Share, tensor: Any, others: Any = ()) -> bool:
    """Whether a path leads to `tensor` from the replica's data or from `others`, or may do so."""
    if not tf.is_symbolic_tensor(tensor):
        return True
    data = set(map(id, tf.nest.flatten([share.data, others], expand_composites=True)))
    seen, unseen, outer = set(), [tensor], {}
    while unseen:
        tensor = unseen.pop()
        if id(tensor) in data:
            return True
        if not tf.is_symbolic_tensor(tensor) or id(tensor) in seen:
            continue
        seen.add(id(tensor))
        op, graph = tensor.op, tensor.graph
        if op.type == "IteratorGetNext":
            return True
        if op.type == "Placeholder" and graph is not share.graph:
            if graph not in outer:
                outer[graph] = {id(inner): x for x, inner in getattr(graph, "captures", ())}
            if id(tensor) in outer[graph]:
                unseen.append(outer[graph][id(tensor)])
            elif tensor.dtype != tf.resource and (tensor.dtype.is_floating or tensor.shape.rank):
                return True  # It is an argument of a nested function or a loop.
        elif not _is_width(op):
            unseen += op.inputs
    return False


def _is_width(op: Any) -> bool:
    """Whether `op` takes from a shape something other than the number of rows."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return False
    start = tf.get_static_value(op.inputs[1])
    return start is not None and start[0] != 0
