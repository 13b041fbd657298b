"""One run of a step on several replicas, with the corrections in place."""

from __future__ import annotations

import contextlib
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, keras_training
from shared_vars.replica_steps import (
    batch_norm,
    batches,
    cautions,
    hooks,
    logs,
    losses,
    penalties,
    seeds,
    shares,
    user_code,
)
from shared_vars.replica_steps.shares import Form, Share


class Step:
    """What all replicas know about a step.

    Attributes:
        model: The model whose step it is, or None in a custom loop.
        code: The function that the user would call the step.
        scales_itself: Whether that code scales for the number of replicas.
        repeated: Whether every replica works on the whole batch.
        static_rows: Whether one device's trace would know how many rows the batch has.
        layers: The layers that the step uses.
        layer_names: Their names.
        built_in: The names of those that run only Keras's own code.
        gaps: From positions in the step's logs to the metrics whose results belong there.
        normalizations: Each BatchNormalization that the step trained, and its number of calls.
    """

    def __init__(self, strategy: Any, fn: Any, args: Any, kwargs: Any, keras_step: Any) -> None:
        self._strategy, self._fn, self._args, self._kwargs = strategy, fn, args, kwargs
        self._keras_step = keras_step if len(args) == 1 and not kwargs else None
        self.model: Any = self._keras_step and self._keras_step[0]
        self._name: Any = self._keras_step and self._keras_step[1]
        self.code = fn if self.model is None else getattr(self.model, str(self._name))
        self.layers: list[Any] = []
        self.layer_names: set[str] = set()
        self.built_in: set[str] = set()
        self.gaps: dict[int, Any] = {}
        self.normalizations: list[tuple[Any, int]] = []
        self._met: dict[int, Any] = {}
        self._compiled: list[Any] = []
        self._undo = contextlib.ExitStack()

        reached = [user_code.reach(self.code, [*args, *kwargs.values()])]
        if self.model is not None:
            reached.append(user_code.reach(type(self.model).compute_loss, [self.model]))
        self.scales_itself = any(x.scales_itself for x in reached)
        self._reached = [self.model, *(thing for x in reached for thing in x.objects)]

        local = batches.local_shares(strategy, (args, kwargs))
        static = batches.are_static(local)
        self.static_rows = static
        self._partly_static = not static and any(batches.are_static([x]) for x in local)
        self._alike = batches.have_rows_alike(local)
        self._whole = self.model is not None and not batches.is_distributed(args)
        self.repeated = self._whole and not (
            batches.can_be_dealt(args) and _takes_any_rows(self.model)
        )

    def run(self, replicate: Any) -> Any:
        """Runs the step, and returns what `strategy.run` does."""
        with self._undo:
            self.meet(self._reached)
            if self.model is None:
                return replicate(self._in_loop(), self._args, self._kwargs)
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
        batch_norm.settle_beside(self._strategy, self.normalizations, moments)
        return logs.fill_in(self.gaps, results) if self.gaps else results

    def meet(self, things: list[Any]) -> None:
        """Puts the corrections on Keras objects, and on all that they and the models met hold."""
        stack = [*things, *(x for x in self._met.values() if isinstance(x, keras.Model))]
        layers = []
        while stack:
            thing = stack.pop()
            if isinstance(thing, keras.Model):
                stack += self._compiled_parts(thing)
            elif isinstance(thing, keras.Metric):
                stack += keras_training.inner_metrics(thing)
            if thing is None or id(thing) in self._met:
                continue
            self._met[id(thing)] = thing
            if isinstance(thing, keras.Layer):
                layers.append(thing)
                hooks.meet_layer(thing)
                stack += keras_training.sublayers(thing)
                if user_code.is_users(thing.call):
                    stack += user_code.reach(thing.call).objects
                elif not isinstance(thing, keras.Model):
                    self.built_in.add(thing.name)
            elif isinstance(thing, keras.Loss) and not isinstance(
                thing, keras_training.CompileLoss
            ):
                self._undo.enter_context(losses.corrected(thing))
            elif isinstance(thing, keras.Metric):
                hooks.meet_metric(thing)
                if isinstance(thing, keras.metrics.MeanMetricWrapper):
                    stack.append(keras_training.metric_function(thing))
            else:
                hooks.meet_builder(thing)
        self.layers += layers
        self.layer_names.update(layer.name for layer in layers)
        self._undo.enter_context(penalties.kept_apart(layers))

    def is_compiled(self, loss: Any) -> bool:
        """Whether `loss` was given to `compile`."""
        return any(loss is x for c in self._compiled for x in keras_training.compiled_losses(c))

    def tracks_an_output(self, metric: Any) -> bool:
        """Whether `metric` logs the loss of one of several outputs."""
        return any(metric is x for compiled in self._compiled for x in compiled.metrics)

    def metric_of(self, variable: Any) -> Any:
        """The metric that owns `variable`, or else the variable."""
        metrics = [x for x in self._met.values() if isinstance(x, keras.Metric)]
        owners = (x for x in metrics if any(v is variable for v in keras_training.own_variables(x)))
        return next(owners, variable)

    def _compiled_parts(self, model: Any) -> list[Any]:
        parts, compiled = list(model.metrics), keras_training.compiled_loss(model)
        if compiled is not None:
            self._compiled.append(compiled)
            parts += keras_training.compiled_losses(compiled)
        for late in (compiled, keras_training.compiled_metrics(model)):
            if late is not None and not late.built:
                hooks.meet_late(late)
        return parts

    def _in_loop(self) -> Any:
        @autograph.unconverted
        def replica(*args: Any, **kwargs: Any) -> Any:
            data = batches.tensors_in((args, kwargs))
            rows = batches.rows_of(data[0]) if data and self.layers else 1
            share = Share(self, data, rows, None, {}, Form.PART)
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
                total_rows=rows[0] if rows else None,
                known_rows=dict(zip(map(id, counted), rows)) if self._alike else {},
                form=Form.PART if self.scales_itself else Form.PLAIN,
            )
            return self._run(share, (data,), {})

        return replica

    def _run(self, share: Share, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The replica's results, and the moments that it leaves to `batch_norm.settle_beside`."""
        keras_training.set_global_seed_generator(seeds.Unseeded())
        check = tf.inside_function() and self._may_take_plain_mean()
        start = len(share.graph.get_operations()) if check else 0
        metrics = [x for x in self._met.values() if isinstance(x, keras.Metric)]
        states = (
            [v for x in metrics for v in keras_training.own_variables(x)] if self.repeated else []
        )
        before = [tf.identity(x) for x in states]
        with share.active():
            fn = self._fn if tf.executing_eagerly() else autograph.converted(self._fn)
            results = fn(*args, **kwargs)
            if check:
                cautions.check_for_plain_mean(share, share.graph.get_operations()[start:])
            moments = ()
            if self.model is None or shares.on_several_workers():
                batch_norm.settle_in_replica(share)
            else:
                moments = batch_norm.set_aside(share)
            if self._name in ("train_step", "test_step"):
                results = logs.set_aside(share, results)
        if self.repeated:  # Each row must count, and come back, once.
            first = tf.equal(shares.replica_id(), 0)
            for state, value in zip(states, before):
                state.assign(tf.where(first, state, value))
            if self._name == "predict_step" and batches.can_be_dealt(results):
                results = batches.own_rows(results, *batches.place_among_holders(results, True))
        return results, moments

    def _may_take_plain_mean(self) -> bool:
        if self.scales_itself or not user_code.is_users(self.code):
            return False
        return any(
            isinstance(x, keras.Optimizer) or getattr(x, "optimizer", None) is not None
            for x in self._reached
        )


def _takes_any_rows(model: Any) -> bool:
    """False if the model was built for one batch size, as those with stateful layers are."""
    return not any(
        getattr(layer, "stateful", False)
        or (isinstance(layer, keras.layers.InputLayer) and layer.batch_shape[0] is not None)
        for layer in keras_training.layers_in(model)
    )
