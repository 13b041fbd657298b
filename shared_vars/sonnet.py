"""The strategy for Sonnet, whose optimizers refuse all but Sonnet's own."""

from __future__ import annotations

try:
    import sonnet as snt
except ModuleNotFoundError as error:
    if error.name != "sonnet":
        raise
    raise ModuleNotFoundError("shared_vars.sonnet needs Sonnet: pip install dm-sonnet") from error

from shared_vars.strategies.mirrored import MirroredStrategy

__all__ = ["Replicator"]


class Replicator(MirroredStrategy, snt.distribute.Replicator):
    """`snt.distribute.Replicator` with checked sharing and the merged path.

    It takes the arguments of `shared_vars.MirroredStrategy`. As in Sonnet, variables are local to
    their replica, so all-reduce the gradients before applying them.
    """
