"""What a step's graph shows of whether it scales for replicas, though it never asks for them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, graph_ops, keras_owners, keras_trainer
from shared_vars.reports import source_lines
from shared_vars.variables import one_device

_PASS_ON = ("Cast", "Identity", "Mul", "Neg", "RealDiv")


def is_built_for_one_replica(model: Any, rows: int | None, replicas: int) -> bool:
    """Whether the model declares a batch size, and that is a replica's part of `rows`."""
    return any(size * replicas == rows for size in keras_trainer.declared_batch_sizes(model))


def has_code_that_may_scale(model: Any, name: str) -> bool:
    """Whether a Keras 3 model's step or its `compute_loss` is the user's."""
    step = getattr(model, name)
    if name == "predict_step" or keras_owners.step_of(step) is None:
        return False
    return not (keras_owners.is_built_in(step) and keras_owners.is_built_in(model.compute_loss))


def graph_for_a_share(strategy: Any, step: Any, data: Any, on_question: Any) -> Any:
    """The graph of `step` on one device that is given the first replica's share of `data`."""
    share = distribute.select(0, data)
    leaves = tf.nest.flatten(share)

    def on_tensors(*tensors: Any) -> Any:
        given = iter(tensors)
        filled = [next(given) if tf.is_tensor(x) else x for x in leaves]
        return autograph.always_converted(step)(tf.nest.pack_sequence_as(share, filled))

    specs = [tf.type_spec_from_value(x) for x in leaves if tf.is_tensor(x)]
    return one_device.OneDevice(strategy, on_question).trace("share", on_tensors, specs)


def scaling_by_replicas(graph: Any, arguments: int, replicas: int) -> Any:
    """An op by which the user's code divides all of a loss by `replicas`, or None.

    The graph's first `arguments` inputs are the batch. Penalties on weights alone do not count.
    """
    ops = graph.get_operations()
    # A tape starts from a constant 1, and the scaling of a loss is among the first ops after it.
    starts = [x.outputs[0] for x in ops if x.type == "Const" and _is_start(x)]
    if not starts:
        return None
    from_batch = _descendants(x.op for x in graph.inputs[:arguments])

    @functools.cache
    def scalings(op: Any) -> tuple[Any, ...] | None:
        """The scalings that the gradient meets from `op` on. None if it can get past them all."""
        forward = _scaling(op, replicas)
        if forward is not None:
            return (forward,)
        if op.type in _PASS_ON and op.outputs[0].shape.rank == 0:
            return following(op.outputs[0])
        # A penalty on weights meets the batch only where the weights' gradients are added up.
        meets_batch = _descendants([op], stop="AddN") & from_batch or any(
            "gradient_tape/" in x.name for x in _descendants([op]) & from_batch
        )
        return None if meets_batch else ()

    def following(tensor: Any) -> tuple[Any, ...] | None:
        found = [scalings(x) for x in tensor.consumers()]
        return None if None in found else tuple(op for some in found for op in some or ())

    return next((found[0] for found in map(following, starts) if found), None)


def is_divided(loss: Any, replicas: int, has_asked: bool) -> bool:
    """Whether a scalar goes on to be divided by `replicas`, and not to average some losses.

    Only in code that `has_asked` about the replicas does a weight of their inverse count.
    """
    for op in loss.consumers():
        if op.type not in (*_PASS_ON, "AddN", "AddV2") or op.outputs[0].shape.rank != 0:
            continue
        is_division = op.type == "RealDiv" and _terms(op.inputs[0]) != replicas
        if _has_factor(op, replicas) and (has_asked or is_division):
            return True
        if is_divided(op.outputs[0], replicas, has_asked):
            return True
    return False


def unscaled_means(gradients: Iterable[Any], replicas: int) -> Iterator[Any]:
    """The Mean ops whose gradients go into `gradients` with nothing to scale them for `replicas`.

    A weight that is not a constant, or that is small enough to hold that scaling, may be one. Only
    the last tape counts, since an earlier one may just have made an input or a penalty.
    """
    gradients = list(gradients)
    ops = _ancestors(gradients, lambda op: False)
    start = max(
        (x for x in ops if x.type == "Const" and _is_start(x)), key=graph_ops.position, default=None
    )
    if start is None:
        return

    def may_scale(op: Any) -> bool:
        is_later = graph_ops.position(op) > graph_ops.position(start)
        return _has_factor(op, replicas) or (is_later and _rescales_gradient(op))

    unscaled = _ancestors(gradients, may_scale)
    unseen = [(start.outputs[0], 1.0)]
    while unseen:
        tensor, weight = unseen.pop()
        for op in (x for x in tensor.consumers() if x in unscaled):
            if op.type in (*_PASS_ON, "Reshape") and op.outputs[0].shape.num_elements() == 1:
                factor = _factor(op, tensor)
                unseen += [] if factor is None else [(op.outputs[0], weight * factor)]
            elif op.type in ("Tile", "BroadcastTo") and abs(weight) * replicas > 1 + 1e-6:
                yield from _means_spread_by(op, unscaled)


