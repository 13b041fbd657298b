"""Whose code is taken on trust to do the same on every replica."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from typing import Any

# Any way in which these tell the replicas apart shows in the trace or in the replica context.
# tf_keras is not among them: its layers count and draw seeds in Python as they are traced.
_FRAMEWORKS = frozenset({"tensorflow", "keras", "sonnet", "shared_vars", "optree", "tree"})
_PURE_MODULES = frozenset(
    {
        *("abc", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum"),
        *("functools", "itertools", "math", "ml_dtypes", "numbers", "numpy", "operator", "re"),
        *("string", "types", "typing", "warnings", "wrapt"),
    }
)
_IMPURE_FUNCTIONS = frozenset(
    {
        *("breakpoint", "delattr", "eval", "exec", "globals", "hash", "id", "input", "next"),
        *("open", "print", "setattr", "vars", "__import__", "setitem", "delitem", "iadd"),
        *("copyto", "fromfile", "load", "loadtxt", "put", "save", "savetxt", "savez"),
    }
)
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


def module_of(value: Any) -> str:
    """The module that defines a function or a class, even if `functools.wraps` says another."""
    name = getattr(value, "__globals__", {}).get("__name__") if callable(value) else None
    return str(name or getattr(value, "__module__", None) or "")


def package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")


def is_framework(module: str) -> bool:
    return package(module) in _FRAMEWORKS


def is_trusted(module: str, name: str = "") -> bool:
    """Whether a module, or its function of that name, may run once in place of several times."""
    if is_framework(module):
        return True
    pure = package(module) in _PURE_MODULES and not module.startswith("numpy.random")
    return pure and name not in _IMPURE_FUNCTIONS


@functools.cache
def is_users(module: str) -> bool:
    """Whether a module's code is to be read, being neither trusted nor known to have effects."""
    if is_trusted(module) or package(module) in ("numpy", "tf_keras", "absl"):
        return False
    if module in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not file.startswith(_STANDARD) or "-packages" in file
