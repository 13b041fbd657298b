"""Sends a model's step to the partitioner, unless the step is written for replicas."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars import partition
from shared_vars._tf import distribute, func_graphs, keras_trainer
from shared_vars.keras_steps import building, guesses
from shared_vars.reports import source_lines, tracing_report
from shared_vars.settings import settings_of
from shared_vars.workers.bulletin import bulletin_of

_ONE_DEVICE, _REPLICAS = "one_device", "replicas"
_ONE_SHARE = "one_share"  # For one device, but not for the whole batch.
# By model and by step, what the step has turned out to be written for.
_kinds: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()
_with_open_rows: weakref.WeakSet[Any] = weakref.WeakSet()  # Of models.
_SHAPE_ERRORS = (ValueError, tf.errors.InvalidArgumentError)


class _WrittenForReplicas(BaseException):
    """Ends a trace. It is no Exception, so that neither Keras nor the user's code rewords it."""

    def __init__(self, guess: str | None = None, kind: str = _REPLICAS) -> None:
        super().__init__(guess)
        self.guess, self.kind = guess, kind


def forget(model: Any) -> None:
    _kinds.pop(model, None)


def is_partitioned(strategy: Any, model: Any, name: str) -> bool:
    """Whether the step is taken for one that is written for one device, so far."""
    settings = settings_of(strategy)
    return (
        settings is not None
        and settings.like_one_device
        and settings.step_written_for != _REPLICAS
        and distribute.replica_count(strategy) > 1
        and _kinds.get(model, {}).get(name) not in (_REPLICAS, _ONE_SHARE)
    )


def is_for_replicas(strategy: Any, model: Any, name: str) -> bool:
    """Whether a step that is not partitioned scales for the replicas itself."""
    declared = getattr(settings_of(strategy), "step_written_for", None)
    return _REPLICAS in (declared, _kinds.get(model, {}).get(name))


@contextlib.contextmanager
def open_rows(model: Any) -> Iterator[None]:
    """For steps on batches whose number of rows one device's trace would not know."""
    _with_open_rows.add(model)
    try:
        yield
    finally:
        _with_open_rows.discard(model)


def has_open_rows(model: Any) -> bool:
    return model in _with_open_rows


def may_be_padded_apart(strategy: Any, specs: Any) -> bool:
    """Whether shares of these types could differ in more than their number of rows."""
    has_own_shares = getattr(strategy.extended, "shared_vars_has_own_shares", False)
    if not (has_own_shares or distribute.has_several_workers(strategy)):
        return False
    flat = tf.nest.flatten(specs, expand_composites=True)
    return any(isinstance(x, tf.TensorSpec) and not x.shape[1:].is_fully_defined() for x in flat)