def _rescales_gradient(op: Any) -> bool:
    """Whether the user's code multiplies or divides a finished gradient, other than to clip it."""
    if op.type not in ("Mul", "RealDiv", "DivNoNan") or "gradient_tape/" in op.name:
        return False
    paths = [path or "" for path, _ in source_lines.framework_files(op)]
    return not any(x.endswith(("/clip_ops.py", "/backprop.py")) for x in paths)


def _factor(op: Any, tensor: Any) -> float | None:
    """The constant by which `op` multiplies `tensor`, or None. A loss scale is undone later."""
    if op.type not in ("Mul", "RealDiv"):
        return 1.0
    other = op.inputs[1] if op.inputs[0] is tensor else op.inputs[0]
    value = tf.get_static_value(other)
    if value is None:
        paths = [path or "" for path, _ in source_lines.framework_files(other.op)]
        return 1.0 if any(x.startswith("keras/optimizers/") for x in paths) else None
    return value.item() if op.type == "Mul" else 1 / value.item() if value else None


def _means_spread_by(spread: Any, unscaled: set[Any]) -> list[Any]:
    """A mean's gradient spreads a number over its input, and divides it in the same scope."""
    scope = spread.name.rpartition("/")[0]
    if not any(
        x in unscaled and x.type == "RealDiv" and x.name.rpartition("/")[0] == scope
        for x in spread.outputs[0].consumers()
    ):
        return []
    return [
        op
        for op in spread.graph.get_operations()
        if op.type == "Mean"
        and op.outputs[0].shape.rank == 0
        and op.inputs[0].shape.is_compatible_with(spread.outputs[0].shape)
        and op.device == spread.device
    ]


def _has_factor(op: Any, replicas: int) -> bool:
    """Whether `op` divides by the constant `replicas`, or multiplies by its inverse."""
    if op.type not in ("Mul", "RealDiv"):
        return False
    if op.type == "RealDiv" and op.inputs[0].op.type in ("Tile", "BroadcastTo"):
        return False  # A mean's own division, by a number of rows that may be the same.
    factor, inputs = (
        (replicas, op.inputs[1:]) if op.type == "RealDiv" else (1 / replicas, op.inputs)
    )
    values = [tf.get_static_value(x) for x in inputs if x.shape.rank == 0]
    return any(x is not None and abs(x - factor) < 1e-6 for x in values)


def _ancestors(tensors: Iterable[Any], stops: Any) -> set[Any]:
    found, unseen = set(), [x.op for x in tensors]
    while unseen:
        op = unseen.pop()
        if op not in found and not stops(op):
            found.add(op)
            unseen += [x.op for x in op.inputs]
    return found


def _is_start(op: Any) -> bool:
    is_one = op.name.rpartition("/")[2].startswith("ones") and op.outputs[0].shape.rank == 0
    return is_one and any("gradient_tape/" in x.name for x in op.outputs[0].consumers())


def _scaling(op: Any, replicas: int) -> Any:
    """If `op` is the gradient of a user's division of one number by `replicas`, that division."""
    if op.type not in ("Mul", "RealDiv") or op.outputs[0].shape.rank != 0:
        return None
    if op.type == "Mul" and replicas == 2:
        return None  # A factor of 0.5 is common in losses, so it is no sign of two replicas.
    factor = replicas if op.type == "RealDiv" else 1 / replicas
    for constant in op.inputs:
        is_written = constant.op.type == "Const" and "gradient_tape/" not in constant.op.name
        if is_written and abs(tf.get_static_value(constant) - factor) < 1e-6:
            forward = next(x for x in constant.consumers() if "gradient_tape/" not in x.name)
            operand = next((x for x in forward.inputs if x is not constant), constant)
            return forward if _is_users(forward) and _terms(operand) != replicas else None
    return None


def _is_users(op: Any) -> bool:
    """False for the weights of compiled losses, and for what a loss function does."""
    paths = [path for path, _ in source_lines.framework_files(op)]
    plumbing = ("tensorflow/", "keras/ops/", "keras/backend/", "keras/utils/")
    callers = [x for x in paths if not (x or "").startswith(plumbing)]
    return callers[:1] == [None] and not any("/losses" in (x or "") for x in paths)


def _terms(tensor: Any) -> int:
    """A sum of as many losses as there are replicas is divided to get their mean."""
    if tensor.op.type in ("AddN", "AddV2"):
        return sum(map(_terms, tensor.op.inputs))
    return int(tensor.op.type != "Const")


def _descendants(ops: Iterable[Any], stop: str | None = None) -> set[Any]:
    found, unseen = set(), list(ops)
    while unseen:
        op = unseen.pop()
        if op not in found and op.type != stop and not hasattr(op, "shared_vars_update"):
            found.add(op)
            unseen += [x for tensor in op.outputs for x in tensor.consumers()]
    return found
