"""Lengths of axes that are not known until the step runs, as products of symbols."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Optional, Union

# A symbol is a set of numbers. That of two axes that were broadcast together is their union.
Symbol = frozenset[int]
_BATCH: Symbol = frozenset({0})
_ANY: Symbol = frozenset({-1})  # A factor that may differ each time that it is met.
_numbers = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Size:
    """A positive number times some unknown lengths."""

    factor: int
    symbols: tuple[Symbol, ...]


Dim = Optional[Union[int, Size]]  # None if nothing is known.
ROWS = Size(1, (_BATCH,))


def unknown() -> Size:
    """A length that is equal to itself, and not known to be equal to any other."""
    return Size(1, (frozenset({next(_numbers)}),))


def now() -> int:
    """A number that tells the symbols made so far from later ones, for `forget_since`."""
    return next(_numbers)


def _size(factor: int, symbols: Iterable[Symbol]) -> Dim:
    ordered = tuple(sorted(symbols, key=sorted))
    if not ordered or factor == 0:
        return factor
    return Size(factor, ordered) if factor > 0 else None


def _parts(dim: int | Size) -> tuple[int, tuple[Symbol, ...]]:
    return (dim.factor, dim.symbols) if isinstance(dim, Size) else (dim, ())


def times(a: Dim, b: Dim) -> Dim:
    if a is None or b is None:
        return None
    (x, left), (y, right) = _parts(a), _parts(b)
    return _size(x * y, left + right)


def product(dims: Iterable[Dim]) -> Dim:
    one: Dim = 1
    return functools.reduce(times, dims, one)


def divided(a: Dim, b: Dim) -> Dim:
    """The quotient, if it is certain that there is no remainder. Else None."""
    if a is None or b is None or b == 0:
        return None
    (x, symbols), (y, divisors) = _parts(a), _parts(b)
    left = list(symbols)
    for symbol in divisors:
        if symbol not in left:
            return None
        left.remove(symbol)
    return None if x % y else _size(x // y, left)


def equal(a: Dim, b: Dim) -> bool:
    """Whether two lengths are certainly the same."""
    return a is not None and a == b


def broadcast(a: Dim, b: Dim) -> Dim:
    """The length that two axes of an elementwise op give."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int):
        return a
    left, right = divided(a, ROWS), divided(b, ROWS)
    if left is not None and right is not None:
        return times(ROWS, broadcast(left, right))
    if left is not None or right is not None:
        return times(ROWS, unknown())
    if a and b and a.factor == b.factor == len(a.symbols) == len(b.symbols) == 1:
        return Size(1, (a.symbols[0] | b.symbols[0],))
    return None


def _some_multiple(dim: Dim) -> Dim:
    return None if divided(dim, ROWS) is None or dim == 0 else _size(1, (_BATCH, _ANY))


def either(a: Dim, b: Dim) -> Dim:
    """What holds for both. Pass the result to `named` before it is compared with another."""
    if a == b:
        return a
    return _some_multiple(a) if _some_multiple(b) else None


def forget_since(moment: int, dim: Dim) -> Dim:
    """Drops the symbols of a loop's body, which stand for other lengths in each round."""
    is_recent = isinstance(dim, Size) and any(max(x) > moment for x in dim.symbols)
    return _some_multiple(dim) if is_recent else dim


def named(dim: Dim) -> Dim:
    """Gives a new symbol to the factor that `either` or `forget_since` left open."""
    return times(ROWS, unknown()) if isinstance(dim, Size) and _ANY in dim.symbols else dim


def guess(dim: Dim) -> int:
    """A likely length. It only serves to choose the cheaper of two right ways."""
    factor, symbols = _parts(unknown() if dim is None else dim)
    return factor * 64 ** len(symbols)
