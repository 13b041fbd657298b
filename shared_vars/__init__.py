"""Shared variables, a mirrored strategy and a merged read path for TensorFlow.

Each name loads on first use. So Keras and Sonnet are imported only by those who need them, and the
command line can quiet TensorFlow before it starts.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "MirroredStrategy": "strategies.mirrored",
    "MultiWorkerMirroredStrategy": "strategies.multi_worker.cluster_strategy",
    "StrategyMixin": "strategies.mixin",
    "VariableMismatchError": "sharing.mismatch",
    "VariableStore": "sharing.store",
    "canonicalize_name": "sharing.names",
    "check_replicas": "checks.replica_check",
    "check_step": "checks.step_check",
    "explain": "functions.function",
    "function": "functions.function",
    "load": "saved_models.loading",
    "make_fn": "sharing.store",
    "merge_graph": "rewrite.graphs",
    "packed": "packing",
    "packing_report": "packing",
    "split_cpu": "strategies.devices",
}

if TYPE_CHECKING:
    from shared_vars import callbacks as callbacks
    from shared_vars import sonnet as sonnet
    from shared_vars.checks.replica_check import check_replicas as check_replicas
    from shared_vars.checks.step_check import check_step as check_step
    from shared_vars.functions.function import explain as explain
    from shared_vars.functions.function import function as function
    from shared_vars.packing import packed as packed
    from shared_vars.packing import packing_report as packing_report
    from shared_vars.rewrite.graphs import merge_graph as merge_graph
    from shared_vars.saved_models.loading import load as load
    from shared_vars.sharing.mismatch import VariableMismatchError as VariableMismatchError
    from shared_vars.sharing.names import canonicalize_name as canonicalize_name
    from shared_vars.sharing.store import VariableStore as VariableStore
    from shared_vars.sharing.store import make_fn as make_fn
    from shared_vars.strategies.devices import split_cpu as split_cpu
    from shared_vars.strategies.mirrored import MirroredStrategy as MirroredStrategy
    from shared_vars.strategies.mixin import StrategyMixin as StrategyMixin
    from shared_vars.strategies.multi_worker.cluster_strategy import (
        MultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy,
    )
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "sonnet"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"{__name__}.{_HOMES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