class Step:
    """One of a model's steps.

    Args:
        strategy: The model's strategy.
        model: The model.
        name: "train_step", "test_step" or "predict_step".
        fn: The function that runs that method on a batch.
        runs_python: Whether an eager call runs the step's Python, as `strategy.run` does.
    """

    def __init__(self, strategy: Any, model: Any, name: str, fn: Any, runs_python: bool) -> None:
        self._strategy, self._model, self._name = strategy, model, name
        self._is_declared = getattr(settings_of(strategy), "step_written_for", None) is not None
        self._fn, self._runs_python = fn, runs_python
        self.function = partition.Partitioned(
            strategy,
            fn,
            bulletin_of(strategy).message_for,
            compiled=keras_trainer.wants_xla(model),
            relaxes=True,
            hides_from_tapes=True,
            name=name,
            on_question=None if self._is_declared else _end_trace,
            inspect=None if self._is_declared else self._inspect,
        )

    def call(self, data: Any, on_replicas: Callable[[], Any], then: Any = None) -> Any:
        """The step's results, passed through `then`. Or else what `on_replicas` returns."""
        if not is_partitioned(self._strategy, self._model, self._name):
            return on_replicas()
        guess = failure = None
        kind = _ONE_SHARE
        try:
            with self._undone_if_eager():
                results = self._run(data)
        except _WrittenForReplicas as found:
            func_graphs.abandon_trace(found)
            guess, kind = found.guess, found.kind
        except partition.CannotPartition as error:
            if self._is_declared:
                raise
            func_graphs.abandon_trace(error)
            guess = None if isinstance(error, partition.UnevenShares) else str(error)
        except _SHAPE_ERRORS as error:
            if self._is_declared or self._has_run or not self.function.failed_in_users_code:
                raise
            func_graphs.abandon_trace(error)
            guess, failure = f"it fails on the whole batch ({_shape_error_line(error)})", error
        else:
            _kinds.setdefault(self._model, {})[self._name] = _ONE_DEVICE
            return then(results) if then else results
        _kinds.setdefault(self._model, {})[self._name] = (
            _REPLICAS if kind == _REPLICAS or self._scales_on_a_share(data) else _ONE_SHARE
        )
        try:
            results = on_replicas()
        except _SHAPE_ERRORS:
            if failure is None:
                raise
            forget(self._model)  # It fails either way, so one device's error is the one to see.
            raise failure from None
        if guess:
            warnings.warn(
                f"The {self._name} of {self._model.name!r} is taken to be written for replicas, "
                f"because {guess}. So each replica runs it on its own rows. To settle this, make "
                'the strategy with step_written_for="replicas" or "one_device".',
                stacklevel=2,
            )
        return results

    def _run(self, data: Any) -> Any:
        if not self._is_declared and not self._has_run:
            self._check_data(data)
        if self._name == "train_step":
            building.build_optimizer_ahead(self._model, is_for_replicas=False)
        if tf.executing_eagerly() and (self._model.run_eagerly or self._runs_python):
            return self.function.run_eagerly(data)
        self.function.leaves_rows_open = has_open_rows(self._model)
        return self.function(data)

    @property
    def _has_run(self) -> bool:
        return self._name in _kinds.get(self._model, ())

    def _check_data(self, data: Any) -> None:
        shares = [
            x for x in tf.nest.flatten(data) if isinstance(x, tf.distribute.DistributedValues)
        ]
        rows = (
            [x.shape[0] for x in shares[0].values if x is not None and x.shape.rank]
            if shares
            else []
        )
        replicas = distribute.replica_count(self._strategy)
        if (
            rows
            and rows[0]
            and guesses.is_built_for_one_replica(self._model, rows[0] * replicas, replicas)
        ):
            raise _WrittenForReplicas(kind=_ONE_SHARE)
        if not tf.executing_eagerly():
            specs = [tf.type_spec_from_value(x) for x in shares]
            if may_be_padded_apart(self._strategy, specs):
                raise _WrittenForReplicas(
                    "its shares may be padded to different lengths", _ONE_SHARE
                )

    def _scales_on_a_share(self, data: Any) -> bool:
        """Traces a step that cannot take the whole batch on one share, to see if it scales."""
        is_eager = self._model.run_eagerly or (self._runs_python and tf.executing_eagerly())
        if is_eager or not guesses.has_code_that_may_scale(self._model, self._name):
            return False
        try:
            self._inspect(guesses.graph_for_a_share(self._strategy, self._fn, data, _end_trace))
        except _WrittenForReplicas as found:
            func_graphs.abandon_trace(found)
            return True
        except _SHAPE_ERRORS as error:  # The step's run on the replicas will report it.
            func_graphs.abandon_trace(error)
        return False

    def _inspect(self, graph: Any) -> None:
        replicas = distribute.replica_count(self._strategy)
        arguments = len(graph.inputs) - len(graph.captures)
        op = None if self._has_run else guesses.scaling_by_replicas(graph, arguments, replicas)
        if op is not None:
            line = source_lines.users_line(op)
            raise _WrittenForReplicas(f"it divides its loss by {replicas} ({line})")

    @contextlib.contextmanager
    def _undone_if_eager(self) -> Iterator[None]:
        """A first eager step may ask about the replicas only after it has changed some state."""
        is_eager = self._model.run_eagerly or self._runs_python or tf.config.functions_run_eagerly()
        if self._has_run or self._is_declared or not (is_eager and tf.executing_eagerly()):
            yield
            return
        state = [(x, tf.convert_to_tensor(x)) for x in keras_trainer.state_of(self._model)]
        try:
            yield
        except (_WrittenForReplicas, *_SHAPE_ERRORS):
            for variable, value in state:
                variable.assign(value)
            raise


