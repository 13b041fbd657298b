"""Takes the eager calls of the tf.functions that Keras makes for a step, and runs the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shared_vars._tf import distribute, keras_functions
from shared_vars.input.iterators import EagerIterator
from shared_vars.keras_steps import fetching, steps


class _PartitionedOnce:
    """Keeps a model's partitioned step, and so its traces, while Keras keeps its function."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._step: steps.Step | None = None

    def _partitioned(self, fn: Any) -> Callable[..., Any]:
        strategy = self._model.distribute_strategy
        if self._step is None or self._step.strategy is not strategy:
            self._step = steps.Step(strategy, self._model, self._name, fn)
        return self._step.call


class Runner(_PartitionedOnce):
    """For the functions of one step of a Keras 3 model."""

    def __init__(self, made: keras_functions.Steps, name: str) -> None:
        super().__init__(made.model, name)
        self._made = made

    def call(self, function: Any, data: Any, stock: Callable[[], Any]) -> Any:
        """What `function(data)` returns. `stock` makes that call as Keras would."""
        made, strategy = self._made, self._model.distribute_strategy
        count = self._model.steps_per_execution
        can_fetch = function is made.on_iterator and _is_ours(data)
        if not steps.is_partitioned(strategy):
            # In its graph, an older Keras would count a step after the data's end. And there the
            # workers could not agree on that end.
            if can_fetch and (count == 1 or distribute.has_several_workers(strategy)):
                return fetching.step_on_iterator(made.on_batch, data, count)
            return stock()
        step = self._partitioned(getattr(self._model, self._name))
        if function is made.on_batch:
            return step(data)
        if function is made.on_list:
            return fetching.joined([step(fetching.without_optionals(x)) for x in data])
        if not can_fetch:
            return stock()
        # One device's trace would know no more of the rows than the dataset's type says.
        step = functools.partial(step, open_rows=data.has_open_rows)
        return fetching.step_on_iterator(step, data, count)


class LegacyRunner(_PartitionedOnce):
    """For the function of one step of a tf_keras model, which always takes an iterator."""

    def call(self, function: Any, iterator: Any, stock: Callable[[], Any]) -> Any:
        """As `Runner.call`."""
        model = self._model
        if not (steps.is_partitioned(model.distribute_strategy) and _is_ours(iterator)):
            return stock()
        step = self._partitioned(keras_functions.counted_step(model, self._name))
        results = [
            step(iterator.get_next(), iterator.has_open_rows)
            for _ in range(keras_functions.legacy_steps_per_execution(model))
        ]
        return fetching.joined(results) if self._name == "predict_step" else results[-1]


def _is_ours(iterator: Any) -> bool:
    return EagerIterator in type(iterator).__mro__
