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


def scope_parts(scope: str) -> list[str]:
    """The components of a name scope, less the `replica_N` that tracing adds."""
    return [part for part in scope.split("/") if part and not _REPLICA_SCOPE.fullmatch(part)]


def variable_path(scope: str, name: str | None) -> str:
    """A variable's name under its name scope."""
    return "/".join([*scope_parts(scope), (name or "Variable").rstrip("/")])


def is_scope_of(part: str, owner: str) -> bool:
    """Whether a component of a name scope is `owner`, perhaps with a counter that a graph added."""
    return owner in (part, canonicalize_name(part))


def plain_parts(path: str) -> list[str]:
    """The components of a path, without counters."""
    return without_counters(path).split("/")


def one_ends_the_other(first: str, second: str) -> bool:
    """True of `dense/kernel` and `net/dense_3/kernel`."""
    return all(a == b for a, b in zip(plain_parts(first)[::-1], plain_parts(second)[::-1]))


def one_contains_the_other(first: list[str], second: list[str]) -> bool:
    """Whether the longer list has all items of the shorter one, in the same order."""
    shorter, longer = sorted((first, second), key=len)
    remaining = iter(longer)
    return all(item in remaining for item in shorter)


def suffixes(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
