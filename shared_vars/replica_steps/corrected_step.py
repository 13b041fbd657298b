"""One run of a step on several replicas, with the corrections in place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, graph_ops, keras_training
from shared_vars.keras_steps import guesses, routes
from shared_vars.replica_steps import (
    batch_norm,
    batches,
    hooks,
    metrics,
    penalties,
    refusals,
    seeds,
    shares,
)
from shared_vars.replica_steps.shares import Share
from shared_vars.variables import one_device


class Step:
    """What all replicas know about a step.

    Attributes:
        model: The model whose step it is, or None in a custom loop.
        is_for_one_device: Whether it is a model's step that knows nothing of replicas.
        scales_itself: Whether it is a model's step that is written for replicas.
        repeated: Whether every replica works on the whole batch.
        is_even: Whether all replicas are known to have shares of the same shapes.
        static_rows: Whether one device's trace would know how many rows the batch has.
        gaps: From positions in the step's logs to the metrics whose results belong there.
        normalizations: Each BatchNormalization that the step trained, and its number of calls.
    """

    def __init__(self, strategy: Any, fn: Any, args: Any, kwargs: Any, keras_step: Any) -> None:
        self._strategy, self._fn, self._args, self._kwargs = strategy, fn, args, kwargs
        self._keras_step = keras_step if len(args) == 1 and not kwargs else None
        self.model: Any = self._keras_step and self._keras_step[0]
        self._name: str = self._keras_step[1] if self._keras_step else ""
        is_keras = self.model is not None
        self.scales_itself = is_keras and routes.is_for_replicas(strategy, self.model, self._name)
        self.is_for_one_device = is_keras and not self.scales_itself
        self.gaps: dict[int, Any] = {}
        self.normalizations: list[tuple[Any, int]] = []
        self._layers: dict[int, Any] = {}
        self._undo = contextlib.ExitStack()

        leaves = tf.nest.flatten((args, kwargs))
        self._is_own = [batches.is_distributed(x) for x in leaves]
        local = batches.local_shares(strategy, (args, kwargs))
        are_static = batches.are_static(local)
        self.static_rows = are_static and not (is_keras and routes.has_open_rows(self.model))
        self._partly_static = not are_static and any(batches.are_static([x]) for x in local)
        self.is_even = any(self._is_own) and batches.are_even(local)
        self._alike = batches.have_rows_alike(local)
        self._whole = is_keras and not any(self._is_own)
        self.repeated = self._whole and not (
            batches.can_be_dealt(args) and _takes_any_rows(self.model)
        )

    def run(self, replicate: Any) -> Any:
        """Runs the step, and returns what `strategy.run` does."""
        with self._undo:
            if self.model is None:
                return replicate(self._in_loop(), self._args, self._kwargs)
            for layer in keras_training.layers_in(self.model):
                self._adopt(layer)
            totals: list[Any] = []
            one_worker = not shares.on_several_workers()
            if self.repeated or (self._whole and one_worker):
                totals = [batches.rows_of(x) for x in batches.counted(self._args[0])]
            elif one_worker and self._name != "predict_step":
                totals = batches.total_rows(self._strategy, self._args[0])
            # Only tensors need to be arguments. Numbers that are static stay out of the graph.
            dynamic = [x for x in totals if tf.is_tensor(x)]
            results, moments = replicate(
                self._in_keras(totals), (self._args[0], dynamic), {}, keras_step=self._keras_step
            )
        batch_norm.update_statistics_after_run(self._strategy, self.normalizations, moments)
        return metrics.with_results(self.gaps, results) if self.gaps else results

    def _adopt(self, layer: Any) -> None:
        if id(layer) not in self._layers:
            self._layers[id(layer)] = layer
            hooks.adopt_layer(layer)
            self._undo.enter_context(penalties.kept_apart(layer))

    @contextlib.contextmanager
    def _watch(self, call: keras_training.Call) -> Iterator[None]:
        """Surrounds each call of a layer or a loss that a replica makes."""
        share, callee = shares.current(), call.callee
        if share is None:
            yield
            return
        is_layer = isinstance(callee, keras.Layer)
        if is_layer:
            self._adopt(callee)
            hooks.adopt_state(callee)
        elif not isinstance(callee, keras_training.CompileLoss):
            hooks.adopt_loss(callee)
        if share.calls and not tf.executing_eagerly():
            share.calls[-1].inner.append(call)
        share.calls.append(call)
        with penalties.noted(share, call) if is_layer else contextlib.nullcontext():
            yield
        share.calls.pop()

    def _in_loop(self) -> Any:
        @autograph.unconverted
        def replica(*args: Any, **kwargs: Any) -> Any:
            leaves = tf.nest.flatten((args, kwargs))
            own = [x for x, is_own in zip(leaves, self._is_own) if is_own]
            data = [x for x in batches.tensors_in(own) if tf.TensorShape(x.shape).rank != 0]
            share = Share(self, data, batches.rows_of(data[0]) if data else 1)
            return self._run(share, args, kwargs)[0]

        return replica

    def _in_keras(self, totals: list[Any]) -> Any:
        @autograph.unconverted
        def replica(data: Any, dynamic: list[Any]) -> Any:
            given = iter(dynamic)
            rows = [next(given) if tf.is_tensor(x) else x for x in totals]
            if self._whole and not self.repeated:
                place = batches.place_among_holders(data, self._name == "predict_step")
                data = batches.own_rows(data, *place)
            elif self._partly_static:
                data = batches.without_static_rows(data)
            counted = batches.counted(data)
            share = Share(
                step=self,
                data=batches.tensors_in(data),
                rows=batches.rows_of(counted[0]) if counted else 1,
                total_rows=tf.cast(rows[0], tf.float32) if rows else None,
                known_rows=dict(zip(map(id, counted), rows)) if self._alike else {},
                shows_wholes=self.is_for_one_device,
            )
            return self._run(share, (data,), {})

        return replica

    def _run(self, share: Share, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The replica's results, and the moments that are yet to go into the statistics."""
        keras_training.set_global_seed_generator(seeds.Unseeded())
        one_device.listen_in_replica(functools.partial(_note_question, share))
        before = {id(x): tf.identity(x) for x in self._metric_states()} if self.repeated else {}
        with shares.running(share), keras_training.watching_calls(self._watch):
            results = shares.converted(self._fn)(*args, **kwargs)
            _undo_second_division(share)
            moments = ()
            if self.model is None or shares.on_several_workers():
                batch_norm.update_statistics_in_replica(share)
            else:
                moments = batch_norm.moments_of_step(share)
            if self._name in ("train_step", "test_step"):
                results = metrics.without_results(share, results)
        if self.repeated:  # Each row must count, and come back, once.
            first = tf.equal(shares.replica_id(), 0)
            for state in self._metric_states():  # The step may have built some.
                state.assign(tf.where(first, state, before.get(id(state), tf.zeros_like(state))))
            if self._name == "predict_step" and batches.can_be_dealt(results):
                results = batches.own_rows(results, *batches.place_among_holders(results, True))
        return results, moments

    def _metric_states(self) -> list[Any]:
        return [variable for metric in self.model.metrics for variable in metric.variables]


def _note_question(share: Share, _: str) -> None:
    refusals.check_question(share)
    share.has_asked = True


def _undo_second_division(share: Share) -> None:
    """A loop may divide a Loss that spans rows by the number of replicas, since Keras does not."""
    for part, factor in share.divided:
        if tf.is_symbolic_tensor(part) and guesses.is_divided(
            part, shares.replicas(), share.has_asked
        ):
            graph_ops.set_constant(factor, 1.0)


def _takes_any_rows(model: Any) -> bool:
    """False if the model was built for one batch size, as those with stateful layers are."""
    return not any(
        getattr(layer, "stateful", False)
        or (isinstance(layer, keras.layers.InputLayer) and layer.batch_shape[0] is not None)
        for layer in keras_training.layers_in(model)
    )
