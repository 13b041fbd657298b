"""Plain copies of an optimizer that run Keras's own step on buckets and shards."""
# ruff: noqa: SLF001

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shared_vars._tf import autograph, classes, keras_optimizers


def with_value(like: Any, value: Any = None) -> Any:
    """Another Keras variable with the settings of `like`, which reads and writes `value`."""
    value = like._value if value is None else value
    variable: Any = object.__new__(type(like))
    shape = tuple(value.shape)
    vars(variable).update(
        vars(like), _value=value, _shape=shape, _ndim=len(shape), _dtype=value.dtype.name
    )
    return variable


def as_keras(optimizer: Any, value: Any) -> Any:
    """A Keras variable that reads and writes `value`, and that nothing tracks."""
    return with_value(optimizer._iterations, value)


class Trained(NamedTuple):
    """A variable as a stand-in knows it. A bucket has no `position` among the trained variables."""

    variable: Any
    position: int | None
    slots: Mapping[str, Any]
    decays: bool


def stand_in(
    optimizer: Any, units: Sequence[Trained], stepped: Sequence[Trained], *, update: Any, clip: Any
) -> Any:
    """A plain optimizer with the same settings and counters, built for other variables.

    Args:
        optimizer: The real one.
        units: The variables whose averages and accumulators every step keeps.
        stepped: The variables of this step, which may or may not be among them.
        update: Replaces weight decay and `update_step`. Its first argument is the latter.
        clip: Replaces clipping. Its first argument is Keras's own.
    """
    result = _copy(optimizer)
    entries = {
        keras_optimizers.key(optimizer, entry.variable): entry for entry in (*units, *stepped)
    }
    places = {k: _BucketIndex() if e.position is None else e.position for k, e in entries.items()}
    own = vars(result)
    for name in stepped[0].slots:
        row = _Row(entry.slots[name] for entry in units)
        row.by_place = {places[k]: entry.slots[name] for k, entry in entries.items()}
        own[name] = row
    own["_trainable_variables"] = [entry.variable for entry in units]
    own["_trainable_variables_indices"] = places
    own["_use_weight_decay"] = lambda variable: (
        entries[keras_optimizers.key(optimizer, variable)].decays
    )
    own["update_step"] = autograph.unconverted(functools.partial(update, result.update_step))
    own["_clip_gradients"] = autograph.unconverted(functools.partial(clip, result._clip_gradients))
    if not keras_optimizers.has_own_decay(optimizer):
        own["_apply_weight_decay"] = lambda variables: None
    return result


def apply_scaled(scaler: Any, inner: Any, finite: Any, gradients: Any, variables: Any) -> None:
    """A LossScaleOptimizer's step on one device, around `inner`. `finite` replaces its check."""
    result = _copy(scaler)
    vars(result).update(inner_optimizer=inner, check_finite=lambda _: finite)
    result._common_apply(gradients, variables)


def _copy(optimizer: Any) -> Any:
    """Shares the optimizer's attributes, and has none of our wrappers."""
    result = object.__new__(type(optimizer))
    vars(result).update((k, v) for k, v in vars(optimizer).items() if not classes.is_wrapped(v))
    return result


class _Row(list[Any]):
    """A stand-in's list of slots. It is looked up by the real optimizer's positions."""

    by_place: dict[Any, Any]

    def __getitem__(self, place: Any) -> Any:
        return self.by_place[place]


class _BucketIndex:
    """Not a number: a rule that indexes some other list by variable must fail, not misread."""

    def __index__(self) -> int:
        raise TypeError(
            "This update rule looks up a setting by variable, so it is not element-wise. "
            "Leave out `elementwise=True`."
        )
