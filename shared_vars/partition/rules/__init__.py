"""The rules by which ops run on shares, in families. An op that has none runs whole."""

from shared_vars.partition.rules import (
    blocks,
    containers,
    control,
    elementwise,
    indexing,
    integers,
    matmul,
    neural,
    random,
    reduce,
    shape,
    state,
)
from shared_vars.partition.rules.signatures import RULES

__all__ = [
    "RULES",
    "blocks",
    "containers",
    "control",
    "elementwise",
    "indexing",
    "integers",
    "matmul",
    "neural",
    "random",
    "reduce",
    "shape",
    "state",
]
