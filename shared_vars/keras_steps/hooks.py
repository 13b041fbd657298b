"""What we override on a Keras 3 model, and on the functions that it makes for its steps."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, functions, keras_steps, keras_trainer
from shared_vars._tf.classes import mix_in, wrap_method
from shared_vars.input.hooks import EagerIterator
from shared_vars.keras_steps import fetching, first_batch, routes, step_arguments
from shared_vars.settings import settings_of


def adopt(model: Any, is_compiling: bool = False) -> None:
    """For a model that is being compiled, or is about to step, under one of our strategies."""
    if is_compiling:
        routes.forget(model)
    first_batch.build_from_any_batch(model)
    for name in ("make_train_function", "make_test_function", "make_predict_function"):
        wrap_method(model, name, _make_function)
    _specialize_functions(model)


def start_reading(caller: keras_trainer.Caller, dataset: Any) -> Any:
    """Keras is starting to read a distributed dataset. Returns the iterator to use, or None."""
    adopt(caller.model)
    return first_batch.peek(caller, dataset) if caller.peeks else None


def adopt_builder(strategy: Any, builder: Any) -> None:
    """For a Keras object that is making a variable."""
    if getattr(settings_of(strategy), "sync_batch_norm", None) is False:
        from shared_vars.keras_steps import batch_norm  # This imports Keras.

        batch_norm.adopt(builder)


def _make_function(model: Any, make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """XLA cannot compile a function that holds all replicas. It gets each replica's ops instead."""
    before = _functions_of(model)
    if _strategy_compiles(model):
        with keras_trainer.without_xla(model):
            made = make(*args, **kwargs)
    else:
        made = make(*args, **kwargs)
    if _functions_of(model) != before:  # Each `train_on_batch` asks, and gets the same function.
        _specialize_functions(model)
    return made


def _functions_of(model: Any) -> tuple[Any, Any, Any]:
    return model.train_function, model.test_function, model.predict_function


def _strategy_compiles(model: Any) -> bool:
    strategy = model.distribute_strategy
    return settings_of(strategy) is not None and distribute.replica_count(strategy) > 1


def _specialize_functions(model: Any) -> None:
    for name, fn in zip(("train_step", "test_step", "predict_step"), _functions_of(model)):
        steps = keras_steps.steps_of(fn) if callable(fn) else None
        for function in (steps.on_batch, steps.on_iterator, steps.on_list) if steps else ():
            if steps and type(function) is tf.__internal__.function.Function:
                mix_in(function, _KerasFunction)
                function._steps, function._step_name = steps, name
                function._chosen, function._partitioned = step_arguments.ChosenTraces(), {}


class _KerasFunction:
    """For a tf.function that Keras calls on each step.

    An eager call sees the batch's real shapes, so it goes to the partitioner directly. Within a
    trace, the step gets there through `strategy.run`.
    """

    _steps: keras_steps.Steps
    _step_name: str
    _chosen: step_arguments.ChosenTraces
    _partitioned: dict[Any, routes.Step]

    @autograph.unconverted
    @functions.filter_traceback
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(super().__call__, *args, **kwargs)  # type: ignore[misc]
        if len(args) != 1 or kwargs or self._run_functions_eagerly or not tf.executing_eagerly():
            return stock()
        (data,), steps = args, self._steps

        def on_replicas() -> Any:
            concrete, tensors = self._chosen.lookup(self, self._function_cache, data)
            return (
                stock()
                if concrete is None
                else concrete._call_flat(tensors, concrete.captured_inputs)
            )

        if self is steps.on_iterator:
            if not _fetches_outside(self, data):
                return on_replicas()
            # One device's trace would know no more of the rows than the dataset's type says.
            is_open = data.has_open_rows
            with routes.open_rows(steps.model) if is_open else contextlib.nullcontext():
                return fetching.step_on_iterator(
                    steps.on_batch, data, steps.model.steps_per_execution
                )
        step = _step_of(self)
        if step is None:
            return on_replicas()
        if self is steps.on_batch:
            return step.call(data, on_replicas)
        return _predict(step, list(data), on_replicas)


def _step_of(function: Any) -> routes.Step | None:
    model, name = function._steps.model, function._step_name
    strategy = model.distribute_strategy
    if not routes.is_partitioned(strategy, model, name):
        return None
    if strategy not in function._partitioned:
        step = routes.Step(strategy, model, name, getattr(model, name), runs_python=False)
        function._partitioned[strategy] = step
    return function._partitioned[strategy]


def _fetches_outside(function: Any, iterator: Any) -> bool:
    """Whether to fetch each batch in Python, where Keras would fetch inside the step's graph.

    Older releases of Keras do that even for one step. At the end of the data, the ops that need no
    batch would still run, and count a step that never was. Workers compare the shapes of each batch
    before they choose a trace, and so do replicas whose shares may be padded apart.
    """
    model = function._steps.model
    if EagerIterator not in type(iterator).__mro__:
        return False
    strategy = model.distribute_strategy
    if model.steps_per_execution == 1 or distribute.has_several_workers(strategy):
        return True
    may_differ = routes.may_be_padded_apart(strategy, iterator.element_spec)
    return may_differ and routes.is_partitioned(strategy, model, function._step_name)


def _predict(step: routes.Step, batches: list[Any], on_replicas: Any) -> Any:
    def join(first: Any) -> Any:
        return fetching.joined(
            [first, *(step.function(fetching.without_optionals(x)) for x in batches[1:])]
        )

    return step.call(fetching.without_optionals(batches[0]), on_replicas, join)
