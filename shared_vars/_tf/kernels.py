"""Questions for TensorFlow's kernel registry, which also knows devices that are not present."""

from __future__ import annotations

import functools
from typing import Any

from tensorflow.python.framework import kernels, op_def_registry


@functools.cache
def _constraints(op: str, device_type: str) -> list[dict[str, frozenset[int]]]:
    """For each kernel that the device can use, the dtypes that it allows for each attribute."""
    fallback = None if device_type.startswith("XLA") else "DEFAULT"
    return [
        {rule.name: frozenset(rule.allowed_values.list.type) for rule in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type in (device_type, fallback)
    ]


def op_def(op: str) -> Any:
    """A registered op's OpDef, or None."""
    return op_def_registry.get(op)


def dtypes(node: Any) -> tuple[int, ...]:
    """The dtypes in a NodeDef's attributes, which choose among its op's kernels."""
    return tuple(dtype for name in sorted(node.attr) for dtype in _dtypes_in(node, name))


def _dtypes_in(node: Any, name: str) -> list[int]:
    if name not in node.attr:
        return []
    value = node.attr[name]
    return [value.type] if value.type else list(value.list.type)


def supports(node: Any, device_type: str) -> bool:
    """Whether a kernel is registered for a NodeDef's op and dtypes on this type of device."""
    return any(
        all(allowed.issuperset(_dtypes_in(node, name)) for name, allowed in kernel.items())
        for kernel in _constraints(node.op, device_type)
    )
