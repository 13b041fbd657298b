"""Shared variables, a mirrored strategy and a merged read path for TensorFlow."""

import importlib
from types import ModuleType

from shared_vars.devices import split_cpu
from shared_vars.merging.functions import explain, function
from shared_vars.merging.graphs import merge_graph
from shared_vars.multi_worker.strategy import MultiWorkerMirroredStrategy
from shared_vars.packing import packed
from shared_vars.replicas import check_replicas
from shared_vars.saved_models.loading import load
from shared_vars.sharing.errors import VariableMismatchError
from shared_vars.sharing.names import canonicalize_name
from shared_vars.sharing.store import VariableStore, make_fn
from shared_vars.strategy import MirroredStrategy, StrategyMixin

__all__ = [
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "StrategyMixin",
    "VariableMismatchError",
    "VariableStore",
    "canonicalize_name",
    "check_replicas",
    "explain",
    "function",
    "load",
    "make_fn",
    "merge_graph",
    "packed",
    "split_cpu",
]


def __getattr__(name: str) -> ModuleType:
    # These import Keras and Sonnet, so they load on first use.
    if name in ("callbacks", "sonnet"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
