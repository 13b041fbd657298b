"""The rules by which ops run on shares, in families. An op that has none runs whole."""

from shared_vars.partition.rules import (  # noqa: F401  Importing a family registers its rules.
    blocks,
    containers,
    control,
    elementwise,
    equations,
    indexing,
    integers,
    matmul,
    neural,
    random,
    reduce,
    shape,
    sparse,
    state,
)
from shared_vars.partition.rules.signatures import RULES

__all__ = ["RULES"]
