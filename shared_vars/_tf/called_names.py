"""What a node of a graph runs."""

from __future__ import annotations

from collections.abc import Iterator

from shared_vars._tf.protos import NodeDef


def names_in(node: NodeDef) -> Iterator[str]:
    """The node's op, which may be a function's name, and each function in its attributes."""
    yield node.op
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)
