"""What a call to a variable creator asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from shared_vars.sharing import names, owners, places, sites
from shared_vars.sharing.places import Place

Traits = dict[str, object]


@dataclasses.dataclass(frozen=True)
class Request:
    """What identifies the variable that is asked for. It refers to no tensor, layer or frame."""

    path: str  # The name scope, the innermost owner and the name.
    traits: Traits
    full_path: str  # The same with every owner.
    outer_owners: tuple[str, ...] = ()  # Those that `path` lacks, innermost first.
    places: tuple[Place, ...] = ()
    owner_is_unnamed: bool = False
    tower_path: str | None = None  # `path` less a lone owner that opened no scope.
    site: sites.Site = ()
    site_in_scope: sites.Site = ()
    source: str = "not recorded"

    @classmethod
    def capture(
        cls, arguments: Mapping[str, Any], opener: sites.Site
    ) -> tuple[Request, list[owners.Owner]]:
        """Reads a creator's arguments, the name scope and the stack. Runs no initializer.

        Returns:
            The request, and the variable's owners, innermost first.
        """
        site = sites.current_site()
        frames, opening_frame = sites.frames_inside(site, opener)
        its_owners = owners.on_stack(frames)
        scope, name = tf.get_current_name_scope(), arguments.get("name")
        path, full_path, outer_owners = _paths(scope, name, its_owners)
        plain_path = names.variable_path(scope, name)
        lone_owner = len(its_owners) == 1 and path.count("/") > plain_path.count("/")
        if arguments.get("shape") is None:
            arguments = {**arguments, "shape": owners.keras_shape(frames)}
        request = cls(
            path,
            _requested(arguments),
            full_path,
            outer_owners,
            places.of_owners(its_owners, frames + opening_frame),
            bool(its_owners) and its_owners[0].has_default_name,
            plain_path if lone_owner else None,
            site,
            sites.inside(site, opener),
            sites.describe(site),
        )
        return request, its_owners


def _paths(
    scope: str, name: str | None, its_owners: list[owners.Owner]
) -> tuple[str, str, tuple[str, ...]]:
    """A request's path, full path and outer owners.

    An owner that opened no name scope goes where its scope would have been. Only the innermost
    goes into the path, because the others depend on the route by which it was called.
    """
    parts = names.scope_parts(scope)
    end, missing = len(parts), []
    for owner in its_owners:
        found = [at for at in range(end) if names.is_scope_of(parts[at], owner.name)]
        if found:
            end = found[-1]
            if not owner.keeps_its_scope:
                parts[end] = owner.name
        elif owner is its_owners[0]:
            parts.append(owner.name)
        else:
            missing.append((end, owner.name))
    parts.append(names.variable_path("", name))
    full = list(parts)
    for at, owner_name in missing:
        full.insert(at, owner_name)
    return "/".join(parts), "/".join(full), tuple(owner_name for _, owner_name in missing)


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
