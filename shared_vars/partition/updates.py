"""Lets a traced step leave work that involves all devices, such as an optimizer's, for later.

In the one-device graph such work is one op that calls Python, and takes the tensors and variables
that the work uses. TensorFlow orders it with the other users of those variables. The partitioner
builds the work in its place, so the op itself never runs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars.partition.programs.layouts import WHOLE
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.program import Joint
from shared_vars.partition.programs.values import Need


@dataclasses.dataclass(frozen=True)
class HandedOver:
    """Work on all devices' variables.

    Attributes:
        devices: For each tensor, the position of the device that needs it.
        run: Is given the whole tensors, and builds the work in the caller's graph.
    """

    devices: Sequence[int]
    run: Callable[[list[Any]], None]


def hand_over(update: HandedOver, tensors: Sequence[Any], handles: Sequence[Any]) -> None:
    """Adds `update` to the graph. `handles` are those of the variables that it reads or writes."""
    token = "an update that only the partitioner can run"
    op = tf.raw_ops.EagerPyFunc(input=[*tensors, *handles], token=token, Tout=[], name="update")
    op.graph.add_to_collection((HandedOver, op), update)


def update_of(op: Any) -> HandedOver | None:
    """The update that an op of the one-device graph stands for, if any."""
    found = op.type == "EagerPyFunc" and op.graph.get_collection((HandedOver, op))
    return found[0] if found else None


def partition(node: Node, update: HandedOver) -> None:
    """Adds the joint step that sends each tensor to its device, and does the work."""
    count = len(update.devices)
    tensors, handles = node.inputs[:count], node.inputs[count:]

    def run(mesh: Any, given: list[list[Any]]) -> list[list[Any]]:
        update.run([x[device] for x, device in zip(given, update.devices)])
        return []

    joint = Joint([x.get(WHOLE, Need(node.op, at)) for x, at in zip(tensors, update.devices)], run)
    node.program.add(joint, [])
    node.program.order(joint, (), set(handles))
