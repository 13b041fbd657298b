"""Variable names and paths, with and without the counters that make them unique."""

from __future__ import annotations

import re

_FINAL_COUNTER = re.compile(r"_[0-9]+(?=/|\Z)")
_ANY_COUNTER = re.compile(r"_[0-9]+(?=[_/]|\Z)")
_BETWEEN_WORDS = re.compile(r"/|_(?![0-9]+(?:[_/]|\Z))")
_REPLICA_SCOPE = re.compile(r"replica_[0-9]+")


def canonicalize_name(name: str | None) -> str:
    """Removes the counter, if any, from the end of each component of a variable's name.

    >>> canonicalize_name("dense_12/kernel_1")
    'dense/kernel'
    >>> [canonicalize_name(name) for name in (None, "foo1", "foo_a", "foo_1:0")]
    ['Variable', 'foo1', 'foo_a', 'foo_1:0']
    """
    if name is None:
        return "Variable"
    if not isinstance(name, str):
        raise TypeError(f"A variable's name is a string or None, not {name!r}.")
    return _FINAL_COUNTER.sub("", name)


def without_counters(path: str) -> str:
    """Also removes counters inside a component, as in Keras's `dense_6_kernel_momentum`."""
    return _ANY_COUNTER.sub("", path)


def words(path: str) -> list[str]:
    """Each word with its counters, last first: `m`, `slot_7` and `enc_1` for `enc_1/slot_7_m`."""
    return _BETWEEN_WORDS.split(path)[::-1]


def variable_path(scope: str, name: str | None) -> str:
    """The name scope and the name, less the `replica_N` scope that tracing adds."""
    parts = [part for part in scope.split("/") if part and not _REPLICA_SCOPE.fullmatch(part)]
    return "/".join([*parts, (name or "Variable").rstrip("/")])


def suffixes(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
