"""Warnings about what cannot be made to train like one device."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_owners
from shared_vars.replica_steps import row_flow, shares, user_code
from shared_vars.replica_steps.row_flow import Kind

UNCLEAR = (
    "is computed in a way that we cannot follow, so it may differ from one device's. Compute a "
    "value for each row, reduce those with a mean or a sum, and do not run eagerly."
)
_given: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def warn_once(subject: Any, message: str, code: Any) -> None:
    """Warns, unless `subject` has had this message. The warning points at the function `code`."""
    given = _given.setdefault(subject, set())
    if message in given:
        return
    given.add(message)
    function = keras_owners.python_function(code)
    source = getattr(function, "__code__", None) or warn_once.__code__
    module = getattr(function, "__module__", None) or "user"
    warnings.warn_explicit(message, UserWarning, source.co_filename, source.co_firstlineno, module)


def watch_assign(variable: Any, assign: Any, value: Any) -> Any:
    """Wraps `assign` of a layer's state, to warn when the replicas would write different values."""
    share = shares.current()
    layers = [x for x in keras_owners.building() if isinstance(x, keras.Layer)] if share else ()
    if share is not None and layers and _depends_on_rows(share, value):
        layer = layers[-1]
        if getattr(layer, "stateful", False):
            message = (
                f"The stateful layer {layer.name!r} keeps its states apart on each replica, and "
                "only the first replica's are saved. Give it a replica's batch size, or pass its "
                "states in with `initial_state`."
            )
        else:
            message = (
                f"The layer {layer.name!r} assigns its variable {variable.name!r} from one "
                "replica's rows, so the copies drift apart and only the first is saved. Pass "
                '`aggregation="mean"` or `aggregation="sum"` to its `add_weight`.'
            )
        if not (share.step.repeated and getattr(layer, "stateful", False)):
            warn_once(layer, message, layer.call)
    return assign(value)


def _depends_on_rows(share: shares.Share, value: Any) -> bool:
    if not isinstance(value, tf.Tensor):
        return False
    if not (tf.is_symbolic_tensor(value) and share.in_own_graph()):
        return True
    sources = [x for x in share.data if isinstance(x, tf.Tensor)]
    return row_flow.RowFlow([value], sources, share.wholes).kind(value) is not Kind.SHARED


def check_for_plain_mean(share: shares.Share, ops: list[Any]) -> None:
    """Warns if the step, which made `ops`, differentiated a mean over its own rows alone."""
    # The gradient of a mean spreads a scalar over the mean's input, and divides it.
    spread = [
        op.outputs[0].shape
        for op in ops
        if op.type in ("Tile", "BroadcastTo")
        and "gradient_tape/" in op.name
        and op.inputs[0].op.type == "Reshape"
        and op.inputs[0].op.inputs[0].shape.rank == 0
        and any(x.type == "RealDiv" for x in op.outputs[0].consumers())
        and not row_flow.is_inside(op, share.step.layer_names)
    ]
    means = [
        op
        for op in ops
        if op.type == "Mean"
        and op.outputs[0].shape.rank == 0
        and op not in share.corrected_ops
        and not row_flow.is_inside(op, share.step.layer_names)
        and any(op.inputs[0].shape.is_compatible_with(shape) for shape in spread)
        and not _is_scaled(op.outputs[0])
    ]
    sources = [x for x in share.data if isinstance(x, tf.Tensor)]
    flow = row_flow.RowFlow([op.outputs[0] for op in means], sources, share.wholes)
    if any(map(flow.reduces_rows, means)):
        fn = share.step.code
        function = keras_owners.python_function(fn)
        message = (
            f"The step {getattr(function, '__qualname__', function)!r} takes the mean of a loss "
            "over one replica's rows. The replicas' gradients are summed, so they come out "
            f"{shares.replicas()} times too large. Get the loss from `compute_loss` or a "
            "`keras.losses.Loss`, or use `tf.nn.compute_average_loss` with the global batch size."
        )
        if user_code.is_users(fn):
            warn_once(share.step.model or function, message, fn)


def _is_scaled(tensor: Any) -> bool:
    """Whether a scalar goes on to be divided by the number of replicas."""
    for op in tensor.consumers():
        if len(op.outputs) != 1 or op.outputs[0].shape.rank != 0:
            continue
        factor = shares.replicas() if op.type in row_flow.DIVISIONS else 1 / shares.replicas()
        constants = [tf.get_static_value(x) for x in op.inputs if x.dtype.is_floating]
        if any(x is not None and x.size == 1 and abs(x - factor) < 1e-6 for x in constants):
            return True
        if _is_scaled(op.outputs[0]):
            return True
    return False
