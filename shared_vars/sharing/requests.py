"""What a call to a variable creator asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from shared_vars.sharing import names, sites

Traits = dict[str, object]


@dataclasses.dataclass(frozen=True)
class Request:
    """A request, less anything that holds a value."""

    path: str
    traits: Traits
    site: sites.Site = ()
    site_in_scope: sites.Site = ()
    source: str = "not recorded"

    @classmethod
    def capture(cls, arguments: Mapping[str, Any], opener: sites.Site) -> Request:
        """Reads a creator's arguments, the name scope and the stack. Runs no initializer."""
        site = sites.current_site()
        path = names.variable_path(tf.get_current_name_scope(), arguments.get("name"))
        return cls(
            path, _requested(arguments), site, sites.inside(site, opener), sites.describe(site)
        )


def traits_of(variable: Any) -> Traits:
    """The traits that a variable ended up with."""
    stated = ("shape", "dtype", "trainable", "synchronization", "aggregation")
    return _requested({name: getattr(variable, name, None) for name in stated})


def _requested(arguments: Mapping[str, Any]) -> Traits:
    """The traits that the arguments state or imply. A callable initial value implies none."""
    shape, dtype, value = (arguments.get(key) for key in ("shape", "dtype", "initial_value"))
    if (shape is None or dtype is None) and value is not None and not callable(value):
        implied_shape, implied_dtype = _shape_and_dtype(value, dtype)
        shape = implied_shape if shape is None else shape
        dtype = implied_dtype if dtype is None else dtype

    traits: Traits = {}
    if shape is not None:
        shape = tf.TensorShape(shape)
        traits["shape"] = "<unknown>" if shape.rank is None else tuple(shape.as_list())
    if dtype is not None:
        traits["dtype"] = tf.as_dtype(dtype).base_dtype.name
    synchronization = _mode(tf.VariableSynchronization, arguments.get("synchronization"), "AUTO")
    trainable = arguments.get("trainable")
    traits["synchronization"] = "ON_WRITE" if synchronization == "AUTO" else synchronization
    traits["trainable"] = synchronization != "ON_READ" if trainable is None else bool(trainable)
    traits["aggregation"] = _mode(tf.VariableAggregation, arguments.get("aggregation"), "NONE")
    return traits


def _shape_and_dtype(value: Any, dtype: Any) -> tuple[Any, Any]:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        if all(isinstance(x, (int, float, complex, str, bytes)) for x in tf.nest.flatten(value)):
            proto = tf.make_tensor_proto(value, dtype)  # It adds no node to a graph.
            return proto.tensor_shape, proto.dtype
        value = tf.convert_to_tensor(value, dtype)
    return value.shape, value.dtype


def _mode(kind: Any, value: Any, default: str) -> str:
    """The name of an enum member, given as a member of the TF1 or TF2 enum or as a number."""
    return default if value is None else kind(getattr(value, "value", value)).name
