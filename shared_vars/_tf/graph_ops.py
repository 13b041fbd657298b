"""Repeats an op of the graph being traced."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def repeat(op: Any, inputs: list[Any]) -> list[Any]:
    """The outputs of a new op like `op` but for its inputs. Gradient tapes record it."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    dtypes = [output.dtype for output in op.outputs]
    new = op.graph._create_op_internal(op.type, inputs, dtypes, attrs=attrs)
    flat_attrs = tuple(item for name in attrs for item in (name, new.get_attr(name)))
    tf.__internal__.record_gradient(op.type, inputs, flat_attrs, new.outputs)
    return list(new.outputs)
