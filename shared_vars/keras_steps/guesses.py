"""Signs that a step is written for replicas, though it never asks the strategy."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shared_vars import source_lines
from shared_vars._tf import keras_trainer

_PASS_ON = ("Cast", "Identity", "Mul", "Neg", "RealDiv")


def is_built_for_one_replica(model: Any, rows: int | None, replicas: int) -> bool:
    """Whether the model declares a batch size, and that is a replica's part of `rows`."""
    return any(size * replicas == rows for size in keras_trainer.declared_batch_sizes(model))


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
        if _scales(op, replicas):
            return (op,)
        if op.type in _PASS_ON and op.outputs[0].shape.rank == 0:
            return following(op.outputs[0])
        return None if _descendants([op], stop="AddN") & from_batch else ()

    def following(tensor: Any) -> tuple[Any, ...] | None:
        found = [scalings(x) for x in tensor.consumers()]
        return None if None in found else tuple(op for some in found for op in some or ())

    return next((found[0] for found in map(following, starts) if found), None)


def _is_start(op: Any) -> bool:
    is_one = op.name.rpartition("/")[2].startswith("ones") and op.outputs[0].shape.rank == 0
    return is_one and any("gradient_tape/" in x.name for x in op.outputs[0].consumers())


def _scales(op: Any, replicas: int) -> bool:
    """Whether `op` is the gradient of a user's division of one number by `replicas`."""
    if op.type not in ("Mul", "RealDiv") or op.outputs[0].shape.rank != 0:
        return False
    if op.type == "Mul" and replicas == 2:
        return False  # Many losses have a half in them.
    factor = replicas if op.type == "RealDiv" else 1 / replicas
    for constant in op.inputs:
        is_written = constant.op.type == "Const" and "gradient_tape/" not in constant.op.name
        if is_written and abs(tf.get_static_value(constant) - factor) < 1e-6:
            forward = next(x for x in constant.consumers() if "gradient_tape/" not in x.name)
            operand = next((x for x in forward.inputs if x is not constant), constant)
            return _is_users(forward) and _terms(operand) != replicas
    return False


def _is_users(op: Any) -> bool:
    """False for the weights of compiled losses, and for what a loss function does."""
    paths = [path for path, _ in source_lines.framework_files(op)]
    plumbing = ("tensorflow/", "keras/src/ops/", "keras/src/backend/", "keras/src/utils/")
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
