"""Makes the object that `packed` returns: a second handle on an optimizer's state."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_checkpoints, keras_optimizers
from shared_vars.training.optimizers import rules
from shared_vars.training.optimizers.packer import Packer
from shared_vars.training.optimizers.packing_report import PackingReport


class PackedOptimizer:
    """What a packed optimizer has beyond its plain class, which follows this one as a base."""

    plain_class: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A config holds nothing about packing, so `from_config` gives the plain optimizer.
        return cls.plain_class(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # Keras writes this class's name into files, which must open without this package.
        return self.plain_class

    def __reduce__(self) -> Any:
        # A pickle, like a file, holds the plain optimizer.
        return _sharing_state(self, self.plain_class).__reduce__()

    @tf.autograph.experimental.do_not_convert
    def build(self, *args: Any, **kwargs: Any) -> None:
        """Builds the plain optimizer's variables."""
        optimizer: Any = self
        was_built = optimizer.built
        with contextlib.ExitStack() as stack:
            if isinstance(self, keras_optimizers.StepHook):
                # Slots must hold their values by the time the first step is traced.
                stack.enter_context(keras_optimizers.Internals(self).creating_variables())
            super().build(*args, **kwargs)  # type: ignore[misc]
        if not was_built and not rules.keras_reason():
            keras_checkpoints.check_deferred_restore(self)

    def report(self) -> PackingReport:
        """Which variables share which bucket, and why each of the others takes the ordinary path.

        A variable is placed by the first step that has a gradient for it, so ask after a step.
        """
        if isinstance(self, keras.optimizers.LossScaleOptimizer):
            return self.inner_optimizer.report()
        return keras_optimizers.extension(self).report(keras_optimizers.Internals(self))


def pack(optimizer: Any, options: rules.Options) -> Any:
    """See `shared_vars.packed`."""
    _check_supported(optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.inner_optimizer = pack(optimizer.inner_optimizer, options)
        return _handle(optimizer, packs=False)

    packer = keras_optimizers.extension(optimizer)
    if packer is None:
        packer = Packer(options)
        keras_optimizers.extend(optimizer, packer)
        if not rules.keras_reason():
            keras_checkpoints.watch_restores(optimizer)
    packer.configure(options, rules.keras_reason() or rules.optimizer_reason(optimizer, options))
    return _handle(optimizer, packs=packer.refusal is None)


def _check_supported(optimizer: Any) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = optimizer if isinstance(optimizer, type) else type(optimizer)
        what = "the class" if kind is optimizer else "an instance of"
        raise TypeError(
            "packed() supports instances of Keras 3 optimizers, such as keras.optimizers.Adam(), "
            f"but got {what} {kind.__module__}.{kind.__qualname__}. Names, tf_keras, tf.compat.v1 "
            "and Sonnet optimizers are not supported."
        )
    if keras.backend.backend() != "tensorflow":
        raise TypeError(
            "packed() supports Keras 3 optimizers on the TensorFlow backend, but the backend is "
            f"'{keras.backend.backend()}'."
        )


def _handle(optimizer: Any, packs: bool) -> Any:
    return _sharing_state(optimizer, _packed_class(optimizer.__class__, packs))


def _sharing_state(optimizer: Any, cls: type) -> Any:
    handle: Any = object.__new__(cls)
    object.__setattr__(handle, "__dict__", vars(optimizer))
    return handle


@functools.cache
def _packed_class(plain: type, packs: bool) -> type:
    hook = (keras_optimizers.StepHook,) if packs else ()
    bases = (PackedOptimizer, plain, *hook)
    return type(f"Packed{plain.__name__}", bases, {"plain_class": plain, "__module__": __name__})
