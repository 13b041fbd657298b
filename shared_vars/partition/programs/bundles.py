"""Sends the small sums of one exchange as one vector, since a transfer costs the same at any size.

The vector is put together by the stage before the exchange, and taken apart by the one after it.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_pieces
from shared_vars.partition.programs import encoding
from shared_vars.partition.programs.program import Exchange, Phase, Program


def bundle(program: Program, times: Mapping[Any, int]) -> bool:
    """Changes a finished program, given the times of its live ops. True if anything changed."""
    users = collections.defaultdict(list)
    for node in times:
        for tensor in node.inputs:
            users[program.maker(tensor)].append(node)
    groups = collections.defaultdict(list)
    for node, time in times.items():
        next_stage = time - Phase.EXCHANGE + len(Phase)
        if _is_small_sum(node) and all(times[x] >= next_stage for x in users[node]):
            groups[time].append(node)
    bundles = [group for group in groups.values() if len(group) > 1]
    for group in bundles:
        for exchange, total in zip(group, _summed(program, group)):
            _replace(program, users[exchange], exchange.outputs[0], total)
    return bool(bundles)


def _is_small_sum(node: Any) -> bool:
    if not isinstance(node, Exchange) or node.kind != "sum" or node.device is not None:
        return False
    return encoding.is_small(node.inputs[0])


def _summed(program: Program, group: Sequence[Exchange]) -> list[Any]:
    def exchange(vector: Any) -> Any:
        step = Exchange("sum", [vector], group[0].cause)
        return program.add(step, [(vector.dtype, vector.shape)])[0]

    with program.building():
        return encoding.summed([x.inputs[0] for x in group], exchange, program.share.replicas)


def _replace(program: Program, users: Sequence[Any], old: Any, new: Any) -> None:
    program.outputs = [new if x is old else x for x in program.outputs]
    for user in users:
        if isinstance(user, tf.Operation):
            graph_pieces.replace_input(user, old, new)
        else:
            user.inputs = [new if x is old else x for x in user.inputs]
