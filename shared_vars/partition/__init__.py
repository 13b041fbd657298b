"""Runs a function that is written for one device on many, by partitioning its graph.

`function.Partitioned` is the way in. `batches` finds each replica's rows, `tracing` gets one
device's graph, `propagation` turns it into a program by the `rules`, and `programs.lowering` builds
that program on a `mesh` of devices.
"""

from shared_vars.partition.batches import UnevenShares
from shared_vars.partition.function import Message, Partitioned
from shared_vars.partition.programs.nodes import CannotPartition
from shared_vars.partition.rules.reduce import share_mean
from shared_vars.partition.rules.sharded import parts_of
from shared_vars.partition.updates import HandedOver, hand_over

__all__ = [
    "CannotPartition",
    "HandedOver",
    "Message",
    "Partitioned",
    "UnevenShares",
    "hand_over",
    "parts_of",
    "share_mean",
]
