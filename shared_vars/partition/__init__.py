"""Runs a function that is written for one device on many, by partitioning its graph.

`partitioned.Partitioned` is the way in. `observing` finds each replica's rows, `tracing` gets one
device's graph, and `assembly` does the rest: `propagation` turns the graph into a program by the
`rules`, and `programs.lowering` builds that program on a `mesh` of devices.
"""

from shared_vars.partition.partitioned import Message, Partitioned, into_shares
from shared_vars.partition.programs.nodes import CannotPartition
from shared_vars.partition.rules.reduce import share_mean
from shared_vars.partition.rules.weights import shards_of
from shared_vars.partition.updates import HandedOver, hand_over

__all__ = [
    "CannotPartition",
    "HandedOver",
    "Message",
    "Partitioned",
    "hand_over",
    "into_shares",
    "shards_of",
    "share_mean",
]
