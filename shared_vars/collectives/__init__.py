"""Reductions that work in conds, loops and threads, and beside other strategies."""

from shared_vars.collectives.among_workers import sum_among_workers
from shared_vars.collectives.carriers import carrier, through_collective
from shared_vars.collectives.cross_device_ops import (
    group_for_replicas,
    reserve_group_keys,
    reserve_group_keys_for_copy,
    set_up,
)
from shared_vars.collectives.sums import batch_reduce_to, reduce_to

__all__ = [
    "batch_reduce_to",
    "carrier",
    "group_for_replicas",
    "reduce_to",
    "reserve_group_keys",
    "reserve_group_keys_for_copy",
    "set_up",
    "sum_among_workers",
    "through_collective",
]
