"""The private side of a Keras 3 optimizer: its slots, and the stages of its step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from shared_vars._tf import keras_variables

_EXTENSION = "_shared_vars_packer"

# Lists with an entry for each variable that Keras reads itself, outside the update rule.
_KERAS_STATE = ("_accumulated_gradients", "_model_variables_moving_average")
_NOT_SLOTS = ("_variables", "_trainable_variables", *_KERAS_STATE)

# The methods that a packed step replaces, reorders, or calls with a bucket for a variable.
_STAGES = (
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


def is_default(strategy: Any) -> bool:
    """True for the strategy that is in force outside every scope."""
    return strategy is distribute_lib._get_default_strategy()


def changed_stages(optimizer: Any) -> list[str]:
    """The stages of the step that are not the ones `Internals` was written against."""
    # Nadam advances a scalar and then defers to its base class.
    base = keras.optimizers.Nadam
    if not isinstance(optimizer, base):
        base = keras.optimizers.Optimizer
    replaced = [name for name in (*_STAGES, "update_step") if name in vars(optimizer)]
    return replaced + [
        name
        for name in _STAGES
        if not hasattr(base, name) or getattr(optimizer.__class__, name) is not getattr(base, name)
    ]


class StepHook(keras.optimizers.Optimizer):
    """Hands clipping, weight decay, reduction and update to the optimizer's extension.

    Keras runs those four in a row, so the first two wait and all happen in the last. This class
    goes after the concrete optimizer in the method resolution order.
    """

    def _clip_gradients(self, grads: Any) -> Any:
        return grads

    def _apply_weight_decay(self, variables: Any) -> None:
        pass

    @tf.autograph.experimental.do_not_convert
    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        extension(self).step(Internals(self), grads, trainable_variables, learning_rate)


class Internals:
    """Public names for the private parts of one optimizer. The stages are Keras's own."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.strategy = optimizer._distribution_strategy

    @property
    def trainable_variables(self) -> Sequence[Any]:
        return self.optimizer._trainable_variables

    def index(self, variable: Any) -> int:
        """The position of `variable` in `trainable_variables`, and in each list of slots."""
        return self.optimizer._get_variable_index(variable)

    def decays(self, variable: Any) -> bool:
        """False for a variable that is excluded from weight decay."""
        return self.optimizer._use_weight_decay(variable)

    def slots(self) -> dict[str, Sequence[keras.Variable | None]]:
        """The attributes that list, for each trainable variable, a variable of the rule's."""
        own = set(map(id, self.optimizer._variables))
        return {
            name: value
            for name, value in vars(self.optimizer).items()
            if name not in _NOT_SLOTS
            and isinstance(value, (list, tuple))
            and len(value) == len(self.trainable_variables)
            and any(id(entry) in own for entry in value)
            and all(entry is None or id(entry) in own for entry in value)
        }

    def other_state(self) -> list[keras.Variable]:
        """The optimizer's variables that are neither slots, averages nor accumulators."""
        lists = [*self.slots(), *_KERAS_STATE]
        listed = {id(entry) for name in lists for entry in getattr(self.optimizer, name, ())}
        return [variable for variable in self.optimizer._variables if id(variable) not in listed]

    @contextlib.contextmanager
    def creating_variables(self) -> Iterator[None]:
        """Steps out of any trace, into the optimizer's strategy."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(tf.init_scope())
            if not tf.distribute.has_strategy() and not is_default(self.strategy):
                stack.enter_context(self.strategy.scope())
            yield

    def clip(self, gradients: Sequence[Any]) -> list[Any]:
        return list(super(StepHook, self.optimizer)._clip_gradients(gradients))  # type: ignore[misc]

    def decay(self, variables: Sequence[Any]) -> None:
        super(StepHook, self.optimizer)._apply_weight_decay(variables)  # type: ignore[misc]

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Sums gradients over the replicas."""
        pairs = self.optimizer._all_reduce_sum_gradients(list(zip(gradients, variables)))
        return [gradient for gradient, _ in pairs]

    def across_replicas(self, fn: Any, *args: Any) -> None:
        """Calls `fn(strategy, *args)` where `strategy.extended.update` may be used."""
        tf.__internal__.distribute.interim.maybe_merge_call(fn, self.strategy, *args)

    def update_each(self, strategy: Any, pairs: Sequence[tuple[Any, Any]], rate: Any) -> None:
        """Runs the rule for each (gradient, variable), on every device."""
        self.optimizer._distributed_tf_update_step(strategy, pairs, rate)

    def run_rule(
        self,
        gradient: tf.Tensor,
        variable: keras_variables.VirtualVariable,
        slots: Mapping[str, keras.Variable],
        rate: Any,
    ) -> None:
        """Runs `update_step` on a copy of the optimizer that knows this one variable."""
        # Not a number: a rule that indexes some other list by variable must fail, not misread.
        index = _BucketIndex()
        rule = object.__new__(self.optimizer.__class__)
        vars(rule).update(vars(self.optimizer))
        vars(rule).update({name: {index: slot} for name, slot in slots.items()})
        vars(rule)["_trainable_variables_indices"] = {variable._unique_id: index}
        rule.update_step(gradient, variable, rate)


class _BucketIndex:
    def __index__(self) -> int:
        raise TypeError(
            "This update rule looks up a setting by variable, so it is not element-wise. "
            "Leave out `elementwise=True`."
        )
