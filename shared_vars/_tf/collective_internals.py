"""The private classes and functions on which our collectives are built."""

from __future__ import annotations

from typing import Any

from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.python.distribute.device_util import get_host_for_device
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext as in_xla
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from shared_vars._tf.protos import AttrValue

__all__ = [
    "CollectiveAllReduce",
    "PerReplica",
    "ResourceVariable",
    "eager_mode",
    "get_host_for_device",
    "in_xla",
    "stop_recording",
]


def keep_in_graph(tensor: Any) -> None:
    """Forbids Grappler to remove the op that makes a tensor."""
    tensor.op._set_attr("_grappler_do_not_remove", AttrValue(b=True))


def reduces_with_collectives(extended: Any, value: Any) -> bool:
    """Whether a strategy would reduce this value with collective ops."""
    choose = getattr(extended, "_get_cross_device_ops", lambda _: None)
    return isinstance(choose(value), CollectiveAllReduce)
