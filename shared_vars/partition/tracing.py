"""Traces a function as one device would run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from shared_vars.partition.programs.nodes import CannotPartition
from shared_vars.variables import one_device


def one_devices_graph(
    strategy: Any, name: str, fn: Callable[..., Any], specs: Sequence[Any]
) -> Any:
    """The graph of `fn`. As in a tf.function, a trace that makes variables is made again."""
    for _ in range(2):
        mode = one_device.OneDevice(strategy)
        try:
            graph = mode.trace(name, fn, specs)
        except one_device.UnliftableError as error:
            raise CannotPartition(
                "it makes a variable whose first value depends on the batch"
            ) from error
        if not mode.variables_made:
            return graph
    raise ValueError(
        f"{name} makes new variables each time that it runs. Make them once, outside it or in its "
        "first call."
    )
