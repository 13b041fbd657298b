"""Refuses a step that divides its whole loss by a constant that equals the number of replicas.

The constant may be part of the loss, or a count that the program read from the strategy earlier.
The graph cannot tell, and the two differ by that factor.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import func_graphs
from shared_vars.reports import source_lines

_PASS_ON = ("Cast", "Identity", "Mul", "Neg", "RealDiv")


def refuse_division(graph: Any, replicas: int) -> None:
    """Raises a ValueError if a step's graph, or a function that it calls, has such a division."""
    graphs = [graph, *func_graphs.called_graphs(graph)] if replicas > 1 else []
    for op in filter(None, (_division(each, replicas) for each in graphs)):
        raise ValueError(
            f"The step divides its whole loss by {replicas} ({source_lines.users_line(op)}), which "
            "is also the number of replicas. If that is part of the loss, make the strategy with "
            'step_written_for="one_device". If it scales for the replicas, pass '
            'step_written_for="replicas", or read `num_replicas_in_sync` inside the step.'
        )


def _division(graph: Any, replicas: int) -> Any:
    """The op that divides all of a loss, or None. Penalties on weights alone do not count."""
    ops = graph.get_operations()
    # A tape starts from a constant 1, and the scaling of a loss is among the first ops after it.
    starts = [x.outputs[0] for x in ops if x.type == "Const" and _is_start(x)]
    if not starts:
        return None
    from_batch = _descendants(x.op for x in graph.inputs if x.dtype != tf.resource)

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
            return forward if _is_users(forward) else None
    return None


def _is_users(op: Any) -> bool:
    """False for the weights of compiled losses, and for what a loss function does."""
    paths = [path for path, _ in source_lines.framework_files(op)]
    plumbing = ("tensorflow/", "keras/ops/", "keras/backend/", "keras/utils/")
    callers = [x for x in paths if not (x or "").startswith(plumbing)]
    return callers[:1] == [None] and not any("/losses" in (x or "") for x in paths)


def _descendants(ops: Iterable[Any], stop: str | None = None) -> set[Any]:
    found, unseen = set(), list(ops)
    while unseen:
        op = unseen.pop()
        if op not in found and op.type != stop and op.outputs:
            found.add(op)
            unseen += [x for tensor in op.outputs for x in tensor.consumers()]
    return found
