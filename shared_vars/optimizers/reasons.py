"""Decides what may be packed or given an owner. Each function gives the reason why not, or None."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import distribute, func_graphs, keras_optimizers
from shared_vars.optimizers.plan import PackingOptions
from shared_vars.settings import settings_of
from shared_vars.variables.cuts import Cut
from shared_vars.variables.sharded import SplitVariable

OLDEST_KERAS = (3, 10)

_ELEMENTWISE = [
    *("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Lion", "Ftrl"),
    "ScheduleFreeAdamW",
]
_WHOLE_VARIABLE = ["Lamb", "Adafactor", "Muon"]
_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
)


def optimizer_reason(optimizer: Any, options: PackingOptions) -> str | None:
    """Whether an optimizer's step can be packed, as far as can be told before it is built."""
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < OLDEST_KERAS:
        oldest = ".".join(map(str, OLDEST_KERAS))
        return f"packing needs Keras {oldest} or later, and this is {keras.__version__}"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "packing needs eager execution outside of functions"
    strategy = keras_optimizers.strategy_of(optimizer)
    if not isinstance(strategy, _STRATEGIES) and not distribute.is_default(strategy):
        return f"packing does not support {type(strategy).__name__}"
    kind, known = type(optimizer), built_in([*_ELEMENTWISE, *_WHOLE_VARIABLE])
    if keras_optimizers.inner_optimizers(optimizer):
        return f"{kind.__name__} has no rule of its own; pack the optimizers you give it"
    if kind not in known and not options.elementwise:
        return f"{kind.__name__} is not known to be element-wise; if it is, pass elementwise=True"
    base = next((cls for cls in kind.__mro__ if cls in known), keras.optimizers.Optimizer)
    if changed := keras_optimizers.changed_stages(optimizer, base):
        return f"this {kind.__name__} replaces {changed[0]}, which packing relies on"
    return None


def state_reason(optimizer: Any) -> str | None:
    """Whether all that a built optimizer keeps for each variable can be found."""
    for variable in keras_optimizers.other_state(optimizer):
        if variable.ndim:
            return f"'{variable.path}' is not in a list with one slot for each variable"
    rows = keras_optimizers.slots(optimizer).values()
    slots = [id(slot) for row in rows for slot in row if slot is not None]
    if len(set(slots)) < len(slots):
        return "the optimizer lists a slot more than once"
    variables = keras_optimizers.trained(optimizer)
    if len({keras_optimizers.key(optimizer, variable) for variable in variables}) < len(variables):
        return "the optimizer lists a variable more than once"
    return None


def owner_reason(optimizer: Any, variables: Sequence[Any]) -> str | None:
    """Whether one device can update a variable for all the others."""
    strategy = keras_optimizers.strategy_of(optimizer)
    settings = settings_of(strategy)
    if settings is None or distribute.collective_ops(strategy.extended) is None:
        return "only the mirrored strategies of shared_vars have owners"
    if not settings.like_one_device and keras_optimizers.clips(optimizer):
        return "with like_one_device=False, each replica clips its own gradient"
    count = len(strategy.extended.worker_devices)
    for variable in variables:
        value = keras_optimizers.backing(variable)
        name = getattr(variable, "path", variable.name)
        if keras_optimizers.is_overwritten(variable):
            return f"'{name}' is overwritten with its gradient"
        if isinstance(value, SplitVariable):
            continue
        if (
            not isinstance(value, tf.distribute.DistributedValues)
            or value.synchronization == tf.VariableSynchronization.ON_READ
            or len(value.values) != count
        ):
            return f"'{name}' is not mirrored on every device"
    return None


def any_sharded(variables: Sequence[Any]) -> bool:
    return any(isinstance(keras_optimizers.backing(x), SplitVariable) for x in variables)


def all_mirrored(variables: Sequence[Any]) -> bool:
    """Whether each device has a copy of each, which it can update without the others."""
    values = (func_graphs.container_of(keras_optimizers.backing(x)) for x in variables)
    return all(isinstance(x, tf.distribute.DistributedValues) for x in values)


def cut_for_update(value: tf.Variable, strategy: Any) -> Cut | None:
    """The shards in which a variable can be updated, if its rule is element-wise."""
    if isinstance(value, SplitVariable):
        return value.cut
    if settings_of(strategy) is None or distribute.collective_ops(strategy.extended) is None:
        return None
    devices = strategy.extended.worker_devices
    if len(devices) == 1 or share_memory(devices):
        return None
    is_reduced_whole = distribute.chooses_its_reductions(strategy.extended)
    return None if is_reduced_whole else Cut.of(value.shape, len(devices))


def share_memory(devices: Sequence[str]) -> bool:
    """Whether a tensor goes from one device to another without being copied."""
    return tf.DeviceSpec.from_string(devices[0]).device_type == "CPU"


def elementwise_reason(optimizer: Any, variable: Any, slots: Sequence[Any]) -> str | None:
    """Whether a variable with these slots can be updated in a bucket, or in shards."""
    value = keras_optimizers.backing(variable)
    if isinstance(optimizer, built_in(_WHOLE_VARIABLE)):
        return f"{type(optimizer).__name__} looks at a whole variable"
    if keras_optimizers.is_overwritten(variable):
        return "it is overwritten with its gradient"
    if not value.dtype.is_floating:
        return f"its dtype is {value.dtype.name}"
    if not value.shape.is_fully_defined():
        return "its shape is not fixed"
    if value.synchronization == tf.VariableSynchronization.ON_READ:
        return "it is synchronized on read"
    if any(s is None or s.shape != value.shape or s.dtype != value.dtype for s in slots):
        return "its slots differ from it in shape or dtype"
    return None


def gradient_reason(gradient: Any, variable: tf.Variable) -> str | None:
    """Whether a gradient can be laid beside others."""
    if isinstance(gradient, (tf.IndexedSlices, tf.SparseTensor)):
        return "its gradient is sparse"
    if gradient.dtype != variable.dtype or not variable.shape.is_compatible_with(gradient.shape):
        return "its gradient differs from it in shape or dtype"
    return None


def changes_only_given_rows(optimizer: Any, variable: Any) -> bool:
    """Whether a step with a sparse gradient leaves the variable's other rows as they are."""
    kind = type(optimizer)
    lazy = kind is keras.optimizers.Adagrad or (
        kind is keras.optimizers.SGD and not optimizer.momentum
    )
    return lazy and not (
        keras_optimizers.decays(optimizer, variable)
        or overwrites_with_averages(optimizer)
        or optimizer.gradient_accumulation_steps
        or variable.constraint is not None
    )


def overwrites_with_averages(optimizer: Any) -> bool:
    """Whether a step may set every variable, even one without a gradient, to its average."""
    return bool(optimizer.use_ema and optimizer.ema_overwrite_frequency)


def built_in(names: Sequence[str]) -> tuple[type, ...]:
    """Those of Keras's optimizer classes that this release has."""
    return tuple(getattr(keras.optimizers, n) for n in names if hasattr(keras.optimizers, n))
