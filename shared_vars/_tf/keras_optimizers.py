"""The private side of a Keras 3 optimizer: its slots, and the stages of its step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import classes

_EXTENSION = "_shared_vars_packer"

# Lists with an entry for each variable that Keras reads itself, outside the update rule.
_ACCUMULATORS, AVERAGES = "_accumulated_gradients", "_model_variables_moving_average"

# The methods that a packed step replaces, or calls with a bucket for a variable.
_STAGES = (
    "apply",
    "apply_gradients",
    "_all_reduce_sum_gradients",
    "_apply_weight_decay",
    "_backend_apply_gradients",
    "_backend_update_step",
    "_clip_gradients",
    "_distributed_tf_update_step",
    "_get_variable_index",
    "_use_weight_decay",
    "_var_key",
)


def extension(optimizer: Any) -> Any:
    """What `extend` attached, or None."""
    return vars(optimizer).get(_EXTENSION)


def extend(optimizer: Any, value: Any) -> None:
    """Attaches an object that neither Keras nor TensorFlow tracks or saves."""
    vars(optimizer)[_EXTENSION] = value


def backing(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def set_backing(variable: Any, value: tf.Variable) -> None:
    variable._value = value


def strategy_of(optimizer: Any) -> Any:
    """The strategy in whose scope the optimizer was made. None until its constructor has ended."""
    return vars(optimizer).get("_distribution_strategy")


def set_strategy(optimizer: Any, strategy: Any) -> None:
    vars(optimizer)["_distribution_strategy"] = strategy


def trained(optimizer: Any) -> Sequence[Any]:
    """The variables that the optimizer was built for."""
    # Keras 3.10's LossScaleOptimizer leaves them to the one inside it.
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return (optimizer.inner_optimizer if is_scaler else optimizer)._trainable_variables


def state(optimizer: Any) -> list[keras.Variable]:
    """The optimizer's own variables, without those of optimizers inside it."""
    return list(optimizer._variables)


def key(optimizer: Any, variable: Any) -> Any:
    """Equal for a variable, its Keras wrapper and each of its copies."""
    return optimizer._var_key(variable)


def index(optimizer: Any, variable: Any) -> int:
    """The position of `variable` in `trained`, and in each list of slots."""
    return optimizer._get_variable_index(variable)


def is_overwritten(variable: Any) -> bool:
    """Whether a step sets the variable to its gradient."""
    return getattr(variable, "overwrite_with_gradient", False)


def clips(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def decays(optimizer: Any, variable: Any) -> bool:
    """Whether weight decay applies to a variable."""
    if optimizer.weight_decay is None and not has_own_decay(optimizer):
        return False
    if not optimizer.built and hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return not optimizer._is_excluded_from_weight_decay(variable)
    return optimizer._use_weight_decay(variable)


def has_own_decay(optimizer: Any) -> bool:
    """Whether the class decays weights in its own way, as Muon does."""
    return type(optimizer)._apply_weight_decay is not keras.optimizers.Optimizer._apply_weight_decay


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that one holds, as attributes or in lists or dicts."""
    found = {}
    for name, value in vars(optimizer).items():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, (dict, list, tuple)) else [value]:
            if isinstance(item, keras.optimizers.Optimizer) and not name.startswith("_self_"):
                found[id(item)] = item
    return list(found.values())


def slots(optimizer: Any) -> dict[str, Sequence[keras.Variable | None]]:
    """The attributes that list, for each trained variable, a variable of the optimizer's."""
    own = set(map(id, optimizer._variables))
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("_variables", "_trainable_variables")
        and isinstance(value, (list, tuple))
        and len(value) == len(optimizer._trainable_variables)
        and any(id(entry) in own for entry in value)
        and all(entry is None or id(entry) in own for entry in value)
    }


def other_state(optimizer: Any) -> list[keras.Variable]:
    """The optimizer's variables that are in no list of slots."""
    listed = {id(slot) for row in slots(optimizer).values() for slot in row}
    return [variable for variable in optimizer._variables if id(variable) not in listed]


def of_the_rule(slots: Mapping[str, Any]) -> list[Any]:
    """Of one variable's slots, those that `update_step` may change."""
    return [slot for name, slot in slots.items() if name not in (_ACCUMULATORS, AVERAGES)]


def accumulator(slots: Mapping[str, Any]) -> tf.Tensor:
    return tf.convert_to_tensor(slots[_ACCUMULATORS])


def adam_moments(slots: Mapping[str, Any]) -> tuple[tf.Variable, tf.Variable]:
    return backing(slots["_momentums"]), backing(slots["_velocities"])


def changed_stages(optimizer: Any, base: type) -> list[str]:
    """The stages of the step that the optimizer or its class has in place of those of `base`."""
    classes.require(base, *_STAGES)
    own = vars(optimizer)
    replaced = [
        name
        for name in (*_STAGES, "update_step")
        if name in own and not classes.is_wrapped(own[name])
    ]
    return replaced + [n for n in _STAGES if getattr(type(optimizer), n) is not getattr(base, n)]


def checked_gradients(optimizer: Any, gradients: Any, variables: Any) -> tuple[Any, Any]:
    """The pairs that have a gradient, with Keras's errors and warnings for the others."""
    optimizer._check_variables_are_known(variables)
    return optimizer._filter_empty_gradients(gradients, variables)
