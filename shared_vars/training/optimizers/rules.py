"""Decides what may be packed. Each function gives the reason why not, or None."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_optimizers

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


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `packed`."""

    bucket_bytes: int
    max_variable_bytes: int
    elementwise: bool

    def __post_init__(self) -> None:
        for name in ("bucket_bytes", "max_variable_bytes"):
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(f"`{name}` must be an integer, not {size!r}.")
            if int(size) < 1:
                raise ValueError(f"`{name}` must be positive, not {size}.")
        if not isinstance(self.elementwise, bool):
            raise TypeError(f"`elementwise` must be True or False, not {self.elementwise!r}.")


def keras_reason() -> str | None:
    """Whether this Keras is one whose optimizers are understood."""
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < OLDEST_KERAS:
        oldest = ".".join(map(str, OLDEST_KERAS))
        return f"packing needs Keras {oldest} or later, and this is {keras.__version__}"
    return None


def optimizer_reason(optimizer: Any, options: Options) -> str | None:
    """Whether the update rule gives the same result over a bucket."""
    kind = optimizer.__class__
    if issubclass(kind, _built_in(_WHOLE_VARIABLE)):
        return f"{kind.__name__} looks at a whole variable"
    if issubclass(kind, _built_in(["MultiOptimizer"])):
        return f"{kind.__name__} has no rule of its own; pack the optimizers you give it"
    if kind not in _built_in(_ELEMENTWISE) and not options.elementwise:
        return f"{kind.__name__} is not known to be element-wise; if it is, pass elementwise=True"
    if changed := keras_optimizers.changed_stages(optimizer):
        return f"this {kind.__name__} replaces {changed[0]}, which packing relies on"
    return None


def state_reason(internals: keras_optimizers.Internals) -> str | None:
    """Whether the slots of a built optimizer can be moved into buckets, here and now."""
    with tf.init_scope():
        if not tf.executing_eagerly():
            return "packing needs eager execution outside of functions"
    strategy = internals.strategy
    if not isinstance(strategy, _STRATEGIES) and not keras_optimizers.is_default(strategy):
        return f"packing does not support {type(strategy).__name__}"
    for variable in internals.other_state():
        if variable.ndim:
            return f"'{variable.path}' is not in a list with one slot for each variable"
    slots = [id(slot) for row in internals.slots().values() for slot in row if slot is not None]
    if len(set(slots)) < len(slots):
        return "the optimizer lists a slot more than once"
    return None


def variable_reason(variable: tf.Variable, slots: Sequence[Any], options: Options) -> str | None:
    """Whether a variable with these slots belongs in a bucket."""
    if not variable.dtype.is_floating:
        return f"its dtype is {variable.dtype.name}"
    if not variable.shape.is_fully_defined():
        return "its shape is not fixed"
    if variable.synchronization == tf.VariableSynchronization.ON_READ:
        return "it is synchronized on read"
    limit = min(options.max_variable_bytes, options.bucket_bytes)
    if nbytes(variable) > limit:
        return f"it is large (over {limit:,} bytes)"
    if any(s is None or s.shape != variable.shape or s.dtype != variable.dtype for s in slots):
        return "its slots differ from it in shape or dtype"
    return None


def capture_reason(strategy: Any, slots: Sequence[tf.Variable], captured: set[int]) -> str | None:
    """Whether slots can move without leaving behind ops that the current trace already has."""
    copies = [copy for slot in slots for copy in strategy.experimental_local_results(slot)]
    if any(id(copy.handle) in captured for copy in copies):
        return "its first step uses its slots before the update"
    return None


def gradient_reason(gradient: Any, variable: tf.Variable) -> str | None:
    """Whether a gradient can be laid beside others."""
    if isinstance(gradient, (tf.IndexedSlices, tf.SparseTensor)):
        return "its gradient is sparse"
    if gradient.dtype != variable.dtype or not variable.shape.is_compatible_with(gradient.shape):
        return "its gradient differs from it in shape or dtype"
    return None


def nbytes(variable: tf.Variable) -> int:
    """The size of one copy of `variable`."""
    return variable.shape.num_elements() * variable.dtype.size


def _built_in(names: Sequence[str]) -> tuple[type, ...]:
    return tuple(getattr(keras.optimizers, n) for n in names if hasattr(keras.optimizers, n))
