"""Calls of a function that has an implementation for each type of device, as tf_keras's LSTM has.

The traced functions have the whole batch's lengths in them, so each is partitioned, and the replica
calls one of the new functions. These have one signature, forward and backward, so Grappler can swap
them in any stage. If one needs an exchange, that for the replicas' device is inlined instead.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from shared_vars._tf import api_functions
from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import WHOLE, CannotConvert
from shared_vars.partition.programs.lowering import Schedule
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.program import Program
from shared_vars.partition.programs.values import Value


class _Body(NamedTuple):
    """One implementation's graph, its arguments, and the outputs that its gradient takes."""

    device: str
    graph: Any
    arguments: Sequence[Value]
    saved: Sequence[int] = ()


class _Saved(Value):
    """Stands for what a call saves. `gradients` lack only the results' gradients as arguments."""

    def __init__(self, program: Program, gradients: list[_Body]) -> None:
        super().__init__(program, tf.variant, Facts(), WHOLE)
        self.gradients = gradients


class _Private(Value):
    """A tensor that one implementation saves. If another one runs, it is a stand-in."""

    def __init__(self, program: Program, like: Value, tensor: Any) -> None:
        super().__init__(program, like.dtype, like.facts, like.layout)
        self.forms[like.layout] = tensor

    def inside(self, program: Program) -> Value:
        """The value for that implementation's gradient, which alone may cut or measure it."""
        tensor = program.own(self.forms[self.layout])
        return Value(program, self.dtype, self.facts, self.layout, tensor)


def partition_call(node: Node) -> list[Any] | None:
    """The outputs of such a call, or of its gradient. None for any other call, and under XLA."""
    if saved := next((x for x in node.inputs if isinstance(x, _Saved)), None):
        count = len(saved.gradients[0].graph.inputs) - len(saved.gradients[0].arguments)
        given = node.inputs[:count]
        bodies = [x._replace(arguments=[*given, *x.arguments]) for x in saved.gradients]
        return _call(node, bodies, list(node.wanted))[0]
    options, grappler = node.program.options, tf.config.optimizer.get_experimental_options()
    is_off = grappler.get("disable_meta_optimizer") or not grappler.get(
        "implementation_selector", 1
    )
    found = [] if options.compiled or is_off else api_functions.implementations_of(node.op)
    if len(found) < 2:
        return None
    found.sort(key=lambda x: x.device != options.device_type)
    count = api_functions.result_count(found[0].graph)
    has_gradient = any(at >= count for at in node.wanted)
    bodies = [_Body(x.device, x.graph, node.inputs, x.saved * has_gradient) for x in found]
    outputs, kept = _call(node, bodies, [at for at in node.wanted if at < count])
    gradients = [_Body(x.device, x.backward, values) for x, values in zip(found, kept)]
    return [*outputs[:count], *[_Saved(node.program, gradients)] * (len(node.op.outputs) - count)]


def _call(node: Node, bodies: list[_Body], wanted: list[int]) -> tuple[list[Any], list[Any]]:
    """The first body's outputs, and the saved values of each body that may run."""
    if len(bodies) > 1 and (found := _swappable(node, bodies, wanted)):
        return found
    body = bodies[0]
    outputs = node.walk(node.program, body.graph, body.arguments, {*wanted, *body.saved})
    return outputs, [[outputs[at] for at in body.saved]]


def _swappable(node: Node, bodies: list[_Body], wanted: list[int]) -> Any:
    """As `_call`, or None unless a replica can run each of the bodies alone."""
    parent, schedules, results, private = node.program, [], [], []
    for body in bodies:
        program = Program(parent.options, parent)
        arguments = [x.inside(program) if isinstance(x, _Private) else x for x in body.arguments]
        try:
            results.append(node.walk(program, body.graph, arguments, {*wanted, *body.saved}))
            saved = dict.fromkeys(results[-1][at] for at in body.saved)
            private.append([x for x in saved if x.program is program])
            forms = [(results[-1][at], results[0][at].layout) for at in wanted]
            forms += [(x, x.layout) for x in private[-1]]
            with program.building():
                program.outputs = [program.own(x.get(layout, node.need)) for x, layout in forms]
        except CannotConvert:
            return None
        schedules.append(Schedule(program))
        if not schedules[-1].is_local or program.reads or program.writes:
            return None
    tensors = _call_first(parent, [x.device for x in bodies], schedules, private)
    outputs = {at: results[0][at] for at in wanted}
    for (at, x), tensor in zip(outputs.items(), tensors):
        outputs[at] = Value(parent, x.dtype, x.facts, x.layout, tensor)
    pairs = zip(itertools.chain(*private), tensors[len(wanted) :])
    outside = {x: _Private(parent, x, tensor) for x, tensor in pairs}
    kept = [[outside.get(x[at], x[at]) for at in body.saved] for body, x in zip(bodies, results)]
    return [outputs.get(at) for at in range(len(results[0]))], kept


def _call_first(
    parent: Program, devices: list[str], schedules: list[Schedule], private: list[list[Value]]
) -> list[Any]:
    """Makes a function of each schedule. All return the results, and then every `private` value."""
    inputs = {x.ref(): parent.own(x) for each in schedules for x in each.captured}
    specs, api = [tf.TensorSpec(x.shape, x.dtype) for x in inputs.values()], f"share_{sizes.now()}"

    def implementation(own: int, *tensors: Any) -> list[Any]:
        given = dict(zip(inputs, tensors))
        outputs = schedules[own].run(None, [[given[x.ref()]] for x in schedules[own].captured])
        count = len(outputs) - len(private[own])
        before, after = (itertools.chain(*x) for x in (private[:own], private[own + 1 :]))
        real = [x for (x,) in outputs]
        return [*real[:count], *map(_unused, before), *real[count:], *map(_unused, after)]

    functions = []
    for at, device in enumerate(devices):
        attributes = {api_functions.API: api, api_functions.DEVICE: device}
        fn = functools.partial(implementation, at)
        traced = tf.function(fn, autograph=False, experimental_attributes=attributes)
        functions.append(traced.get_concrete_function(*specs))
        functions[-1].add_to_graph()
    tensors = functions[0](*inputs.values())
    parent.on_rows.update(x.op for x in tensors)
    return tensors


def _unused(like: Value) -> Any:
    """What one implementation returns in the place of a tensor that only another one saves."""
    if like.dtype == tf.variant:
        return tf.raw_ops.OptionalNone()
    return tf.compat.v1.placeholder_with_default(tf.zeros([0], like.dtype), None)
