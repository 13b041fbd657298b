# ruff: noqa: SLF001
"""What we override on a Keras model, and on the functions that it makes for its steps."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, functions, keras_functions, keras_trainer
from shared_vars._tf.classes import mix_in, wrap_method
from shared_vars.keras_steps import fetching, first_batch, generation, runners, steps
from shared_vars.settings import settings_of
from shared_vars.variables import one_device

_Function = tf.__internal__.function.Function
_STEPS = {"train": "train_step", "test": "test_step", "predict": "predict_step"}


def adopt(model: Any) -> None:
    """For a Keras 3 model that is being made or compiled, or is about to step, under ours."""
    first_batch.build_from_any_batch(model)
    fetching.slice_arrays(model)
    generation.adopt(model)
    wrap_method(model, "_resolve_auto_jit_compile", _choose_xla)
    for kind in _STEPS:
        wrap_method(model, f"make_{kind}_function", _make_function)
    _specialize_functions(model)


def adopt_builder(strategy: Any, builder: Any) -> None:
    """For a Keras 3 object that is being constructed, or is making a variable."""
    if getattr(settings_of(strategy), "sync_batch_norm", None) is False:
        from shared_vars.keras_steps import batch_norm  # This imports Keras.

        batch_norm.adopt(builder)


def adopt_legacy(model: Any) -> None:
    """For a tf_keras model that is being compiled, or is about to step, under ours."""
    if isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
        from shared_vars.keras_steps.cluster_fit import saving  # This imports Keras.

        saving.adopt(model)
    for kind in _STEPS:
        wrap_method(model, f"make_{kind}_function", _make_legacy_function)


def start_reading(caller: keras_trainer.Caller, dataset: Any) -> Any:
    """Keras is starting to read a distributed dataset. Returns the iterator to use, or None."""
    adopt(caller.model)
    return first_batch.peek(caller, dataset) if caller.peeks else None


def _choose_xla(model: Any, stock: Any) -> bool:
    """`jit_compile="auto"` means what it does with no strategy, if the step is partitioned."""
    strategy = model.distribute_strategy
    if not steps.is_partitioned(strategy):
        return stock()
    with one_device.OneDevice(strategy).scope(), keras_trainer.without_strategy(model):
        return stock()


def _make_function(model: Any, make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """XLA cannot compile a function that holds all replicas. It gets each replica's ops instead."""
    strategy = model.distribute_strategy
    before = _functions_of(model)
    is_ours = settings_of(strategy) is not None
    hides = steps.is_partitioned(strategy) or (is_ours and distribute.replica_count(strategy) > 1)
    wants_xla = hides and model.jit_compile  # Reading this settles "auto" for an uncompiled model.
    with keras_trainer.without_xla(model) if hides else contextlib.nullcontext():
        made = make(*args, **kwargs)
    if _functions_of(model) != before:  # Each `train_on_batch` asks, and gets the same function.
        _specialize_functions(model)
        if wants_xla and not steps.is_partitioned(strategy):
            warnings.warn(
                f"The strategy's options have each replica run the steps of {model.name!r}, so "
                "they proceed without XLA.",
                stacklevel=2,
            )
    return made


def _make_legacy_function(model: Any, make: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = make(*args, **kwargs)
    for name, function in zip(_STEPS.values(), _functions_of(model)):
        if type(function) is _Function and keras_functions.is_made_by_tf_keras(function):
            mix_in(function, _KerasFunction)
            function._runner = runners.LegacyRunner(model, name)
    return made


def _functions_of(model: Any) -> list[Any]:
    return [getattr(model, f"{kind}_function", None) for kind in _STEPS]


def _specialize_functions(model: Any) -> None:
    for name, fn in zip(_STEPS.values(), _functions_of(model)):
        found = keras_functions.steps_of(fn) if callable(fn) else None
        runner = runners.Runner(found, name) if found else None
        for function in found[1:] if found else ():
            if type(function) is _Function:
                mix_in(function, _KerasFunction)
                function._runner = runner


class _KerasFunction:
    """For a tf.function that Keras calls on each step.

    An eager call sees the batch's real shapes, so it goes to the partitioner directly. Within a
    trace, the step gets there through `strategy.run`.
    """

    _runner: runners.Runner | runners.LegacyRunner

    @autograph.unconverted
    @functions.filter_traceback
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(super().__call__, *args, **kwargs)  # type: ignore[misc]
        if len(args) != 1 or kwargs or self._run_functions_eagerly or not tf.executing_eagerly():
            return stock()
        return self._runner.call(self, args[0], stock)