def _end_trace(question: str) -> None:
    raise _WrittenForReplicas


def _shape_error_line(error: Exception) -> str:
    lines = [
        x.strip() for x in str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()
    ]
    return next(
        (x for x in lines if "shape" in x.lower() or "imension" in x), lines[0] if lines else ""
    )[:200]


def run(strategy: Any, fn: Any, args: Any, kwargs: Any, on_replicas: Callable[[], Any]) -> Any:
    """`strategy.run`. It returns what `on_replicas` does, unless `fn` is a Keras model's step."""
    found = keras_trainer.step_of(fn) if len(args) == 1 and not kwargs else None
    if (
        found is None
        or distribute.is_exporting()
        or not tf.compat.v1.executing_eagerly_outside_functions()
    ):
        return on_replicas()
    model, name = found
    if not is_partitioned(strategy, model, name):
        return _on_replicas(strategy, model, name, on_replicas)
    step = Step(strategy, model, name, func_graphs.uncompiled(fn), runs_python=True)
    by_keras = keras_trainer.is_running_step()

    def distributed(results: Any) -> Any:
        return tf.nest.map_structure(
            lambda x: _as_result_of_run(strategy, x, name, by_keras), results
        )

    return step.call(args[0], lambda: _on_replicas(strategy, model, name, on_replicas), distributed)


def _on_replicas(strategy: Any, model: Any, name: str, on_replicas: Callable[[], Any]) -> Any:
    """Keras was told that the strategy sees to XLA, so it is for us to say when it does not."""
    if name == "train_step":
        building.build_optimizer_ahead(model, is_for_replicas(strategy, model, name))
    results = on_replicas()
    if (
        not tf.executing_eagerly()
        and keras_trainer.wants_xla(model)
        and not keras_trainer.is_legacy(model)
    ):
        runs = tracing_report.report_of(strategy).runs
        if distribute.replica_count(strategy) > 1 and not (runs and runs[-1].compiled):
            warnings.warn(
                f"The {name} of {model.name!r} runs on each replica apart, and proceeds without "
                "XLA. With trace_once=True it is compiled, unless it has collectives or strings.",
                stacklevel=2,
            )
    return results


def traced_train_step(model: Any, batch: Any) -> tuple[partition.Partitioned, Any]:
    """A model's partitioned `train_step`, and its trace for a batch.

    Raises:
        ValueError: The step is written for replicas.
    """
    strategy = model.distribute_strategy
    function = Step(strategy, model, "train_step", model.train_step, runs_python=False).function
    with contextlib.suppress(_WrittenForReplicas):
        if is_partitioned(strategy, model, "train_step") or distribute.replica_count(strategy) == 1:
            return function, function.concrete_function(batch)
    raise ValueError(
        f"The train_step of {model.name!r} runs on each replica apart, because it is written for "
        "replicas or the strategy's options say so. One device cannot run it for comparison."
    )


def _as_result_of_run(strategy: Any, value: Any, name: str, by_keras: bool) -> Any:
    """A whole result, in a form that the caller's reduction or gather gives back unchanged."""
    local = len(strategy.extended.worker_devices)
    if not tf.is_tensor(value) or (by_keras and not distribute.has_several_workers(strategy)):
        return value
    if name == "predict_step" and isinstance(value, tf.Tensor) and value.shape.rank:
        first = value if distribute.is_first_worker(strategy.extended) else value[:0]
        return distribute.per_replica([first, *[value[:0]] * (local - 1)])
    if not by_keras:
        return distribute.per_replica([tf.identity(value) for _ in range(local)])
    value.shared_vars_is_whole = True  # Keras would add the workers' logs up, or average them.
    return value
