"""Runs a model's step: partitioned, unless the strategy's options say that replicas run it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars import partition
from shared_vars._tf import autograph, distribute, func_graphs, keras_owners, keras_trainer
from shared_vars.keras_steps import building, results, scaling
from shared_vars.settings import Settings, settings_of
from shared_vars.workers.bulletin import bulletin_of

_ABOUT_SHAPES = re.compile("shape|dimension|size", re.IGNORECASE)
_HINT = (
    "\n\nThe step is given the whole batch, as on one device. If it has one replica's number of "
    'rows written into it, make the strategy with step_written_for="replicas".'
)


def is_partitioned(strategy: Any) -> bool:
    """Whether Keras's steps are partitioned under this strategy."""
    settings = settings_of(strategy)
    return bool(settings and settings.like_one_device and settings.step_written_for != "replicas")


class Step:
    """One of a model's steps, partitioned.

    Args:
        strategy: The model's strategy.
        model: The model.
        name: "train_step", "test_step" or "predict_step".
        fn: The function that runs that method on a batch.
    """

    def __init__(self, strategy: Any, model: Any, name: str, fn: Any) -> None:
        self.strategy, self._model, self._name = strategy, model, name
        settings: Settings = settings_of(strategy)  # type: ignore[assignment]
        replicas = distribute.replica_count(strategy)
        self._is_open_question = settings.step_written_for is None and replicas > 1
        refuse = functools.partial(scaling.refuse_division, replicas=replicas)

        @autograph.unconverted
        def step(data: Any) -> Any:
            with self._hinting((ValueError, tf.errors.InvalidArgumentError)):
                return (fn if tf.executing_eagerly() else autograph.always_converted(fn))(data)

        self.function = partition.Partitioned(
            strategy,
            step,
            bulletin_of(strategy).message_for,
            compiled=keras_trainer.wants_xla(model),
            relaxes=True,
            all_have_rows=True,
            hides_from_tapes=True,
            name=name,
            inspect=refuse if self._is_open_question else None,
        )

    def call(self, data: Any, open_rows: bool = False) -> Any:
        """The step's results. `Partitioned.call` describes the other argument."""
        self._build()
        with self._hinting((tf.errors.InvalidArgumentError,)):
            return self.function.call((data,), {}, open_rows)

    def run_eagerly(self, data: Any) -> Any:
        self._build()
        return self.function.run_eagerly(data)

    def _build(self) -> None:
        if self._name == "train_step":
            building.build_optimizer_ahead(self._model, is_for_replicas=False)

    @contextlib.contextmanager
    def _hinting(self, kinds: tuple[type[Exception], ...]) -> Iterator[None]:
        """Adds a hint to one device's own error about shapes."""
        try:
            yield
        except kinds as error:
            text = str(error)
            if not self._is_open_question or "step_written_for" in text:
                raise
            if _ABOUT_SHAPES.search(text) and isinstance(error, tf.errors.OpError):
                hinted = type(error)(error.node_def, error.op, error.message + _HINT)
                raise hinted.with_traceback(error.__traceback__) from None
            if _ABOUT_SHAPES.search(text):
                error.args = (text + _HINT,)
            raise


def run(strategy: Any, fn: Any, args: Any, kwargs: Any, each_replica: Callable[..., Any]) -> Any:
    """`strategy.run`. Unless `fn` is a model's step, it is `each_replica(fn, args, kwargs)`."""
    found = keras_trainer.step_of(fn) if len(args) == 1 and not kwargs else None
    if (
        found is None
        or not getattr(settings_of(strategy), "like_one_device", False)
        or distribute.is_exporting()
        or not tf.compat.v1.executing_eagerly_outside_functions()
    ):
        return each_replica(fn, args, kwargs)
    model, name = found
    if is_partitioned(strategy):
        step = Step(strategy, model, name, func_graphs.uncompiled(fn))
        whole = step.run_eagerly(args[0]) if tf.executing_eagerly() else step.call(args[0])
        return results.of_run(strategy, whole, name)
    if keras_owners.is_tf_keras_model(model):  # It deals batches out, and has metrics of all rows.
        return each_replica(fn, args, kwargs)
    from shared_vars.keras_steps import on_replicas  # This imports Keras.

    return on_replicas.run(strategy, model, name, fn, args[0], each_replica)


def traced_train_step(model: Any, batch: Any) -> tuple[partition.Partitioned, Any]:
    """A model's partitioned `train_step`, and its trace for a batch.

    Raises:
        ValueError: The strategy's options have each replica run the step.
    """
    strategy = model.distribute_strategy
    if not is_partitioned(strategy):
        raise ValueError(
            f"The strategy's options have each replica run the train_step of {model.name!r}, as "
            "one that is written for replicas. One device cannot run it for comparison."
        )
    function = Step(strategy, model, "train_step", model.train_step).function
    return function, function.concrete_function(batch)
