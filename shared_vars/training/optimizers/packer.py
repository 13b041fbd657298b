"""Sorts an optimizer's variables into buckets and takes its steps."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_variables
from shared_vars._tf.keras_optimizers import Internals
from shared_vars.training.optimizers import rules
from shared_vars.training.optimizers.buckets import Bucket
from shared_vars.training.optimizers.packing_report import BucketReport, PackingReport, Skip


class Packer:
    """The packing state of one optimizer. Variables go by the optimizer's index for them.

    A variable is placed, once and for all, by the first step that has a gradient for it: only then
    is it known whether the gradient is dense and which variables are stepped together. Nothing but
    the order of variables and steps goes into that, so all workers arrive at the same buckets.
    """

    def __init__(self, options: rules.Options) -> None:
        self.options = options
        self.refusal: str | None = None  # Why the whole optimizer takes the ordinary path.
        self._buckets: list[Bucket] = []
        self._skipped: dict[int, str] = {}
        self._placed: set[int] = set()

    def configure(self, options: rules.Options, refusal: str | None) -> None:
        """Takes the options of the latest call to `packed`, unless it is too late for them."""
        if self._placed and options != self.options:
            raise ValueError(
                f"This optimizer has already taken packed steps with {self.options}, and its "
                "buckets cannot change. To use other options, restore its state into a new one."
            )
        self.options, self.refusal = options, refusal

    def step(
        self, internals: Internals, gradients: Sequence[Any], variables: Sequence[Any], rate: Any
    ) -> None:
        """Clips, decays, reduces and updates, as one replica."""
        indices = [internals.index(variable) for variable in variables]
        variables = [keras_variables.backing(variable) for variable in variables]
        gradients = [_as_tensor(gradient) for gradient in gradients]
        groups = self._group(internals, indices, gradients, variables)
        packed = {index for _, some in groups for index in some}
        ordinary = [position for position, index in enumerate(indices) if index not in packed]
        ordinary_variables = [variables[position] for position in ordinary]

        # A variable's own norm needs its own gradient, and a long sum in 16 bits loses too much.
        clip_first = internals.optimizer.clipnorm or any(v.dtype.size < 4 for v in variables)
        if clip_first:
            gradients = internals.clip(gradients)
        by_index = dict(zip(indices, gradients))
        gradients = [
            *(gradients[position] for position in ordinary),
            *(bucket.join({index: by_index[index] for index in some}) for bucket, some in groups),
        ]
        if not clip_first:
            gradients = internals.clip(gradients)
        if ordinary:
            internals.decay(ordinary_variables)
        leaders = [bucket.members[some[0]] for bucket, some in groups]
        gradients = internals.reduce(gradients, ordinary_variables + leaders)

        def update(strategy: Any, pairs: Any, vectors: Any, rate: Any) -> None:
            internals.update_each(strategy, pairs, rate)
            for (bucket, some), vector in zip(groups, vectors):
                bucket.update(internals, strategy, some, vector, rate)

        pairs = list(zip(gradients, ordinary_variables))
        internals.across_replicas(update, pairs, gradients[len(pairs) :], rate)

    def _group(
        self,
        internals: Internals,
        indices: Sequence[int],
        gradients: Sequence[Any],
        variables: Sequence[Any],
    ) -> list[tuple[Bucket, list[int]]]:
        """Each bucket that this step updates, with those of its members that take part."""
        counts = collections.Counter(indices)
        reasons = {
            index: "a step lists it twice" if counts[index] > 1 else rules.gradient_reason(g, v)
            for index, g, v in zip(indices, gradients, variables)
        }
        self._place(internals, {i: why for i, why in reasons.items() if i not in self._placed})
        groups = []
        for bucket in self._buckets:
            some = []
            for index in filter(reasons.__contains__, bucket.members):
                reason = reasons[index]
                if internals.decays(bucket.members[index]) != bucket.decays:
                    reason = "its exclusion from weight decay has changed"
                if reason:
                    self._skipped[index] = f"in some steps, {reason}"
                else:
                    some.append(index)
            if some:
                groups.append((bucket, some))
        return groups

    def _place(self, internals: Internals, gradient_reasons: Mapping[int, str | None]) -> None:
        if not gradient_reasons:
            return
        strategy = internals.strategy
        shared_reason = rules.state_reason(internals)
        slot_lists = internals.slots().values()
        captured = keras_variables.captured_ids()
        kinds: dict[Any, dict[int, tf.Variable]] = {}
        for index in sorted(gradient_reasons):
            variable = keras_variables.backing(internals.trainable_variables[index])
            variable = strategy.extended.value_container(variable)
            slots = [keras_variables.backing(row[index]) for row in slot_lists]
            reason = (
                shared_reason
                or gradient_reasons[index]
                or rules.variable_reason(variable, slots, self.options)
                or rules.capture_reason(strategy, slots, captured)
            )
            if reason:
                self._skipped[index] = reason
                self._placed.add(index)
            else:
                kind = variable.dtype, _devices(strategy, variable), internals.decays(variable)
                kinds.setdefault(kind, {})[index] = variable
        for variables in kinds.values():
            for members in _fill(variables, self.options.bucket_bytes):
                if len(members) > 1:
                    self._buckets.append(Bucket(internals, members))
                else:
                    self._skipped.update(dict.fromkeys(members, "it would be alone in its bucket"))
                self._placed.update(members)

    def report(self, internals: Internals) -> PackingReport:
        """Where each variable has been placed."""
        names = [getattr(v, "path", v.name) for v in internals.trainable_variables]
        buckets = []
        for bucket in self._buckets:
            first = next(iter(bucket.members.values()))
            buckets.append(
                BucketReport(
                    variables=tuple(names[index] for index in sorted(bucket.members)),
                    dtype=first.dtype.name,
                    devices=_devices(internals.strategy, first),
                    nbytes=sum(map(rules.nbytes, bucket.members.values())),
                )
            )
        packed = {index for bucket in self._buckets for index in bucket.members}
        default = self.refusal or "no step has had a gradient to apply to it"
        skipped = [
            Skip(name, self._skipped.get(index, default))
            for index, name in enumerate(names)
            if index in self._skipped or index not in packed
        ]
        return PackingReport(len(names), tuple(buckets), tuple(skipped))


def _as_tensor(gradient: Any) -> Any:
    if isinstance(gradient, (tf.Tensor, tf.IndexedSlices, tf.SparseTensor)):
        return gradient
    return tf.convert_to_tensor(gradient)


def _devices(strategy: Any, variable: tf.Variable) -> tuple[str, ...]:
    return tuple(copy.device for copy in strategy.experimental_local_results(variable))


def _fill(variables: Mapping[int, tf.Variable], capacity: int) -> list[dict[int, tf.Variable]]:
    """Cuts `variables`, in order, into groups of at most `capacity` bytes."""
    groups: list[dict[int, tf.Variable]] = [{}]
    room = capacity
    for index, variable in variables.items():
        if rules.nbytes(variable) > room:
            groups.append({})
            room = capacity
        groups[-1][index] = variable
        room -= rules.nbytes(variable)
    return groups
