"""Tells from a function's source whether it changes only the containers that it makes itself."""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Iterator

METHODS = frozenset(
    {
        *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem"),
        *("remove", "discard", "clear", "add", "update", "setdefault", "sort", "reverse"),
        *("rotate", "move_to_end", "subtract", "fill", "put", "resize"),
    }
)
_DISPLAYS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_LOOKUPS = frozenset({"get", "getattr", "setdefault", "pop", "asarray"})  # They make nothing new.
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def fault(code: types.CodeType) -> str | None:
    """What the function does that may change an object which is older than the call."""
    source = "".join(linecache.getlines(code.co_filename))
    candidates = _functions(source).get((code.co_firstlineno, code.co_name))
    if not candidates:
        return "may change a container, and its source cannot be found"
    modules = _imported(source)
    changed = (x for function in candidates for x in _changed(function, modules))
    return next((f"changes {ast.unparse(target)}" for target in changed), None)


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has been edited since, or was never plain Python.
        return ast.Module([], [])


@functools.lru_cache(maxsize=8)
def _functions(source: str) -> dict[tuple[int, str], list[ast.AST]]:
    found: dict[tuple[int, str], list[ast.AST]] = {}
    for node in ast.walk(_parsed(source)):
        if isinstance(node, _FUNCTIONS):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((first, getattr(node, "name", "<lambda>")), []).append(node)
    return found


@functools.lru_cache(maxsize=8)
def _imported(source: str) -> frozenset[str]:
    """The names under which `tf.add` or `ops.append` is a function, and no container's method."""
    names = {"tf", "keras", "np"}
    for node in ast.walk(_parsed(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                if package in ("tensorflow", "keras", "numpy", "operator"):
                    names.add(alias.asname or alias.name.partition(".")[0])
    return frozenset(names)


def _changed(function: ast.AST, modules: frozenset[str]) -> Iterator[ast.expr]:
    nodes = list(ast.walk(function))
    own, aliases = _names(nodes)
    for node in nodes:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            # `x += y` makes a new tensor or number, but extends a list or an array in place.
            name, extends = node.target.id, isinstance(node.value, (*_DISPLAYS, ast.Tuple))
            if name in aliases or (extends and name not in own):
                yield node.target
        elif isinstance(node, (ast.Subscript, ast.Attribute)) and _changes(node):
            is_own = getattr(node.value, "id", None) in own
            if not is_own and _root(node.value) not in modules:
                yield node.value


def _changes(node: ast.Subscript | ast.Attribute) -> bool:
    return getattr(node, "attr", None) in METHODS or not isinstance(node.ctx, ast.Load)


def _names(nodes: list[ast.AST]) -> tuple[set[str], set[str]]:
    """The local names that only ever hold new objects, and those that may hold an outer one."""
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    stored = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    local = (parameters | {name.id for name in stored}) - {"self"}
    own = {x.kwarg.arg for x in nodes if isinstance(x, ast.arguments) and x.kwarg}
    other, aliases, explained = parameters - own, set(), set()
    for node in nodes:
        if isinstance(node, ast.AugAssign):
            explained.add(node.target)
        for target, value in _assignments(node):
            explained.add(target)
            (own if _is_new(value) else other).add(target.id)
            if not _is_new(value) and _root(value) not in local:
                aliases.add(target.id)
    return own - other - {name.id for name in stored if name not in explained}, aliases


def _assignments(node: ast.AST) -> Iterator[tuple[ast.Name, ast.expr]]:
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            unpacks = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts) if unpacks else [(target, node.value)]  # type: ignore[attr-defined]
            yield from ((name, value) for name, value in pairs if isinstance(name, ast.Name))


def _is_new(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return getattr(value.func, "attr", getattr(value.func, "id", None)) not in _LOOKUPS
    if isinstance(value, ast.IfExp):
        return _is_new(value.body) and _is_new(value.orelse)
    return isinstance(value, (*_DISPLAYS, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Tuple))


def _root(value: ast.expr) -> str | None:
    """The name with which an expression such as `a.b[0].c` starts."""
    while isinstance(value, (ast.Attribute, ast.Subscript)):
        value = value.value
    return getattr(value, "id", None)
